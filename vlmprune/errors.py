"""The errors and warnings of vlmprune."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from difflib import get_close_matches


class VLMPruneError(Exception):
    """The base class of every error that vlmprune raises. Bad options and inputs are also `ValueError`s."""


class OptionError(VLMPruneError, ValueError):
    """A method, option or config that is not valid."""


class InputError(VLMPruneError, ValueError):
    """An image, prompt or model name that cannot be used."""


class UnsupportedError(VLMPruneError):
    """A model or request that cannot be pruned correctly."""


class VLMPruneWarning(UserWarning):
    """The class of every warning that vlmprune gives, such as when a plan could not do all that was asked."""


_COLLECTED: ContextVar[list[str] | None] = ContextVar("collected warnings", default=None)


def warn(message: str) -> None:
    """Issue a `VLMPruneWarning`, or hand the message to the `collecting_warnings` block that is running."""
    if (collected := _COLLECTED.get()) is None:
        warnings.warn(message, VLMPruneWarning, stacklevel=3)
    else:
        collected.append(message)


@contextmanager
def collecting_warnings() -> Iterator[list[str]]:
    """Collect this thread's warnings instead of showing them. They are shown after all if the block fails.

    `warnings.catch_warnings` cannot be used, because it changes state that every thread shares.
    """
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        try:
            yield collected
        finally:
            _COLLECTED.reset(token)
    except Exception:
        for message in collected:
            warn(message)
        raise


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest match, or else every choice."""
    choices = sorted(set(known))
    nearest = get_close_matches(wrong.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
