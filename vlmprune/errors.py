"""Everything that vlmprune raises or warns of."""

from collections.abc import Iterable
from difflib import get_close_matches


class VLMPruneError(Exception):
    """Base of every error that vlmprune raises."""


class OptionError(VLMPruneError, ValueError):
    """A method, option or config that is not valid."""


class InputError(VLMPruneError, ValueError):
    """An image, prompt or model name that cannot be used."""


class UnsupportedError(VLMPruneError):
    """A model or request that cannot be pruned correctly."""


class VLMPruneWarning(UserWarning):
    """A request ran, but the plan could not do all that it is meant to."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest match, or else every choice."""
    choices = sorted(set(known))
    nearest = get_close_matches(wrong.lower(), choices, n=1)
    return f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]
