"""The plan that removes nothing."""

from dataclasses import dataclass

from vlmprune.methods.base import Method


@dataclass(frozen=True, kw_only=True)
class Exact(Method):
    """Remove nothing, so the answers are stock's: encode repeated images once, and check drafted tokens."""

    stage, sized_by, reads_question = "exact", "", False

    def __str__(self) -> str:
        return self.name
