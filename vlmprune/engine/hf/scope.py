"""Handing a request down this thread's stack, from `generate` to `forward` to the encoder and the decoder."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

from vlmprune.engine.inputs.request import Request


class Scope(NamedTuple):
    owner: object  # the hooks of the model that is running
    request: Request | None = None  # None runs the stock model
    arguments: dict[str, Any] | None = None  # of the model's forward, once that has begun


SCOPE: ContextVar[Scope] = ContextVar("scope")
OUTSIDE = Scope(None)


def scope_of(owner: object) -> Scope:
    """Its `owner` is None if that model is not the one running."""
    scope = SCOPE.get(OUTSIDE)
    return scope if scope.owner is owner else OUTSIDE


@contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
