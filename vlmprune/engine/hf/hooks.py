"""What runs in place of a pruned model's methods, and keeping that attached as the model changes."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from transformers import GenerationMixin

from vlmprune.engine.compat import CACHE_KEYWORD, PASS_KEYWORD, given_cache
from vlmprune.engine.forward import accept_token, continues_answer, decoder_forward
from vlmprune.engine.hf import guards, history, tap
from vlmprune.engine.hf.encoder_hooks import attach_encoder, needs_encoder_hooks
from vlmprune.engine.hf.generate import generate, reread_prompt
from vlmprune.engine.hf.inputs import prepare_forward
from vlmprune.engine.hf.scope import OUTSIDE, SCOPE, Scope, scope_of, setting
from vlmprune.engine.hf.wrapping import Attachment, Method, Weak, Wrapper
from vlmprune.engine.inputs.layout import ANSWER_MASK
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.reporting.log import report_log
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family
from vlmprune.models.decoders import check_decoder
from vlmprune.models.layers import ATTENTION, LayerSpec, describe_layers
from vlmprune.plan.plan import Plan, plan_for_call

ATTRIBUTE = "_vlmprune"
LOCK = threading.RLock()  # guards attaching and detaching; never held while a model runs


def _parts_of(family: Family, with_encoder: bool) -> list[nn.Module]:
    """The modules that hooks go on, as the model has them now."""
    decoder = family.decoder
    parts = [family.model.base_model, decoder]
    for layer in decoder.layers:
        parts += [layer, *layer._modules.values()]
    for tower in map(family.tower, family.token_ids) if with_encoder else ():
        parts += [tower.module, tower.projector, *tower.layers, *tower.attentions]
    return parts


def _remove_copied_hooks(parts: list[nn.Module]) -> None:
    """A deep copy of one part of a pruned model brings wrappers that belong to no model."""
    for wrapper in [x for part in parts for x in vars(part).values() if isinstance(x, Wrapper)]:
        if isinstance(wrapper.owner, Hooks) and wrapper.owner._model() is None:
            wrapper.owner.remove()


class Hooks(Attachment):
    """The hooks on one model, and its plan for new requests. They keep no model or request alive."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.plan: Plan | None = None
        self.family, self._model_class = family.bound_to(None), type(family.model)
        self._users, self._has_encoder = 0, False
        self._parts: list[Weak] = []
        self.warned: list[Plan] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _users=0)

    def _model(self) -> Any:
        return self.sites[0].module() if self.sites else None

    def attach(self, family: Family, with_encoder: bool) -> None:
        """Add what is missing, and start again if parts of the model have been replaced."""
        with LOCK:
            parts = _parts_of(family, self._has_encoder)
            if self.sites and [ref() for ref in self._parts] == parts and with_encoder <= self._has_encoder:
                return
            with_encoder = with_encoder or self._has_encoder
            # A part that is only inside another's wrapper, such as torch.compile's, keeps its hooks.
            is_gone = not {ref() for ref in self._parts} <= set(family.model.modules())
            if is_gone or len(parts) != len(self._parts):
                check_decoder(family.decoder)
                self.remove()
                _remove_copied_hooks(parts)
                self._has_encoder = False
                self._attach_decoder(family.model, family.decoder)
            if with_encoder and not self._has_encoder:
                attach_encoder(self, family)
                self._has_encoder = True
            self._parts = [Weak(x) for x in _parts_of(family, self._has_encoder)]

    def _attach_decoder(self, model: Any, decoder: Any) -> None:
        # Wrappers rather than hooks: `model.forward(...)` skips hooks, and a forward may need several passes.
        self.wrap(model, "forward", Hooks._forward, names_the_cache=True)
        self.wrap(model, "generate", Hooks._generate)
        self.wrap(model, "train", Hooks._train)
        self.wrap(decoder, "forward", Hooks._decoder_forward)
        if model.base_model not in (model, decoder):
            self.wrap(model.base_model, "forward", Hooks._backbone_forward)
        for module in dict.fromkeys((model, model.base_model, decoder)):
            self.wrap(module, "_replicate_for_data_parallel", guards.refuse_data_parallel)
            self.wrap(module, "__getstate__", guards.state_for_copies)
        if hasattr(model, "init_continuous_batching"):
            self.wrap(model, "init_continuous_batching", guards.refuse_continuous_batching)
        if self.family.misorders_repeated_images and hasattr(model, "_expand_multimodal_outputs"):
            self.wrap(model, "_expand_multimodal_outputs", Hooks._repeat_features)
        self.handles += [
            model.register_forward_pre_hook(self._enter_model),
            decoder.register_forward_pre_hook(self._enter_decoder),
        ]
        for spec, layer in zip(describe_layers(decoder), decoder.layers, strict=True):
            self.hook(layer, _enter_layer, spec)
            if not spec.is_recurrent:
                self.tap(layer.get_submodule(ATTENTION), tap.TAP)

    @contextmanager
    def in_use(self, model: nn.Module) -> Iterator[Plan | None]:
        """Gives the current plan. A running request keeps its hooks, so the last one out removes them."""
        with LOCK:
            self._check_is_original(model)
            self._users, plan = self._users + 1, self.plan
        try:
            yield plan
        finally:
            with LOCK:
                self._users -= 1
                if self.plan is None and not self._users:
                    if vars(model).get(ATTRIBUTE) is self:
                        del vars(model)[ATTRIBUTE]
                    self.remove()
                    self._parts, self._has_encoder = [], False

    @contextmanager
    def _request(self, model: nn.Module, pruning: Any) -> Iterator[Request | None]:
        with self.in_use(model) as plan:
            family = self.family.bound_to(model)
            if pruning is False:
                plan = None
            elif pruning is not None:
                plan = plan_for_call(pruning).fitted(type(family), len(family.decoder.layers), family.config)
                if not self.sites:
                    raise UnsupportedError(
                        "pruning= needs the hooks that prune() attaches, and they are gone"
                    )
            if plan is not None:
                guards.refuse_graph_capture()
                self.attach(family, with_encoder=needs_encoder_hooks(plan, family))
            with LOCK:
                self.mend()
            yield (
                None if plan is None else Request(plan, family, report_log(model).publish, warned=self.warned)
            )

    # The wrappers, from the outside in.

    def _train(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        """A trainer may replace `forward` with one that hides the labels. It calls this before each step."""
        if self.plan is not None:
            with LOCK:
                self.mend(also_covered=True)
        return original(**inputs)

    def _generate(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        with (
            self._request(model, inputs.pop("pruning", None)) as request,
            setting(SCOPE, Scope(self, request)),
        ):
            if request is not None:
                return generate(request, original, inputs)
            inputs.pop("prediction", None)  # it never changes an answer, so the stock model can do without
            return original(**inputs)

    def _repeat_features(self, model: Any, original: Method, inputs: dict[str, Any]) -> Any:
        """transformers' general version keeps each row's images together."""
        if scope_of(self).request is None or "image" not in inputs["mm_encoder_output"]:
            return original(**inputs)
        return GenerationMixin._expand_multimodal_outputs(model, **inputs)

    def _forward(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        owner, request, arguments = scope_of(self)
        if arguments is not None:  # the model is calling itself
            return original(**inputs)
        if owner is None or "pruning" in inputs:
            with self._request(model, inputs.pop("pruning", None)) as request:
                return self._forward_under(request, original, inputs)
        own = request and request.for_forward(inputs)
        if request is not None and own is not request and request.awaits_its_prompt:
            reread_prompt(request, inputs)  # it has been rewritten, as by prompt tuning
            own = request.for_forward(inputs)
        if own is not None and own.speculation is not None:
            cache, ids = given_cache(inputs), inputs.get("input_ids")
            if continues_answer(own, cache, inputs, ids) and not cache.state.is_watched:
                output = own.speculation.next_logits(partial(self._forward_under, own, original), inputs)
                accept_token(own, cache)
                history.record(own, inputs, None, cache)
                return output
        return self._forward_under(own, original, inputs)

    def _forward_under(self, request: Request | None, original: Method, inputs: dict[str, Any]) -> Any:
        arguments = inputs if request is None else prepare_forward(request, inputs)
        with setting(SCOPE, Scope(self, request, arguments)):
            return original(**self.family.for_model({x: inputs[x] for x in inputs if x != ANSWER_MASK}))

    def _backbone_forward(self, backbone: Any, original: Method, inputs: dict[str, Any]) -> Any:
        def run(**inputs: Any) -> Any:
            return original(
                **(inputs if scope_of(self).request is None else self.family.for_base_model(inputs))
            )

        if scope_of(self).arguments is not None:
            return run(**inputs)
        self._check_wrappers()  # if the model's own is lost, this call may come from it without its labels
        return self._forward(self._model() or self._parent_of(backbone), run, inputs)

    def _parent_of(self, backbone: Any) -> nn.Module:
        """A stand-in for a model that was dropped while its backbone was kept."""
        parent = object.__new__(self._model_class)
        nn.Module.__init__(parent)
        parent.config = backbone.config
        parent.add_module(parent.base_model_prefix, backbone)
        return parent

    def _decoder_forward(self, decoder: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        _, request, arguments = scope_of(self)
        if request is None or arguments is None:
            return original(**inputs)
        output = decoder_forward(request, arguments, inputs, original)
        if not request.is_drafting and request.joint is None:
            history.record(request, arguments, inputs.get("inputs_embeds"), output.get(CACHE_KEYWORD))
        return output if inputs.get("return_dict", True) else output.to_tuple()

    # torch's own hooks, which outlast any replacing of a forward.

    def _enter_model(self, module: nn.Module, args: Any) -> None:
        if self.plan is not None:
            guards.refuse_graph_capture()  # a strict tracer gets no further than this
        self._check_is_original(module)

    def _check_is_original(self, model: nn.Module) -> None:
        if (original := self._model()) is not None and original is not model:
            raise UnsupportedError(guards.SHALLOW_COPY)

    def _enter_decoder(self, module: nn.Module, args: Any) -> None:
        if scope_of(self).owner is None:
            self._check_wrappers()

    def _check_wrappers(self) -> None:
        if self.plan is not None and any(site.is_lost and site.name == "forward" for site in self.sites):
            raise UnsupportedError(guards.LOST_WRAPPERS)


def _enter_layer(spec: LayerSpec, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if (running := kwargs.get(PASS_KEYWORD)) is not None:
        kwargs = {**dict(zip(spec.arguments, args[1:], strict=False)), **kwargs}
        if spec.is_recurrent:  # its kernels would get it, and no tap would take it back
            del kwargs[PASS_KEYWORD]
        return (running.enter_layer(spec.index, args[0], kwargs),), kwargs
    _, request, arguments = SCOPE.get(OUTSIDE)
    if request is not None and arguments is not None and layer in request.family.decoder.layers:
        raise UnsupportedError(guards.LOST_WRAPPERS)  # the decoder's wrapper did not run
    return None
