"""The search: climb each ladder until the quality falls, join the stages' best, and confirm."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from vlmprune.measure.comparison import Outcome
from vlmprune.measure.measurer import Treatment
from vlmprune.measure.statistics import verdict
from vlmprune.methods import Method
from vlmprune.plan.plan import Plan, make_plan

WORTHWHILE = 1.05
MOST_CONFIRMATIONS = 3  # each further one makes it likelier that something passes by luck
Judging = Callable[[Treatment], Outcome]


@dataclass
class Candidate:
    treatment: Treatment
    tuning: Outcome
    held_out: Outcome | None = None


class Search:
    def __init__(self, tuning: Judging, held_out: Judging, floor: float) -> None:
        self.tuning, self.held_out, self.floor = tuning, held_out, floor
        self.tried: list[Candidate] = []

    def meets_floor(self, outcome: Outcome) -> bool:
        return verdict(outcome.kept, self.floor) != "unsafe"

    def best_plan(self, ladders: Sequence[Sequence[Plan]]) -> Candidate | None:
        safe = [x for ladder in ladders for x in self._climb(Treatment(plan) for plan in ladder)]
        fastest: dict[str, Method] = {}
        for candidate in _fastest_first(safe):
            assert candidate.treatment.plan is not None
            (method,) = candidate.treatment.plan.methods
            fastest.setdefault(method.stage, method)
        joined = [[*fastest.values()][:count] for count in range(2, len(fastest) + 1)]
        safe += self._climb(Treatment(make_plan(methods, None, {})) for methods in joined)
        return self._confirm(safe)

    def best_size(self, edges: Sequence[int]) -> Candidate | None:
        return self._confirm(self._climb(Treatment(longest_edge=edge) for edge in edges))

    def _climb(self, steps: Iterable[Treatment]) -> list[Candidate]:
        safe = []
        for treatment in steps:
            self.tried.append(Candidate(treatment, self.tuning(treatment)))
            if not self.meets_floor(self.tried[-1].tuning):
                break
            safe.append(self.tried[-1])
        return safe

    def _confirm(self, safe: Sequence[Candidate]) -> Candidate | None:
        for candidate in _fastest_first(safe)[:MOST_CONFIRMATIONS]:
            candidate.held_out = self.held_out(candidate.treatment)
            if self.meets_floor(candidate.held_out) and candidate.held_out.speed_up >= WORTHWHILE:
                return candidate
        return None


def _fastest_first(candidates: Sequence[Candidate]) -> list[Candidate]:
    worthwhile = (x for x in candidates if x.tuning.speed_up >= WORTHWHILE)
    return sorted(worthwhile, key=lambda x: -x.tuning.speed_up)
