"""Attaching to one model instance, and leaving it as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import signature
from typing import Any

from torch import nn

from vlmprune.engine import tap
from vlmprune.engine.cache import history_of
from vlmprune.engine.call import Call
from vlmprune.engine.compat import given_cache, naming_the_cache
from vlmprune.engine.generation import prepare_generation
from vlmprune.engine.layout import Located, images_to_encode, real_tokens
from vlmprune.engine.pixels import repeat_by_row
from vlmprune.engine.positions import spatial_positions
from vlmprune.engine.reports import report_log
from vlmprune.engine.request import Request
from vlmprune.engine.stride import stride_for
from vlmprune.engine.tower_hooks import TowerHooks
from vlmprune.engine.trace import Trace
from vlmprune.engine.wrapping import Wrappers, setting
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family
from vlmprune.plan import Plan, plan_for_call
from vlmprune.spans import ImageSpan

ATTRIBUTE = "_vlmprune"
_LOCK = threading.RLock()  # guards attaching and detaching; never held while a model runs

# These only hand a request down this thread's stack, from generate to forward to the decoder.
_GENERATING: ContextVar[tuple[Engine, Request] | None] = ContextVar("generating", default=None)
_FORWARDING: ContextVar[tuple[Engine, Request, dict[str, Any]] | None] = ContextVar(
    "forwarding", default=None
)


def current_plan(model: nn.Module) -> tuple[Plan, Family] | None:
    engine = vars(model).get(ATTRIBUTE)
    return None if engine is None or engine.plan is None else (engine.plan, engine.family)


def set_plan(model: nn.Module, plan: Plan, family: Family) -> None:
    for modality in family.token_ids if plan.needs_encoder else ():
        family.tower(modality)  # any refusal comes before the first hook
    with _LOCK:
        engine = vars(model).get(ATTRIBUTE) or Engine(model, family)
        engine.plan, engine.family = plan, family
        engine.prepare_for(plan)


def clear_plan(model: nn.Module) -> None:
    with _LOCK:
        if (engine := vars(model).get(ATTRIBUTE)) is not None:
            engine.plan = None
            engine.detach_if_idle()


def encode_alone(
    model: nn.Module, images: Sequence[ImageSpan], run: Callable[[], Any]
) -> tuple[Any, list[Trace]]:
    """What `run`, a call of the encoder outside any request, gives under the model's plan."""
    engine = vars(model)[ATTRIBUTE]
    request = Request(engine.plan, images=(tuple(images),))
    with setting(_GENERATING, (engine, request)):
        return run(), list(request.traces.values())


