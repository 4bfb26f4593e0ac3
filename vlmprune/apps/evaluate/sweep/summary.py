"""From answers to the figures in results.json."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from vlmprune.apps.evaluate.sweep.arms import UNPRUNED, Arm
from vlmprune.apps.evaluate.sweep.controls import Controls
from vlmprune.apps.evaluate.sweep.scoring import Answered, Loaded, score_arm
from vlmprune.apps.evaluate.sweep.table import NOT_IN_KEPT
from vlmprune.measure.agreement import worst_differences
from vlmprune.measure.keys import digest
from vlmprune.measure.measurer import Measured
from vlmprune.measure.statistics import (
    Estimate,
    Score,
    difference,
    estimate,
    mean_score,
    quality_kept,
    share_of,
)

COSTS = ("image_tokens_layer_average", "cache_bytes", "flops", "seconds")
SHOWN = ("question", "answer", "unpruned_answer")


def summarise(
    tasks: Sequence[Loaded], answered: Mapping[str, Sequence[Answered]], arms: Sequence[Arm], folder: Path
) -> dict[str, Any]:
    scores: dict[str, dict[str, Score]] = {arm.name: {} for arm in arms}
    samples: list[dict[str, Any]] = []
    for task in tasks:
        documents = answered[task.name]
        docs = [task.task.eval_docs_no_media[document.doc_id] for document in documents]
        for arm in arms:
            for run in arm.runs():
                scratch = str(folder / "metric-files" / f"{run.series[:20]}-{digest(run.name)[:6]}")
                score = score_arm(task, documents, docs, run.name, scratch)
                scores.setdefault(run.name, {})[task.name] = score
                samples += _samples(task, documents, docs, run.name, score.by_document)
            if arm.seeds:
                scores[arm.name][task.name] = mean_score([scores[run.name][task.name] for run in arm.runs()])

    # A share of the unpruned score means nothing where that is zero, or where lower is better.
    comparable = [
        task.name
        for task in tasks
        if scores[UNPRUNED][task.name].value > 0
        and task.task.higher_is_better().get(task.metric) is not False
    ]
    notes = [NOT_IN_KEPT.format(task.name) for task in tasks if task.name not in comparable]
    unlabelled = {task.name for task in tasks if task.is_unlabelled}
    notes += [
        f"{name} has no answers, so its score is the share of words in common with the unpruned answers."
        for name in sorted(unlabelled)
    ]
    summary: dict[str, Any] = {
        "tasks": [{"name": x.name, "metric": x.metric, "items": len(answered[x.name])} for x in tasks],
        "arms": [
            _arm_summary(arm, scores, comparable, unlabelled, [x for x in samples if x["arm"] in names])
            for arm in arms
            for names in [{run.name for run in arm.runs()}]
        ],
        "notes": [
            *notes,
            *_cut_notes(answered),
            *_warning_notes(answered, [run for arm in arms for run in arm.runs()]),
        ],
        "samples": samples,
    }
    controls = Controls(summary)
    for row in summary["arms"]:
        row["loses_to"] = controls.losses(row)
    return summary


def _samples(
    task: Loaded, documents: Sequence[Answered], docs: Sequence[Any], arm: str, scores: Sequence[float | None]
) -> Iterator[dict[str, Any]]:
    for document, doc, value in zip(documents, docs, scores, strict=True):
        answer, unpruned = _answer(document.responses[arm]), _answer(document.responses[UNPRUNED])
        yield {
            "task": task.name,
            "doc_id": document.doc_id,
            "arm": arm,
            "question": str(task.requests[document.doc_id][0].args[0]),
            "target": str(task.task.doc_to_target(doc)),
            "answer": answer,
            "unpruned_answer": unpruned,
            "changed": answer != unpruned,
            "score": value,
            **_cost(document.costs[arm]),
        }


def _answer(responses: list[list[Any]]) -> str:
    firsts = [repeats[0] for repeats in responses]
    if not isinstance(firsts[0], tuple):
        return " | ".join(text for first in firsts for text in ([first] if isinstance(first, str) else first))
    if len(firsts) == 1:
        return "greedy" if firsts[0][1] else "not greedy"
    return f"choice {min(range(len(firsts)), key=lambda i: firsts[i][0])}"


def _cost(costs: Sequence[Measured]) -> dict[str, float]:
    """Over a document's requests and rounds: sizes are averaged, and work is summed."""
    sizes = (
        "prompt_tokens",
        "image_tokens",
        "image_tokens_layer_average",
        "encoder_share",
        "cache_entries",
        "cache_bytes",
    )
    work = ("answer_tokens", "flops", "encoder_seconds", "prefill_seconds", "decode_seconds")
    figures = {name: fmean(getattr(cost, name) for cost in costs) for name in sizes}
    figures |= {name: sum(getattr(cost, name) for cost in costs) for name in work}
    return {**figures, "seconds": sum(figures[name] for name in work[2:])}


