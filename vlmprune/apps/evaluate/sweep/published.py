"""Scores from papers, which a table shows beside the user's own."""

from collections.abc import Mapping
from numbers import Real
from typing import Any

from vlmprune.errors import OptionError

FORM = "{arm: a row's name, source: a paper, scores: {a task's name: a number}}"


def checked_published(given: object) -> dict[str, Any]:
    if not isinstance(given, Mapping) or set(given) != {"arm", "source", "scores"}:
        raise OptionError(f"a published row is {FORM}, not {given!r}")
    scores = given["scores"]
    if not isinstance(scores, Mapping) or not all(isinstance(x, Real) for x in scores.values()):
        raise OptionError(f"the published scores of {given['arm']} must be numbers, by task")
    return {"arm": str(given["arm"]), "source": str(given["source"]), "scores": dict(scores)}
