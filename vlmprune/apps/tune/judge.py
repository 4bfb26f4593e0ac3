"""How fast a treatment is on a set of questions, and how much of the quality it keeps."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np
from tqdm import tqdm

from vlmprune.apps.evaluate.agreement import agreement
from vlmprune.apps.evaluate.requests import user_turn
from vlmprune.apps.evaluate.sweep.arms import Treatment
from vlmprune.apps.evaluate.sweep.scoring import Score, bounded, estimate, share_of
from vlmprune.apps.evaluate.sweep.trial import Bench
from vlmprune.apps.evaluate.tasks.metrics import METRICS, instructed
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import by_image
from vlmprune.errors import InputError, VLMPruneError
from vlmprune.io.chat import Chat
from vlmprune.io.visuals import open_visuals
from vlmprune.measure.journal import Measured
from vlmprune.methods import Method
from vlmprune.plan.options import abridged


@dataclass(frozen=True)
class Asking:
    by_labels: bool
    frames: int
    instruction: str | None = None
    max_new_tokens: int | None = None  # None for the metric's own
    dpi: int | None = None

    def chat(self, row: Row) -> Chat:
        default = METRICS[row.metric].instruction if self.by_labels else ""
        text = instructed(row.question, default if self.instruction is None else self.instruction)
        visuals = [x for reference in row.images for x in open_visuals(reference, self.frames, self.dpi)]
        return (user_turn(text, visuals, self.frames),)

    def settings(self, row: Row, has_markup: bool) -> dict[str, Any]:
        reads_markup = not self.by_labels or METRICS[row.metric].reads_markup
        tags = {"skip_special_tokens": False} if has_markup and reads_markup else {}
        tokens = self.max_new_tokens or METRICS[row.metric].max_new_tokens
        return {"max_new_tokens": tokens, "do_sample": False, **tags}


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
        f"{name}={abridged(x)}"
        for name, x in method.options().items()
        if name == method.sized_by or name in changed
    ]
    return " ".join([method.name, *shown])


class Judge:
    def __init__(self, bench: Bench, asking: Asking, rows: Sequence[Row], name: str) -> None:
        self.bench, self.asking, self.name, groups = bench, asking, name, by_image(rows)
        self.rows = [row for group in groups for row in group]
        self.groups = [number for number, group in enumerate(groups) for _ in group]
        self._answered: dict[str, list[Measured]] = {}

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
        interval = bounded(estimate([kept], len(set(self.groups))), not self.asking.by_labels)
        return Outcome(_seconds(unpruned) / _seconds(costs), interval)

    def pairs(self, treatment: Treatment) -> list[dict[str, Any]]:
        """Each item's answer beside the unpruned model's."""
        return [
            {
                "item": ", ".join(map(os.path.basename, row.images)),
                "images": row.images,
                "question": row.question,
                "answer": own.response,
                "unpruned_answer": unpruned.response,
            }
            for row, own, unpruned in zip(self.rows, self._answers(treatment), self.unpruned, strict=True)
        ]

    def notes_on_cuts(self) -> list[str]:
        if not (cut := [cost for cost in self.unpruned if cost.was_cut]):
            return []
        return [
            f"{len(cut)} of {len(self.rows)} unpruned answers were cut at {cut[0].answer_tokens} tokens, so "
            "nothing is known of how the plan does further on: raise --max-new-tokens."
        ]

    def notes_on_warnings(self, treatment: Treatment) -> list[str]:
        warned = [cost.warnings[0] for cost in self._answers(treatment) if cost.warnings]
        return [f"The plan warned on {len(warned)} of {len(self.rows)} items, as in: {x}" for x in warned[:1]]

    def _answers(self, treatment: Treatment) -> list[Measured]:
        if (key := repr(treatment)) not in self._answered:
            self._answered[key] = self._measure(treatment)
        return self._answered[key]

    def _measure(self, treatment: Treatment) -> list[Measured]:
        costs, has_markup = [], self.bench.responder.decoder.has_markup
        for row in tqdm(
            self.rows, f"{self.name}: {label(treatment)}", unit="item", leave=False, disable=None
        ):
            self.bench.next_question()
            try:
                costs.append(
                    self.bench.measure(
                        self.asking.chat(row), treatment, self.asking.settings(row, has_markup), 0
                    )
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
            if self.groups[-1] > 0  # one image gives no interval
        ]
        return Score(aggregate(items), np.array(left_out), [])


def _seconds(costs: Sequence[Measured]) -> float:
    return sum(x.encoder_seconds + x.prefill_seconds + x.decode_seconds for x in costs)
