"""Wrapping the methods of one module instance, and undoing it."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial, update_wrapper
from inspect import Parameter, signature
from typing import Any

import torch
from torch import nn

from vlmprune.errors import VLMPruneWarning


class Wrappers:
    def __init__(self) -> None:
        self._wrapped: list[tuple[nn.Module, str, Any, Any]] = []

    def wrap(self, module: nn.Module, name: str, handler: Callable[..., Any]) -> Any:
        """`handler` gets the original, and a call's arguments by name."""
        original = getattr(module, name)
        parameters = signature(original).parameters.values()
        names = [x.name for x in parameters if x.kind is Parameter.POSITIONAL_OR_KEYWORD]
        wrapper = update_wrapper(
            partial(_by_keyword, handler, original, names), original, ("__name__", "__doc__"), ()
        )
        self._wrapped.append((module, name, wrapper, vars(module).get(name)))
        vars(module)[name] = wrapper
        return wrapper

    def remove(self) -> None:
        for module, name, wrapper, previous in self._wrapped:
            if vars(module).get(name) is wrapper:  # else someone has wrapped ours, which now only passes on
                del vars(module)[name]
                if previous is not None:
                    vars(module)[name] = previous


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


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
