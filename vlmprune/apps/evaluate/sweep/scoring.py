"""Scoring an arm's responses with a task's own metric."""

from __future__ import annotations

import inspect
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

from vlmprune.apps.evaluate.sweep.arms import UNPRUNED
from vlmprune.apps.evaluate.tasks.preflight import JUDGE_METRICS
from vlmprune.errors import InputError
from vlmprune.measure.agreement import agreement
from vlmprune.measure.measurer import Measured
from vlmprune.measure.statistics import Score, jackknife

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


@dataclass(frozen=True, kw_only=True)
class TaskScore(Score):
    by_document: list[float | None]  # None where a document's score is not a number


def score_arm(
    loaded: Loaded, answered: Sequence[Answered], docs: Sequence[Any], arm: str, folder: str
) -> TaskScore:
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
    values, images = zip(*scored, strict=True)
    groups = MOST_GROUPS if isinstance(values[0], Real) else MOST_GROUPS_IF_SLOW
    if JUDGE_METRICS.search(metric):  # a judge is paid for each call, so it gets no interval
        groups = 0
    score = jackknife(values, images, aggregate, groups)
    return TaskScore(**vars(score), by_document=[_as_number(item) for item in items])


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