def _arm_summary(
    arm: Arm,
    scores: Mapping[str, Mapping[str, Score]],
    comparable: list[str],
    unlabelled: set[str],
    samples: list[dict[str, Any]],
) -> dict[str, Any]:
    own, unpruned = scores[arm.name], scores[UNPRUNED]
    if arm.name == UNPRUNED:  # it equals itself for certain, so few images add no margin
        own = {task: replace(score, images=0) for task, score in own.items()}

    def kept(less: str | None = None) -> Estimate:
        if not comparable:
            return {"value": None, "low": None, "high": None}
        if less is None:
            return quality_kept(
                [(own[x], unpruned[x]) for x in comparable], unlabelled.issuperset(comparable)
            )
        return estimate([share_of(difference(own[x], scores[less][x]), unpruned[x]) for x in comparable])

    leads = {control: kept(less=control) for control in arm.controls}
    by_task = {task: [sample for sample in samples if sample["task"] == task] for task in own}
    by_seed = {
        str(run.seed): fmean(scores[run.name][task].value / unpruned[task].value for task in comparable)
        for run in (arm.runs() if arm.seeds and comparable else ())
    }
    return {
        "name": arm.name,
        "series": arm.series,
        "role": arm.role,
        "stage": arm.stage,
        **({} if arm.budget is None else {"budget": arm.budget}),
        "plan": None if arm.plan is None or arm.layer_average or arm.seeds else str(arm.plan),
        "scores": {
            task: {
                "value": score.value,
                "change": estimate([difference(score, unpruned[task])], _scale(unpruned[task].value)),
            }
            for task, score in own.items()
        },
        "kept": kept(),
        "lead_over_controls": leads,
        "loses_to": [control for control, lead in leads.items() if (lead["value"] or 0) < -1e-12],
        "answers_changed": round(sum(sample["changed"] for sample in samples) / len(arm.runs())),
        **({"kept_by_seed": by_seed} if by_seed else {}),
        "differences": worst_differences(
            {"item": x["target"], **{key: x[key] for key in SHOWN}}
            for x in samples
            if x["task"] in unlabelled and arm.role == "method"
        ),
        # Tasks weigh equally here, as they do in `kept`.
        **{name: fmean(fmean(x[name] for x in group) for group in by_task.values()) for name in COSTS},
    }


def _cut_notes(answered: Mapping[str, Sequence[Answered]]) -> Iterator[str]:
    for task, documents in answered.items():
        costs = [(arm, cost) for document in documents for arm, own in document.costs.items() for cost in own]
        if cut := [(arm, cost) for arm, cost in costs if cost.was_cut]:
            yield (
                f"{task}: {len(cut)} of {len(costs)} answers were cut at {cut[0][1].answer_tokens} tokens, "
                f"{sum(arm == UNPRUNED for arm, _ in cut)} of them unpruned. See --max-new-tokens."
            )


def _warning_notes(answered: Mapping[str, Sequence[Answered]], arms: Sequence[Arm]) -> Iterator[str]:
    documents = [document for group in answered.values() for document in group]
    for arm in arms:
        costs = [cost for document in documents for cost in document.costs[arm.name]]
        if warned := [cost.warnings[0] for cost in costs if cost.warnings]:
            example = Counter(warned).most_common(1)[0][0]
            yield f"{arm.name} warned on {len(warned)} of {len(costs)} requests, as in: {example}"
        target = arm.layer_average
        if target and (missed := sum(abs(cost.image_tokens_layer_average - target) > 1 for cost in costs)):
            yield (
                f"{arm.name} missed its target on {missed} of {len(costs)} requests, which have fewer image "
                "tokens than the target, or already exceed it in the layers before k. The table shows what "
                "was measured."
            )


def _scale(score: float) -> float:
    """What one item can add to a score's total. Metrics are shares, percentages, or sums of those."""
    return max(1.0 if abs(score) <= 2 else 100.0, abs(score))
