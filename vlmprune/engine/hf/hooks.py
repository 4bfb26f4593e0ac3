"""Attaching to one model instance, and leaving it as it was."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

from torch import nn

from vlmprune.engine.compat import PASS_KEYWORD, given_cache, naming_the_cache
from vlmprune.engine.decoder.forward import decoder_forward
from vlmprune.engine.hf import tap
from vlmprune.engine.hf.encoder_hooks import RUNNING, EncoderHooks
from vlmprune.engine.hf.generate import prepare_generation
from vlmprune.engine.hf.pixels import repeat_by_row
from vlmprune.engine.hf.wrapping import Wrappers, setting
from vlmprune.engine.kv.cache import state_of
from vlmprune.engine.layout import mrope_positions, real_tokens
from vlmprune.engine.reporting.log import report_log
from vlmprune.engine.request import Request
from vlmprune.engine.vision.encoder import EncoderPass
from vlmprune.errors import UnsupportedError
from vlmprune.models import Family
from vlmprune.plan import Plan, plan_for_call

ATTRIBUTE = "_vlmprune"
_LOCK = threading.RLock()  # guards attaching and detaching; never held while a model runs


class Scope(NamedTuple):
    """Hands a request down this thread's stack, from generate to forward to the decoder."""

    hooks: Hooks
    request: Request | None  # None runs the stock model
    arguments: dict[str, Any] | None = None  # of the model's forward, once that has begun


_SCOPE: ContextVar[Scope | None] = ContextVar("scope", default=None)


def current_plan(model: nn.Module) -> tuple[Plan, Family] | None:
    hooks = vars(model).get(ATTRIBUTE)
    return None if hooks is None or hooks.plan is None else (hooks.plan, hooks.family)


def set_plan(model: nn.Module, plan: Plan, family: Family) -> None:
    for modality in family.token_ids if plan.encoder else ():
        family.tower(modality)  # any refusal comes before the first hook
    with _LOCK:
        hooks = vars(model).get(ATTRIBUTE) or Hooks(family)
        hooks.plan, hooks.family = plan, family
        if plan.encoder:
            hooks.attach_encoder()


def clear_plan(model: nn.Module) -> None:
    with _LOCK:
        if (hooks := vars(model).get(ATTRIBUTE)) is not None:
            hooks.plan = None
            hooks.detach_if_idle()


@contextmanager
def encoding(family: Family, running: EncoderPass) -> Iterator[None]:
    """Within this, a call of the encoder outside any request goes through `running`."""
    with _LOCK:
        hooks = vars(family.model).get(ATTRIBUTE) or Hooks(family)
    with hooks.in_use(), setting(RUNNING, running):
        hooks.attach_encoder()
        yield


