"""Scoring an arm's responses with a task's own metric, and how sure that score is."""

from __future__ import annotations

import inspect
import math
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
from scipy.stats import t as student

from vlmprune.apps.evaluate.agreement import agreement
from vlmprune.apps.evaluate.sweep.arms import UNPRUNED
from vlmprune.apps.evaluate.tasks.preflight import JUDGE_METRICS
from vlmprune.errors import InputError
from vlmprune.measure.journal import Measured

# Each group costs one more run of the metric, which for some means starting Java.
MOST_GROUPS, MOST_GROUPS_IF_SLOW = 200, 20


@dataclass
class Answered:
    """One document under every arm."""

    doc_id: int
    images: str  # equal for documents that show the same ones
    responses: dict[str, list[list[Any]]]  # by arm, then by request, then by repeat
    costs: dict[str, list[Measured]]


@dataclass
class Loaded:
    """A task with its requests built."""

    name: str
    task: Any
    metric: str
    requests: dict[int, list[Any]]  # by document

    @property
    def is_unlabelled(self) -> bool:
        return getattr(self.task, "is_unlabelled", False)


@dataclass
class Score:
    value: float
    left_out: np.ndarray  # the value with each group of images left out in turn
    by_document: list[float | None]
    images: int = 0  # separate ones, or sets of them


def score_arm(
    loaded: Loaded, answered: Sequence[Answered], docs: Sequence[Any], arm: str, folder: str
) -> Score:
    task, metrics = loaded.task, loaded.metric.split("+")  # the score is their sum, as MME's total is
    for document in answered:
        for request, responses in zip(loaded.requests[document.doc_id], document.responses[arm], strict=True):
            request.resps = responses
    task.apply_filters()
    items: list[Any] = []
    for document, doc in zip(answered, docs, strict=True):
        filtered = [
            next(iter(request.filtered_resps.values())) for request in loaded.requests[document.doc_id]
        ]
        if loaded.is_unlabelled:
            items.append(agreement(document.responses[arm][0][0], document.responses[UNPRUNED][0][0]))
        else:
            found = task.process_results(dict(doc), filtered)
            own = {name: found[name] for name in metrics if found.get(name) is not None}
            items.append(found.get(metrics[0]) if len(metrics) == 1 else own or None)

    aggregate, metric = _aggregator(loaded, metrics, folder), loaded.metric
    scored = [
        (item, document.images) for item, document in zip(items, answered, strict=True) if item is not None
    ]
    if not scored:
        raise InputError(
            f"no item of {loaded.name} has a value for {metric}: choose another, as {loaded.name}:METRIC"
        )
    images = {key: number for number, key in enumerate(dict.fromkeys(key for _, key in scored))}
    groups = min(len(images), MOST_GROUPS if isinstance(scored[0][0], Real) else MOST_GROUPS_IF_SLOW)
    if groups < 2 or JUDGE_METRICS.search(metric):  # a judge is paid for each call
        groups = 0
    left_out = [aggregate([item for item, key in scored if images[key] % groups != g]) for g in range(groups)]
    # Last, as some metrics also write the file that a leaderboard wants.
    value = aggregate([item for item, _ in scored])
    return Score(value, np.array(left_out), [_as_number(item) for item in items], len(images))


def mean_score(scores: Sequence[Score]) -> Score:
    """Over runs on the same items."""
    value, left_out = np.mean([x.value for x in scores]), np.mean([x.left_out for x in scores], axis=0)
    return Score(float(value), left_out, [], scores[0].images)


def _aggregator(loaded: Loaded, metrics: list[str], folder: str) -> Callable[[list[Any]], float]:
    if len(metrics) > 1:
        parts = {name: _aggregator(loaded, [name], folder) for name in metrics}
        return lambda items: sum(
            part(own) for name, part in parts.items() if (own := [x[name] for x in items if name in x])
        )
    function = loaded.task.aggregation()[metrics[0]]
    extra = (
        {"args": Namespace(output_path=folder)} if "args" in inspect.signature(function).parameters else {}
    )

    def aggregate(items: list[Any]) -> float:
        value = function(items, **extra)
        if not isinstance(value, Real):
            raise InputError(f"the metric {loaded.metric} of {loaded.name} gives no number to compare")
        return float(value)

    return aggregate


def _as_number(item: Any) -> float | None:
    item = item.get("score") if isinstance(item, dict) else item
    return float(item) if isinstance(item, Real) else None


def estimate(
    parts: Sequence[tuple[float, np.ndarray]], images: int = 0, scale: float = 1.0
) -> dict[str, float | None]:
    """The mean of independent statistics, and its 95% interval, from the jackknife values of each.

    A jackknife knows nothing of failures that the sample happened to miss: on a few `images` that all
    agree, it has no width. So the margin is at least the share of `scale` that so many could have missed.
    """
    value = sum(full for full, _ in parts) / len(parts)
    if not math.isfinite(value):
        return {"value": None, "low": None, "high": None}
    if not all(len(left_out) and np.isfinite(left_out).all() for _, left_out in parts):
        return {"value": value, "low": None, "high": None}
    variances = np.array([(len(left_out) - 1) * left_out.var() for _, left_out in parts]) / len(parts) ** 2
    margin = 0.0
    if variances.sum() > 1e-24:
        freedom = variances.sum() ** 2 / sum(
            v**2 / (len(x) - 1) for v, (_, x) in zip(variances, parts, strict=True)
        )
        margin = float(student.ppf(0.975, freedom) * math.sqrt(variances.sum()))
    if images:
        margin = max(margin, scale * (1 - 0.025 ** (1 / images)))
    return {"value": value, "low": value - margin, "high": value + margin}


def bounded(kept: dict[str, float | None], is_agreement: bool) -> dict[str, float | None]:
    """A share kept is not negative, and nothing agrees more than fully."""
    return {end: x and min(max(x, 0.0), 1.0 if is_agreement else math.inf) for end, x in kept.items()}


def share_of(score: Score, unpruned: Score, less: Score | None = None) -> tuple[float, np.ndarray]:
    """A score, or its lead over another, as a share of the unpruned model's, paired item by item."""
    top, tops = (
        (score.value - less.value, score.left_out - less.left_out) if less else (score.value, score.left_out)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return float(np.divide(top, unpruned.value)), tops / unpruned.left_out
