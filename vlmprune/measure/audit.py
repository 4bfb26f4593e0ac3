"""Auditing: checking a share of a plan's answers against the unpruned model."""

from dataclasses import dataclass
from typing import Any

from vlmprune.measure.changes import numbers_differ, rate_interval
from vlmprune.measure.keys import digest

NOISE_ADVICE = (
    "Even a harmless change to an image alters some answers. To see how many, and whether this plan alters "
    "more, run vlmprune check on the same files with the same plan."
)


def is_audited(share: float, *identity: object) -> bool:
    """The choice depends on the input alone, so every run makes the same, and a larger share adds to it."""
    return int(digest("audit", *identity)[:13], 16) < share * 16**13


@dataclass
class AuditTally:
    audited: int = 0
    changed: int = 0
    numbers_changed: int = 0

    def add(self, answer: str, unpruned: str) -> None:
        self.audited += 1
        self.changed += answer != unpruned
        self.numbers_changed += numbers_differ(answer, unpruned)

    def to_dict(self) -> dict[str, Any]:
        """The counts, and the 95% interval of each rate."""
        names = ("changed", "numbers_changed")
        return vars(self) | {f"{x}_interval": rate_interval(getattr(self, x), self.audited) for x in names}

    def __str__(self) -> str:
        if not self.audited:
            return "No answer was audited."

        def rate(count: int) -> str:
            low, high = rate_interval(count, self.audited)
            return f"{count:,} ({count / self.audited:.1%}; 95% interval {low:.1%} to {high:.1%})"

        return (
            f"Of {self.audited:,} audited answers, {rate(self.changed)} differ from the unpruned model's, "
            f"and in {rate(self.numbers_changed)} a number changed."
        )
