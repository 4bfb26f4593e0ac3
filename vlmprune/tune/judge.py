"""How fast a treatment is on a set of questions, and how much of the quality it keeps."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from tqdm import tqdm

from vlmprune.errors import InputError, VLMPruneError
from vlmprune.evaluate.requests import user_turn
from vlmprune.evaluate.sweep.arms import Treatment
from vlmprune.evaluate.sweep.scoring import Score, estimate, share_of
from vlmprune.evaluate.sweep.trial import Bench
from vlmprune.evaluate.tasks.metrics import METRICS, instructed
from vlmprune.evaluate.tasks.rows import Row
from vlmprune.io.chat import Chat
from vlmprune.methods import Method
from vlmprune.runner.journal import Measured
from vlmprune.tune.items import by_image

UNLABELLED_TOKENS = 32
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # scripts whose characters each count as a word
WORD = re.compile(rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)*|[{UNSPACED}]|[^\W{UNSPACED}]+")


@dataclass(frozen=True)
class Asking:
    by_labels: bool
    frames: int
    instruction: str | None = None
    max_new_tokens: int | None = None

    def chat(self, row: Row) -> Chat:
        default = METRICS[row.metric].instruction if self.by_labels else ""
        text = instructed(row.question, default if self.instruction is None else self.instruction)
        return (user_turn(text, row.images, self.frames),)

    def settings(self, row: Row) -> dict[str, Any]:
        default = METRICS[row.metric].max_new_tokens if self.by_labels else UNLABELLED_TOKENS
        return {"max_new_tokens": self.max_new_tokens or default, "do_sample": False}


@dataclass(frozen=True)
class Outcome:
    speed_up: float
    kept: Mapping[str, Any]  # the value, and its 95% interval


def label(treatment: Treatment) -> str:
    if treatment.plan is None:
        return "unpruned" if treatment.longest_edge is None else f"longest_edge={treatment.longest_edge}"
    return " + ".join(map(_method_label, treatment.plan.methods))


def _method_label(method: Method) -> str:
    changed = method.changed_options()
    shown = [
        f"{name}={x}" for name, x in method.options().items() if name == method.sized_by or name in changed
    ]
    return " ".join([method.name, *shown])


def agreement(answer: str, unpruned: str) -> float:
    """The share of words that two answers have in common, in order. A number is one word."""
    words = [WORD.findall(text.casefold()) for text in (answer, unpruned)]
    return (
        SequenceMatcher(None, words[0], words[1], autojunk=False).ratio()
        if any(words)
        else float(answer == unpruned)
    )


class Judge:
    def __init__(self, bench: Bench, asking: Asking, rows: Sequence[Row], name: str) -> None:
        self.bench, self.asking, self.name, groups = bench, asking, name, by_image(rows)
        self.rows = [row for group in groups for row in group]
        self.groups = [number for number, group in enumerate(groups) for _ in group]

    @cached_property
    def unpruned(self) -> list[Measured]:
        costs = self._answers(Treatment())
        if self.asking.by_labels and self._score(costs, costs).value <= 0:
            raise InputError(
                f"the unpruned model scores 0 on the {self.name} items, so there is no quality to keep: it "
                f"answers {costs[0].response!r} for {self.rows[0].answers[0]!r}. Try another "
                "--instruction or --metric, or --ignore-labels"
            )
        return costs

    def stage_shares(self) -> dict[str, float]:
        """The share of the unpruned time that each stage could save at most."""
        prefill, decode = (
            sum(getattr(x, f"{name}_seconds") for x in self.unpruned) for name in ("prefill", "decode")
        )
        total = _seconds(self.unpruned)
        return {"vision": 1.0, "tokens": (prefill + decode) / total, "cache": decode / total}

    def __call__(self, treatment: Treatment) -> Outcome:
        unpruned, costs = self.unpruned, self._answers(treatment)
        kept = share_of(self._score(costs, unpruned), self._score(unpruned, unpruned))
        most = math.inf if self.asking.by_labels else 1.0
        bounded = {name: x and min(max(x, 0.0), most) for name, x in estimate([kept]).items()}
        return Outcome(_seconds(unpruned) / _seconds(costs), bounded)

    def _answers(self, treatment: Treatment) -> list[Measured]:
        costs = []
        for row in tqdm(
            self.rows, f"{self.name}: {label(treatment)}", unit="item", leave=False, disable=None
        ):
            self.bench.next_question()
            try:
                costs.append(
                    self.bench.measure(self.asking.chat(row), treatment, self.asking.settings(row), 0)
                )
            except VLMPruneError as error:
                raise type(error)(f"item {row.id}: {error}") from error
        return costs

    def _score(self, costs: Sequence[Measured], unpruned: Sequence[Measured]) -> Score:
        by_labels = self.asking.by_labels
        items = [
            METRICS[row.metric].score(own.response, row.answers)
            if by_labels
            else agreement(own.response, x.response)
            for row, own, x in zip(self.rows, costs, unpruned, strict=True)
        ]
        aggregate = METRICS[self.rows[0].metric].aggregate if by_labels else fmean
        left_out = [
            aggregate([item for item, own in zip(items, self.groups, strict=True) if own != group])
            for group in set(self.groups)
        ]
        return Score(aggregate(items), np.array(left_out), [])


def _seconds(costs: Sequence[Measured]) -> float:
    return sum(x.encoder_seconds + x.prefill_seconds + x.decode_seconds for x in costs)
