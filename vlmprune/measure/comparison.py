"""Running a plan and the stock model on the same items, for the plan's speed and the quality it keeps."""

import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
from tqdm import tqdm

from vlmprune.errors import InputError, VLMPruneError
from vlmprune.io.chat import Chat
from vlmprune.measure.agreement import agreement, worst_differences
from vlmprune.measure.changes import numbers_differ, rate_interval
from vlmprune.measure.measurer import Measured, Measurer, Treatment
from vlmprune.measure.statistics import bounded_mean, bounded_share, more_images, paired_p_value, verdict
from vlmprune.plan.plan import Plan

RESULT_VERSION = 1
STOCK, NOISE = Treatment(), Treatment(shifted=True)
CHANGES: dict[str, Callable[[str, str], bool]] = {"answers": operator.ne, "numbers": numbers_differ}
SIGNIFICANT = 0.05 / len(CHANGES)  # each kind of change is tested, so they share the 5%


@dataclass(frozen=True)
class Item:
    id: str
    images: Sequence[str]  # the names of its files
    question: str
    labels: Sequence[str]  # the right answers, if any are known
    chat: Callable[[], Chat]  # opens the images, so that only one item's are in memory at a time
    settings: Mapping[str, Any]  # for generation
    score: Callable[[str, Sequence[str]], Any]  # of an answer against the labels, from 0 to 1


@dataclass(frozen=True)
class Outcome:
    speed_up: float
    kept: Mapping[str, Any]  # the share of the quality, and its 95% interval


class Comparison:
    """Compares any number of treatments with the stock model, on one set of items."""

    def __init__(
        self, measurer: Measurer, groups: Sequence[Sequence[Item]], by_labels: bool, name: str
    ) -> None:
        """The items of a group share images, so they are not independent, and count as one image.

        Unless it is measured `by_labels`, quality is agreement with stock's answers.
        """
        self.measurer, self.by_labels, self.name, self.images = measurer, by_labels, name, len(groups)
        self.items = [item for group in groups for item in group]
        self._groups = [number for number, group in enumerate(groups) for _ in group]
        self._answered: dict[str, list[Measured]] = {}

    @property
    def quality(self) -> str:
        return "score" if self.by_labels else "agreement"

    @cached_property
    def unpruned(self) -> list[Measured]:
        answers = self.answers(STOCK)
        if self.by_labels and not self._scores(STOCK).any():
            raise InputError(
                f"the unpruned model scores 0 on the {self.name} items, so there is no quality to keep: it "
                f"answers {answers[0].response!r} for {self.items[0].labels[0]!r}. Try another "
                "--instruction or --metric, or --ignore-labels"
            )
        return answers

    def answers(self, treatment: Treatment) -> list[Measured]:
        self.answer_together([treatment])
        return self._answered[repr(treatment)]

    def answer_together(self, treatments: Sequence[Treatment]) -> None:
        """The treatments take turns on each item, so that a drift in the machine's speed favours none."""
        if not (new := list({repr(x): x for x in treatments if repr(x) not in self._answered}.items())):
            return
        answers: dict[str, list[Measured]] = {key: [] for key, _ in new}
        label = f"{self.name}: {', '.join(str(x) for _, x in new)}"
        for item in tqdm(self.items, label, unit="item", leave=False, disable=None):
            self.measurer.next_question()
            try:
                chat = item.chat()
                for key, treatment in new:
                    answers[key].append(self.measurer.measure(chat, treatment, item.settings))
            except VLMPruneError as error:
                raise type(error)(f"item {item.id}: {error}") from error
            new.append(new.pop(0))  # another goes first on the next item
        self._answered |= answers

    def outcome(self, treatment: Treatment) -> Outcome:
        seconds = [sum(x.seconds for x in answers) for answers in (self.unpruned, self.answers(treatment))]
        own = self._scores(treatment)
        kept = bounded_share(own, self._scores(STOCK)) if self.by_labels else bounded_mean(own)
        return Outcome(seconds[0] / seconds[1], kept)

    def judge(self, plan: Plan, floor: float) -> dict[str, Any]:
        """The whole result for one plan. Nothing is chosen among plans, so no items need to be held out."""
        treatment = Treatment(plan)
        self.answer_together([STOCK, treatment])
        return {
            "version": RESULT_VERSION,
            "floor": floor,
            "quality": self.quality,
            "plan": {"name": str(treatment), "config": plan.to_config()},
            **self.evidence(treatment, floor),
            "differences": worst_differences(self.pairs(treatment)),
            "notes": [*self.notes_on_cuts(), *self.notes_on_warnings(treatment)],
        }

    def evidence(self, treatment: Treatment, floor: float) -> dict[str, Any]:
        """The verdict on a treatment, and what it changed beside what the model's own noise changes."""
        outcome = self.outcome(treatment)
        found, more = verdict(outcome.kept, floor), None
        if found == "unsure":
            more = more_images(self._scores(treatment), self._scores(STOCK), floor)
        return {
            "verdict": found,
            "more_images": more,
            "items": len(self.items),
            "images": self.images,
            **asdict(outcome),
            **{f"{kind}_changed": sum(self._changed(treatment, kind)) for kind in CHANGES},
            "noise_floor": self.outcome(NOISE).kept,
            "changes": {kind: self._beside_noise(treatment, kind) for kind in CHANGES},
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

    def _changed(self, treatment: Treatment, kind: str) -> list[bool]:
        pairs = zip(self.answers(treatment), self.unpruned, strict=True)
        return [CHANGES[kind](own.response, unpruned.response) for own, unpruned in pairs]

    def _beside_noise(self, treatment: Treatment, kind: str) -> dict[str, Any]:
        """The images with this kind of change in any of their answers."""
        own, noise = ([bool(x) for x in self._by_image(self._changed(t, kind))] for t in (treatment, NOISE))
        p_value = paired_p_value(own, noise)
        return {
            **{
                name: {"images": sum(x), "interval": list(rate_interval(sum(x), len(x)))}
                for name, x in (("plan", own), ("noise_floor", noise))
            },
            "p_value": p_value,
            "distinguishable": p_value <= SIGNIFICANT,
        }

    def _scores(self, treatment: Treatment) -> np.ndarray:
        rows = zip(self.items, self.answers(treatment), self.answers(STOCK), strict=True)
        return self._by_image(
            [
                item.score(own.response, item.labels)
                if self.by_labels
                else agreement(own.response, unpruned.response)
                for item, own, unpruned in rows
            ]
        )

    def _by_image(self, values: Sequence[float]) -> np.ndarray:
        """The mean over each image's items."""
        return np.bincount(self._groups, values) / np.bincount(self._groups)
