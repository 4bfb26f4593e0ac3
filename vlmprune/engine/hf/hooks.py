"""Attaching a plan to one model instance, and leaving the model as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from vlmprune.engine.compat import PASS_KEYWORD
from vlmprune.engine.decoder.forward import decoder_forward
from vlmprune.engine.hf import guards, tap
from vlmprune.engine.hf.encoder_hooks import RUNNING, attach_encoder
from vlmprune.engine.hf.generate import generate
from vlmprune.engine.hf.inputs import prepare_forward
from vlmprune.engine.hf.scope import SCOPE, Scope, scope_of, setting
from vlmprune.engine.hf.wrapping import Attachment
from vlmprune.engine.reporting.log import report_log
from vlmprune.engine.request import Request
from vlmprune.engine.vision.encoder import EncoderPass
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family
from vlmprune.models.layers import describe_layers
from vlmprune.plan import Plan, plan_for_call

ATTRIBUTE = "_vlmprune"
_LOCK = threading.RLock()  # guards attaching and detaching; never held while a model runs
Method = Callable[..., Any]


def current_plan(model: nn.Module) -> tuple[Plan, Family] | None:
    hooks = vars(model).get(ATTRIBUTE)
    return None if hooks is None or hooks.plan is None else (hooks.plan, hooks.family.bound_to(model))


def set_plan(plan: Plan, family: Family) -> None:
    with _LOCK, _attached(family, with_encoder=plan.encoder is not None) as hooks:
        hooks.mend(also_covered=True)
        hooks.plan, hooks.family = plan, family.bound_to(None)


def clear_plan(model: nn.Module) -> None:
    with _LOCK:
        if (hooks := vars(model).get(ATTRIBUTE)) is not None:
            with hooks.in_use(model):
                hooks.plan = None


@contextmanager
def encoding(family: Family, running: EncoderPass) -> Iterator[None]:
    """Within this, a call of the encoder outside any request goes through `running`."""
    with _attached(family, with_encoder=True), setting(RUNNING, running):
        yield


@contextmanager
def _attached(family: Family, with_encoder: bool) -> Iterator[Hooks]:
    """Unless they have a plan by the end of the block, as after a failure, the hooks are removed again."""
    with ExitStack() as stack:
        with _LOCK:
            hooks = vars(family.model).setdefault(ATTRIBUTE, Hooks(family))
            stack.enter_context(hooks.in_use(family.model))
            hooks.attach(family, with_encoder)
        yield hooks


class Hooks(Attachment):
    """They hold the plan for new requests, and neither the model nor anything of a request that runs."""

    def __init__(self, family: Family) -> None:
        super().__init__()
        self.plan: Plan | None = None
        self.family, self._model_class = family.bound_to(None), type(family.model)
        self._users, self._has_encoder = 0, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _users=0)

    def _model(self) -> Any:
        return self.sites[0].module() if self.sites else None

    def attach(self, family: Family, with_encoder: bool) -> None:
        with _LOCK:
            if not self.sites:
                self._attach_decoder(family.model, family.decoder)
            if with_encoder and not self._has_encoder:
                attach_encoder(self, family)
                self._has_encoder = True

    def _attach_decoder(self, model: Any, decoder: Any) -> None:
        # Wrappers rather than hooks: `model.forward(...)` skips hooks, and a forward may need several passes.
        self.wrap(model, "forward", Hooks._forward, names_the_cache=True)
        self.wrap(model, "generate", Hooks._generate)
        self.wrap(decoder, "forward", Hooks._decoder_forward)
        if model.base_model not in (model, decoder):
            self.wrap(model.base_model, "forward", Hooks._backbone_forward)
        for module in dict.fromkeys((model, model.base_model, decoder)):
            self.wrap(module, "_replicate_for_data_parallel", guards.refuse_data_parallel)
        if hasattr(model, "init_continuous_batching"):
            self.wrap(model, "init_continuous_batching", guards.refuse_continuous_batching)
        self.handles.append(model.register_forward_pre_hook(self._enter_model))
        for spec, layer in zip(describe_layers(decoder.config), decoder.layers, strict=False):
            hook = partial(self._enter_layer, spec.index)
            self.handles.append(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            self.tap(layer.get_submodule(spec.attention), tap.TAP)

    @contextmanager
    def in_use(self, model: nn.Module) -> Iterator[Plan | None]:
        """Gives the current plan. A running request keeps its hooks, so the last one out removes them."""
        with _LOCK:
            self._users, plan = self._users + 1, self.plan
        try:
            yield plan
        finally:
            with _LOCK:
                self._users -= 1
                if self.plan is None and not self._users:
                    for owner in (model, self._model() or model):  # they differ for a shallow copy
                        if vars(owner).get(ATTRIBUTE) is self:
                            del vars(owner)[ATTRIBUTE]
                    self.remove()

    @contextmanager
    def _request(self, model: nn.Module, pruning: Any) -> Iterator[Request | None]:
        with self.in_use(model) as plan:
            family = self.family.bound_to(model)
            if pruning is False:
                plan = None
            elif pruning is not None:
                plan = plan_for_call(pruning).fitted(type(family), len(family.decoder.layers))
                if not self.sites:
                    raise UnsupportedError(
                        "pruning= needs the hooks that prune() attaches, and they are gone"
                    )
            if plan is not None:
                guards.refuse_graph_capture()
                self.attach(family, with_encoder=plan.encoder is not None)
            with _LOCK:
                self.mend()
            yield None if plan is None else Request(plan, family, report_log(model).publish)

    # What runs in place of the model's methods, from the outside in.

    def _generate(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        with (
            self._request(model, inputs.pop("pruning", None)) as request,
            setting(SCOPE, Scope(self, request)),
        ):
            return original(**inputs) if request is None else generate(request, original, inputs)

    def _forward(self, model: nn.Module, original: Method, inputs: dict[str, Any]) -> Any:
        owner, request, arguments = scope_of(self)
        if arguments is not None:  # the model is calling itself
            return original(**inputs)
        if owner is None or "pruning" in inputs:
            with self._request(model, inputs.pop("pruning", None)) as request:
                return self._forward_under(request, original, inputs)
        return self._forward_under(request and request.for_forward(inputs), original, inputs)

    def _forward_under(self, request: Request | None, original: Method, inputs: dict[str, Any]) -> Any:
        arguments = inputs if request is None else prepare_forward(request, inputs)
        with setting(SCOPE, Scope(self, request, arguments)):
            return original(**self.family.for_model(inputs))

    def _backbone_forward(self, backbone: Any, original: Method, inputs: dict[str, Any]) -> Any:
        def run(**inputs: Any) -> Any:
            return original(
                **(inputs if scope_of(self).request is None else self.family.for_base_model(inputs))
            )

        if scope_of(self).arguments is not None:
            return run(**inputs)
        self._check_wrappers()  # else this call may come from the model's own forward, whose labels we missed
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
        return output if inputs.get("return_dict", True) else output.to_tuple()

    # torch's own hooks, which outlast any replacing of a forward.

    def _enter_model(self, module: nn.Module, args: Any) -> None:
        if self.plan is not None:
            guards.refuse_graph_capture()  # a strict tracer gets no further than this
        if (model := self._model()) is not None and module._modules is not model._modules:
            raise UnsupportedError(guards.SHALLOW_COPY)

    def _enter_layer(
        self, number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        if (running := kwargs.get(PASS_KEYWORD)) is not None:
            return (running.enter_layer(number, args[0], kwargs), *args[1:]), kwargs
        if number == 0:
            self._check_unplanned()
        return None

    def _check_unplanned(self) -> None:
        """The layers are running as stock. That is right if the decoder was called alone, or with no plan."""
        owner, request, arguments = scope_of(self)
        if request is not None and arguments is not None:
            raise UnsupportedError(guards.LOST_WRAPPERS)
        if owner is None:
            self._check_wrappers()

    def _check_wrappers(self) -> None:
        if self.plan is not None and any(site.is_lost for site in self.sites):
            raise UnsupportedError(guards.LOST_WRAPPERS)