class Hooks:
    """The hooks on one model. They hold the plan for new requests, and nothing of those that run."""

    def __init__(self, family: Family) -> None:
        self.family, model, decoder = family, family.model, family.decoder
        self.plan: Plan | None = None
        self._users = 0
        self._encoder: EncoderHooks | None = None
        # Wrappers rather than hooks: `model.forward(...)` skips hooks, and a forward may need several passes.
        self._wrappers = Wrappers()
        self._wrappers.wrap(model, "generate", self._generate)
        named = naming_the_cache(signature(model.forward))
        forward = self._wrappers.wrap(model, "forward", self._forward)
        if named is not None:
            vars(forward)["__signature__"] = named
        if model.base_model not in (model, decoder):
            self._wrappers.wrap(model.base_model, "forward", self._backbone_forward)
        self._wrappers.wrap(decoder, "forward", self._decoder_forward)
        self._handles = []
        for number, layer in enumerate(decoder.layers):
            hook = partial(_enter_layer, number)
            self._handles.append(layer.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
            tap.attach(layer.self_attn)
        vars(model)[ATTRIBUTE] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _users=0)

    def attach_encoder(self) -> None:
        with _LOCK:
            self._encoder = self._encoder or EncoderHooks(self.family, self._current)

    def detach_if_idle(self) -> None:
        """A running request keeps its hooks, so the last one out removes them."""
        if self.plan is not None or self._users or vars(self.family.model).get(ATTRIBUTE) is not self:
            return
        self._wrappers.remove()
        if self._encoder is not None:
            self._encoder.remove()
        for layer, handle in zip(self.family.decoder.layers, self._handles, strict=True):
            handle.remove()
            tap.detach(layer.self_attn)
        del vars(self.family.model)[ATTRIBUTE]

    @contextmanager
    def in_use(self) -> Iterator[Plan | None]:
        """Keeps the hooks attached, and gives the model's plan as of that moment."""
        with _LOCK:
            self._users, plan = self._users + 1, self.plan
        try:
            yield plan
        finally:
            with _LOCK:
                self._users -= 1
                self.detach_if_idle()

    def _scope(self) -> Scope | None:
        scope = _SCOPE.get()
        return scope if scope is not None and scope.hooks is self else None

    def _current(self) -> tuple[Request | None, Any]:
        return (None, None) if (scope := self._scope()) is None else (scope.request, scope.arguments)

    @contextmanager
    def _request(self, pruning: object) -> Iterator[Request | None]:
        with self.in_use() as plan:
            family = self.family
            if pruning is False:
                plan = None
            elif pruning is not None:
                plan = plan_for_call(pruning).fitted(type(family), len(family.decoder.layers))
                if ATTRIBUTE not in vars(family.model):
                    raise UnsupportedError(
                        "pruning= needs the hooks that prune() attaches, and they are gone"
                    )
            if plan is not None and plan.encoder:
                self.attach_encoder()
            yield None if plan is None else Request(plan, family, report_log(family.model).publish)

    def _generate(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._request(inputs.pop("pruning", None)) as request, setting(_SCOPE, Scope(self, request)):
            if request is None:
                return original(**inputs)
            prepare_generation(request, inputs)
            try:
                return original(**inputs)
            finally:
                if request.cache is not None:
                    request.cache.flush()
                    request.report(request.cache.last_report)

    def _forward(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        if (scope := self._scope()) is not None and scope.arguments is not None:
            return original(**inputs)  # the model is calling its own backbone
        if scope is None or "pruning" in inputs:
            with self._request(inputs.pop("pruning", None)) as request:
                return self._forward_under(request, original, inputs)
        if (request := scope.request) is not None and not request.owns(inputs):
            request = Request(request.plan, request.family)
        return self._forward_under(request, original, inputs)

    def _forward_under(
        self, request: Request | None, original: Callable[..., Any], inputs: dict[str, Any]
    ) -> Any:
        ids, family = inputs.get("input_ids"), self.family
        if request is not None and ids is not None:
            if request.pixels and request.copies(len(ids)) > 1:
                repeat_by_row(family, inputs, request.pixels, request.copies(len(ids)))
            if family.spatial_positions and inputs.get("position_ids") is None:
                state = state_of(given_cache(inputs), request.plan, family.decoder)
                real = real_tokens(inputs.get("attention_mask"), state, *ids.shape)
                inputs["position_ids"] = mrope_positions(family, ids, real, inputs, state)
        with setting(_SCOPE, Scope(self, request, inputs)):
            return original(**family.for_model(inputs))

    def _backbone_forward(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        def run(**inputs: Any) -> Any:
            return original(**(inputs if self._current()[0] is None else self.family.for_base_model(inputs)))

        return self._forward(run, inputs)

    def _decoder_forward(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        request, arguments = self._current()
        if request is None or arguments is None:
            return original(**inputs)
        output = decoder_forward(request, arguments, inputs, original)
        return output if inputs.get("return_dict", True) else output.to_tuple()


def _enter_layer(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    running = kwargs.get(PASS_KEYWORD)
    return None if running is None else ((running.enter_layer(number, args[0], kwargs), *args[1:]), kwargs)
