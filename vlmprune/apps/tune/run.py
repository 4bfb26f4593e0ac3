"""Tuning, from a loaded model to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import TUNING_SHARE, by_image, to_calibrate
from vlmprune.apps.tune.requests import RequestSettings, open_measurer
from vlmprune.apps.tune.search import Candidate, Judging, Search
from vlmprune.errors import InputError
from vlmprune.io.chat import images_in
from vlmprune.io.loading import Checkpoint
from vlmprune.measure.agreement import worst_differences
from vlmprune.measure.comparison import RESULT_VERSION, STOCK, Comparison
from vlmprune.measure.measurer import Measured, Treatment
from vlmprune.methods import Focus
from vlmprune.plan.plan import Plan

LEAST_STAGE_SHARE = 0.1
RESIZED_SHARES = (0.6, 0.35, 0.15)  # of the image tokens


def run_tuning(
    model: Any,
    checkpoint: Checkpoint,
    ladders: Sequence[Sequence[Plan]],
    halves: tuple[list[Row], list[Row]],
    settings: RequestSettings,
    floor: float,
    folder: Path,
) -> dict[str, Any]:
    plans = [ladder[0] for ladder in ladders]
    measurer = open_measurer(model, checkpoint, [Treatment(plan) for plan in plans], folder)
    tuning = last = settings.comparison(measurer, halves[0], "tuning")

    def held_out(treatments: Sequence[Treatment]) -> Judging:
        nonlocal last
        last = settings.comparison(
            open_measurer(model, checkpoint, treatments, folder), halves[1], "held-out"
        )
        last.answer_together([STOCK, *treatments])
        return last.outcome

    shares, notes = _stage_shares(tuning.unpruned), []
    for stage in sorted({plan.methods[0].stage for plan in plans}):
        if shares[stage] < LEAST_STAGE_SHARE:
            names = ", ".join(plan.methods[0].name for plan in plans if plan.methods[0].stage == stage)
            notes.append(f"Not tried: {names}, which could save {shares[stage]:.0%} of the time at most.")
    search, tried = Search(tuning.outcome, held_out, floor), []
    for ladder in (x for x in ladders if shares[x[0].methods[0].stage] >= LEAST_STAGE_SHARE):
        if isinstance(ladder[0].cache, Focus):
            try:
                ladder = settings.with_calibrated_focus(measurer, to_calibrate(halves[0]), ladder)
            except InputError as error:
                notes.append(f"focus was tried with its default schedule: {error}.")
        tried.append(ladder)
    plan, size = search.best(tried, _smaller_edges(tuning))

    def described(candidate: Candidate) -> dict[str, Any]:
        own = candidate.treatment
        return {
            "name": str(own),
            "config": own.plan and own.plan.to_config(),
            "longest_edge": own.longest_edge,
            "tuning": asdict(candidate.tuning),
            "held_out": candidate.held_out and _with_tuning_images(last.evidence(own, floor)),
        }

    closest = None
    if last is tuning and search.tried:  # nothing was worth holding out, so the noise floor is measured here
        best = max(search.tried, key=lambda x: x.tuning.kept["value"]).treatment
        closest = {"name": str(best), **tuning.evidence(best, floor), "verdict": None, "more_images": None}
    speeds = {name: x.held_out.speed_up for name, x in (("plan", plan), ("resize", size)) if x and x.held_out}
    return {
        "version": RESULT_VERSION,
        "verdict": max(speeds, key=lambda name: speeds[name], default="nothing"),
        "floor": floor,
        "quality": tuning.quality,
        "items": {"tuning": len(halves[0]), "held_out": len(halves[1])},
        "images": {"tuning": tuning.images, "held_out": len(by_image(halves[1]))},
        "plan": plan and described(plan),
        "resize": size and described(size),
        "tried": [described(candidate) for candidate in search.tried],
        "closest": closest,
        "differences": worst_differences(last.pairs(plan.treatment)) if plan else [],
        "notes": [
            *notes,
            *tuning.notes_on_cuts(),
            *(last.notes_on_warnings(plan.treatment) if plan else ()),
        ],
    }


def _stage_shares(unpruned: Sequence[Measured]) -> dict[str, float]:
    """The share of the unpruned time that each stage could save at most."""
    prefill, decode = sum(x.prefill_seconds for x in unpruned), sum(x.decode_seconds for x in unpruned)
    total = sum(x.seconds for x in unpruned)
    return {"vision": 1.0, "tokens": (prefill + decode) / total, "cache": decode / total}


def _smaller_edges(comparison: Comparison) -> list[int]:
    """Image sizes that suit the item with the median number of image tokens."""
    middle = median(cost.image_tokens for cost in comparison.unpruned)
    pairs = zip(comparison.items, comparison.unpruned, strict=True)
    item, cost = min(pairs, key=lambda x: abs(x[1].image_tokens - middle))
    sizes, measurer = [image.size for image in images_in(item.chat())], comparison.measurer
    edges = {
        measurer.family.longest_edge_for(
            measurer.responder.processor, sizes, round(share * cost.image_tokens)
        )
        for share in (RESIZED_SHARES if sizes else ())
    }
    return sorted(filter(None, edges), reverse=True)


def _with_tuning_images(evidence: dict[str, Any]) -> dict[str, Any]:
    """A search holds out only some of any further images, so it needs more than a test of one plan."""
    more = evidence["more_images"]
    return evidence | {"more_images": more and math.ceil(more / (1 - TUNING_SHARE))}