class Engine:
    """The hooks on one model. It holds the plan for new requests, and nothing of those that run."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family = model, family
        self.plan: Plan | None = None
        self.decoder = model.get_submodule(family.decoder_path)
        self._running = 0
        self._towers: TowerHooks | None = None
        # Wrappers rather than hooks: `model.forward(...)` skips hooks, and a call may need several passes.
        self._wrappers = Wrappers()
        self._wrappers.wrap(model, "generate", self._generate)
        named = naming_the_cache(signature(model.forward))
        forward = self._wrappers.wrap(model, "forward", self._forward)
        if named is not None:
            vars(forward)["__signature__"] = named
        if model.base_model not in (model, self.decoder):
            self._wrappers.wrap(model.base_model, "forward", self._forward_base)
        self._wrappers.wrap(self.decoder, "forward", self._decode)
        self._hooks = []
        for number, layer in enumerate(self.decoder.layers):
            hook = partial(_enter_layer, number)
            self._hooks.append(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            tap.attach(layer.self_attn)
        vars(model)[ATTRIBUTE] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _running=0)
        tap.register()  # a model may be unpickled in a process that never called prune

    def detach_if_idle(self) -> None:
        """A running request keeps its hooks, so the last one out removes them."""
        if self.plan is not None or self._running or vars(self.model).get(ATTRIBUTE) is not self:
            return
        self._wrappers.remove()
        if self._towers is not None:
            self._towers.remove()
        for layer, hook in zip(self.decoder.layers, self._hooks, strict=True):
            hook.remove()
            tap.detach(layer.self_attn)
        del vars(self.model)[ATTRIBUTE]

    def prepare_for(self, plan: Plan) -> None:
        if plan.needs_encoder and self._towers is None:
            self._towers = TowerHooks(self.family, self._images_to_encode)

    def _images_to_encode(self) -> tuple[Request, Located] | None:
        forwarding, generating = _FORWARDING.get(), _GENERATING.get()
        current = forwarding if forwarding is not None and forwarding[0] is self else generating
        if current is None or current[0] is not self:
            return None
        request, inputs = current[1], forwarding[2] if forwarding and current is forwarding else None
        if request.plan is None or not request.plan.needs_encoder:
            return None
        return request, images_to_encode(self.family, self.decoder, request, inputs)

    @contextmanager
    def _request(self, pruning: object) -> Iterator[Request]:
        override = None if pruning is None or pruning is False else plan_for_call(pruning)
        if override is not None:
            override = override.fitted(type(self.family), len(self.decoder.layers))
        with _LOCK:
            plan = None if pruning is False else override or self.plan
            if plan is not None and ATTRIBUTE not in vars(self.model):
                raise UnsupportedError("pruning= needs the hooks that prune() attaches, and they are gone")
            if plan is not None:
                self.prepare_for(plan)
            self._running += 1
        try:
            yield Request(plan, report_log(self.model).publish)
        finally:
            with _LOCK:
                self._running -= 1
                self.detach_if_idle()

    def _generate(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._request(inputs.pop("pruning", None)) as request, setting(_GENERATING, (self, request)):
            if request.plan is not None:
                prepare_generation(request, self.model, self.family, self.decoder, inputs)
            try:
                return original(**inputs)
            finally:
                if request.cache is not None:
                    request.cache.history.settle()

    def _forward(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        forwarding, generating = _FORWARDING.get(), _GENERATING.get()
        if forwarding is not None and forwarding[0] is self:  # the model calling its own base model
            return original(**inputs)
        if generating is not None and generating[0] is self and "pruning" not in inputs:
            request = generating[1] if generating[1].owns(inputs) else Request(generating[1].plan)
            return self._forward_under(request, original, inputs)
        with self._request(inputs.pop("pruning", None)) as request:
            return self._forward_under(request, original, inputs)

    def _forward_under(self, request: Request, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        ids = inputs.get("input_ids")
        if ids is not None and request.pixels and request.prompts and len(ids) > request.prompts:
            repeat_by_row(self.family, inputs, request.pixels, len(ids) // request.prompts)
        if (
            request.plan
            and self.family.spatial_positions
            and ids is not None
            and inputs.get("position_ids") is None
        ):
            history = history_of(given_cache(inputs), request.plan, self.decoder)
            real = real_tokens(inputs.get("attention_mask"), history, *ids.shape)
            inputs["position_ids"] = spatial_positions(self.family, ids, real, inputs, history)
        with setting(_FORWARDING, (self, request, inputs)):
            return original(**self.family.for_model(inputs))

    def _forward_base(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        def run(**inputs: Any) -> Any:
            forwarding = _FORWARDING.get()
            return original(
                **(self.family.for_base_model(inputs) if forwarding and forwarding[1].plan else inputs)
            )

        return self._forward(run, inputs)

    def _decode(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        forwarding = _FORWARDING.get()
        if forwarding is None or forwarding[0] is not self or forwarding[1].plan is None:
            return original(**inputs)
        _, request, outer = forwarding
        if (stride := stride_for(request, self.decoder, inputs)) is not None:
            return stride.run(original, inputs)
        return Call(request, self.family, self.decoder, outer, inputs).run(original)


def _enter_layer(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    step = kwargs.get(tap.STEP_KEYWORD)
    return None if step is None else ((step.enter_layer(number, args[0], kwargs), *args[1:]), kwargs)
