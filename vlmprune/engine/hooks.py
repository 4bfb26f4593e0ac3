"""Attaching to one model instance, and leaving it as it was."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from inspect import Parameter, signature
from typing import Any

import torch
from torch import nn

from vlmprune.engine import tap
from vlmprune.engine.cache import history_of
from vlmprune.engine.call import Call
from vlmprune.engine.compat import given_cache, naming_the_cache
from vlmprune.engine.generation import prepare_generation
from vlmprune.engine.layout import real_tokens
from vlmprune.engine.pixels import repeat_by_row
from vlmprune.engine.positions import spatial_positions
from vlmprune.engine.reports import report_log
from vlmprune.engine.request import Request
from vlmprune.errors import UnsupportedError, VLMPruneWarning
from vlmprune.models import Family
from vlmprune.plan import Plan, plan_for_call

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
    with _LOCK:
        engine = vars(model).get(ATTRIBUTE) or Engine(model, family)
        engine.plan, engine.family = plan, family


def clear_plan(model: nn.Module) -> None:
    with _LOCK:
        if (engine := vars(model).get(ATTRIBUTE)) is not None:
            engine.plan = None
            engine.detach_if_idle()


class Engine:
    """The hooks on one model. It holds the plan for new requests, and nothing of those that run."""

    def __init__(self, model: Any, family: Family) -> None:
        self.model, self.family = model, family
        self.plan: Plan | None = None
        self.decoder = model.get_submodule(family.decoder_path)
        self._running = 0
        self._wrapped: list[tuple[nn.Module, str, Any, Any]] = []
        # Wrappers rather than hooks: `model.forward(...)` skips hooks, and a call may need several passes.
        self._wrap(model, "generate", self._generate)
        self._wrap(model, "forward", self._forward)
        if model.base_model not in (model, self.decoder):
            self._wrap(model.base_model, "forward", self._forward_base)
        self._wrap(self.decoder, "forward", self._decode)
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
        for module, name, wrapper, previous in self._wrapped:
            if vars(module).get(name) is wrapper:  # else someone has wrapped ours, which now only passes on
                del vars(module)[name]
                if previous is not None:
                    vars(module)[name] = previous
        for layer, hook in zip(self.decoder.layers, self._hooks, strict=True):
            hook.remove()
            tap.detach(layer.self_attn)
        del vars(self.model)[ATTRIBUTE]

    def _wrap(self, module: nn.Module, name: str, handler: Callable[..., Any]) -> None:
        original = getattr(module, name)
        parameters = signature(original).parameters.values()
        names = [
            parameter.name for parameter in parameters if parameter.kind is Parameter.POSITIONAL_OR_KEYWORD
        ]
        wrapper = update_wrapper(
            partial(_by_keyword, handler, original, names), original, ("__name__", "__doc__"), ()
        )
        if module is self.model and name == "forward" and (named := naming_the_cache(signature(original))):
            vars(wrapper)["__signature__"] = named
        self._wrapped.append((module, name, wrapper, vars(module).get(name)))
        vars(module)[name] = wrapper

    @contextmanager
    def _request(self, pruning: object) -> Iterator[Request]:
        override = None if pruning is None or pruning is False else plan_for_call(pruning)
        if override is not None:
            override.check(len(self.decoder.layers), self.family.spatial_positions)
        with _LOCK:
            plan = None if pruning is False else override or self.plan
            if plan is not None and ATTRIBUTE not in vars(self.model):
                raise UnsupportedError("pruning= needs the hooks that prune() attaches, and they are gone")
            self._running += 1
        try:
            yield Request(plan, report_log(self.model).publish)
        finally:
            with _LOCK:
                self._running -= 1
                self.detach_if_idle()

    def _generate(self, original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
        with self._request(inputs.pop("pruning", None)) as request, _setting(_GENERATING, (self, request)):
            if request.plan is not None:
                prepare_generation(request, self.model, self.family, self.decoder, inputs)
            return original(**inputs)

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
        with _setting(_FORWARDING, (self, request, inputs)):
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
        return Call(request, self.family, self.decoder, outer, inputs).run(original)


def _by_keyword(
    handler: Callable[..., Any], original: Callable[..., Any], names: list[str], /, *args: Any, **kwargs: Any
) -> Any:
    inputs = dict(**dict(zip(names[: len(args)], args, strict=True)), **kwargs)
    if torch.compiler.is_compiling():
        return _uncompiled(handler, original, inputs)
    return handler(original, inputs)


@torch.compiler.disable
def _uncompiled(handler: Callable[..., Any], original: Callable[..., Any], inputs: dict[str, Any]) -> Any:
    message = (
        "a pruned forward is not compiled as a whole: pass compile_config= to generate, to compile decoding"
    )
    warnings.warn(message, VLMPruneWarning, stacklevel=2)
    return handler(original, inputs)


def _enter_layer(number: int, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    step = kwargs.get(tap.STEP_KEYWORD)
    return None if step is None else ((step.enter_layer(number, args[0], kwargs), *args[1:]), kwargs)


@contextmanager
def _setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
