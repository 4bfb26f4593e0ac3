"""Running a plan and the stock model on the same items, for the plan's speed and the quality it keeps."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from tqdm import tqdm

from vlmprune.errors import InputError, VLMPruneError
from vlmprune.io.chat import Chat
from vlmprune.measure.agreement import agreement, worst_differences
from vlmprune.measure.measurer import Measured, Measurer, Treatment
from vlmprune.measure.statistics import Score, jackknife, quality_kept, verdict
from vlmprune.plan.plan import Plan

RESULT_VERSION = 1


@dataclass(frozen=True)
class Item:
    id: str
    images: Sequence[str]  # the names of its files
    question: str
    labels: Sequence[str]  # the right answers, if any are known
    chat: Callable[[], Chat]  # opens the images, so that only one item's are in memory at a time
    settings: Mapping[str, Any]  # for generation
    score: Callable[[str, Sequence[str]], Any]  # of an answer, against the labels


@dataclass(frozen=True)
class Outcome:
    speed_up: float
    kept: Mapping[str, Any]  # the share of the quality, and its 95% interval


class Comparison:
    """Compares any number of treatments with the stock model, on one set of items."""

    def __init__(
        self,
        measurer: Measurer,
        groups: Sequence[Sequence[Item]],
        aggregate: Callable[[Sequence[Any]], float] | None,
        name: str,
    ) -> None:
        """The items of a group share images, and `aggregate` makes one score of the items' scores.

        Without it the labels are not used, and quality is agreement with stock's answers.
        """
        self.measurer, self.aggregate, self.name = measurer, aggregate, name
        self.items = [item for group in groups for item in group]
        self._groups = [number for number, group in enumerate(groups) for _ in group]
        self._answered: dict[str, list[Measured]] = {}

    @property
    def quality(self) -> str:
        return "agreement" if self.aggregate is None else "score"

    @cached_property
    def unpruned(self) -> list[Measured]:
        answers = self.answers(Treatment())
        if self.aggregate is not None and self._score(answers).value <= 0:
            raise InputError(
                f"the unpruned model scores 0 on the {self.name} items, so there is no quality to keep: it "
                f"answers {answers[0].response!r} for {self.items[0].labels[0]!r}. Try another "
                "--instruction or --metric, or --ignore-labels"
            )
        return answers

    def answers(self, treatment: Treatment) -> list[Measured]:
        if (key := repr(treatment)) not in self._answered:
            items = tqdm(self.items, f"{self.name}: {treatment}", unit="item", leave=False, disable=None)
            self._answered[key] = [self._answer(item, treatment) for item in items]
        return self._answered[key]

    def outcome(self, treatment: Treatment) -> Outcome:
        unpruned, own = self.unpruned, self.answers(treatment)
        kept = quality_kept([(self._score(own), self._score(unpruned))], is_agreement=self.aggregate is None)
        return Outcome(sum(x.seconds for x in unpruned) / sum(x.seconds for x in own), kept)

    def judge(self, plan: Plan, floor: float) -> dict[str, Any]:
        """The whole result for one plan. Nothing is chosen among plans, so no items need to be held out."""
        treatment = Treatment(plan)
        outcome, pairs = self.outcome(treatment), self.pairs(treatment)
        return {
            "version": RESULT_VERSION,
            "verdict": verdict(outcome.kept, floor),
            "floor": floor,
            "quality": self.quality,
            "items": len(self.items),
            "plan": {"name": str(treatment), "config": plan.to_config()},
            **asdict(outcome),
            "answers_changed": sum(pair["answer"] != pair["unpruned_answer"] for pair in pairs),
            "differences": worst_differences(pairs),
            "notes": [*self.notes_on_cuts(), *self.notes_on_warnings(treatment)],
        }

    def pairs(self, treatment: Treatment) -> list[dict[str, Any]]:
        """Each item's answer beside the unpruned model's."""
        return [
            {
                "item": ", ".join(map(os.path.basename, item.images)),
                "images": item.images,
                "question": item.question,
                "answer": own.response,
                "unpruned_answer": unpruned.response,
            }
            for item, own, unpruned in zip(self.items, self.answers(treatment), self.unpruned, strict=True)
        ]

    def notes_on_cuts(self) -> list[str]:
        if not (cut := [x for x in self.unpruned if x.was_cut]):
            return []
        return [
            f"{len(cut)} of {len(self.items)} unpruned answers were cut at {cut[0].answer_tokens} tokens, so "
            "nothing is known of how the plan does further on: raise --max-new-tokens."
        ]

    def notes_on_warnings(self, treatment: Treatment) -> list[str]:
        if not (warned := [x.warnings[0] for x in self.answers(treatment) if x.warnings]):
            return []
        return [f"The plan warned on {len(warned)} of {len(self.items)} items, as in: {warned[0]}"]

    def _answer(self, item: Item, treatment: Treatment) -> Measured:
        self.measurer.next_question()
        try:
            return self.measurer.measure(item.chat(), treatment, item.settings)
        except VLMPruneError as error:
            raise type(error)(f"item {item.id}: {error}") from error

    def _score(self, answers: Sequence[Measured]) -> Score:
        if self.aggregate is None:
            shares = [agreement(x.response, y.response) for x, y in zip(answers, self.unpruned, strict=True)]
            return jackknife(shares, self._groups, fmean)
        scores = [item.score(x.response, item.labels) for x, item in zip(answers, self.items, strict=True)]
        return jackknife(scores, self._groups, self.aggregate)
