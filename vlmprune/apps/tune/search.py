"""The search: climb each ladder until the quality falls, join the stages' best, and confirm.

The tuning items only choose a few candidates and their order. The held-out items test them in that order, up
to the first that is not safe. A plan below the floor can then be chosen only if the first such plan in the
order passes, however many were tried. That has a chance of at most 2.5%, and so has the same for a size.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vlmprune.measure.comparison import Outcome
from vlmprune.measure.measurer import Treatment
from vlmprune.measure.statistics import verdict
from vlmprune.methods import Method
from vlmprune.plan.plan import Plan, make_plan

WORTHWHILE = 1.05  # a smaller gain in speed may be noise, so the gentler candidate is preferred
Judging = Callable[[Treatment], Outcome]


@dataclass
class Candidate:
    treatment: Treatment
    tuning: Outcome
    held_out: Outcome | None = None


class Search:
    def __init__(
        self, tuning: Judging, held_out: Callable[[Sequence[Treatment]], Judging], floor: float
    ) -> None:
        """`held_out` is first told all the treatments that it may have to judge, to time them together."""
        self.tuning, self.held_out, self.floor = tuning, held_out, floor
        self.tried: list[Candidate] = []

    def best(self, ladders: Sequence[Sequence[Plan]], edges: Sequence[int]) -> list[Candidate | None]:
        """The fastest safe plan, and the fastest safe image size."""
        found = self._plans(ladders), self._climb(Treatment(longest_edge=edge) for edge in edges)
        orders = [_gentle_to_strong(candidates) for candidates in found]
        if not any(orders):
            return [None, None]
        judging = self.held_out([x.treatment for order in orders for x in order])
        return [self._confirm(order, judging) for order in orders]

    def _plans(self, ladders: Sequence[Sequence[Plan]]) -> list[Candidate]:
        promising = [x for ladder in ladders for x in self._climb(Treatment(plan) for plan in ladder)]
        fastest: dict[str, Method] = {}
        for candidate in _fastest_first(promising):
            assert candidate.treatment.plan is not None
            (method,) = candidate.treatment.plan.methods
            fastest.setdefault(method.stage, method)
        joined = [[*fastest.values()][:count] for count in range(2, len(fastest) + 1)]
        return promising + self._climb(Treatment(make_plan(methods, None, {})) for methods in joined)

    def _climb(self, steps: Iterable[Treatment]) -> list[Candidate]:
        promising = []
        for treatment in steps:
            self.tried.append(Candidate(treatment, self.tuning(treatment)))
            if verdict(self.tried[-1].tuning.kept, self.floor) == "unsafe":
                break
            promising.append(self.tried[-1])
        return promising

    def _confirm(self, order: Sequence[Candidate], judging: Judging) -> Candidate | None:
        best, speed_up = None, 1.0
        for candidate in order:
            candidate.held_out = judging(candidate.treatment)
            if verdict(candidate.held_out.kept, self.floor) != "safe":
                break
            if candidate.held_out.speed_up >= WORTHWHILE * speed_up:
                best, speed_up = candidate, candidate.held_out.speed_up
        return best


def _gentle_to_strong(candidates: Sequence[Candidate]) -> list[Candidate]:
    """Up to three, from the one that kept most to the fastest. Each is worthwhile beside the one before."""
    order: list[Candidate] = []
    for candidate in sorted(candidates, key=lambda x: (-x.tuning.kept["value"], x.tuning.speed_up)):
        if candidate.tuning.speed_up >= WORTHWHILE * (order[-1].tuning.speed_up if order else 1.0):
            order.append(candidate)
    return [x for i, x in enumerate(order) if i in (0, len(order) // 2, len(order) - 1)]


def _fastest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    worthwhile = (x for x in candidates if x.tuning.speed_up >= WORTHWHILE)
    return sorted(worthwhile, key=lambda x: -x.tuning.speed_up)
