"""Tuning, from a loaded model to a verdict."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import median
from typing import Any

from vlmprune import __version__
from vlmprune.apps.evaluate.agreement import worst_differences
from vlmprune.apps.evaluate.responder import ModelResponder
from vlmprune.apps.evaluate.sweep.trial import Bench
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import to_calibrate
from vlmprune.apps.tune.judge import Asking, Judge, label
from vlmprune.apps.tune.reading import with_measured_focus
from vlmprune.apps.tune.search import Candidate, Search
from vlmprune.errors import InputError
from vlmprune.io.chat import images_in
from vlmprune.io.loading import Checkpoint
from vlmprune.io.loading.devices import describe_machine
from vlmprune.measure.encoder_cache import DiskEncoderCache
from vlmprune.measure.journal import Journal
from vlmprune.measure.keys import digest, model_fingerprint
from vlmprune.methods import Focus
from vlmprune.plan.plan import Plan

TUNE_VERSION = 1
LEAST_STAGE_SHARE = 0.1
RESIZED_SHARES = (0.6, 0.35, 0.15)  # of the image tokens


def open_bench(model: Any, checkpoint: Checkpoint, plans: Sequence[Plan], folder: Path) -> Bench:
    # Stored times are compared with new ones, so they must come from a like set-up.
    fingerprint = digest(model_fingerprint(model), describe_machine(model.device, model.dtype), __version__)
    features = DiskEncoderCache(checkpoint.family(model), plans, folder / "encoded", fingerprint)
    responder = ModelResponder(model, checkpoint.processor)
    return Bench(responder, features, Journal(folder / "answers", 0), fingerprint)


def run_tuning(
    model: Any,
    checkpoint: Checkpoint,
    ladders: Sequence[Sequence[Plan]],
    halves: tuple[list[Row], list[Row]],
    asking: Asking,
    floor: float,
    folder: Path,
) -> dict[str, Any]:
    plans = [ladder[0] for ladder in ladders]
    bench = open_bench(model, checkpoint, plans, folder)
    tuning, held_out = Judge(bench, asking, halves[0], "tuning"), Judge(bench, asking, halves[1], "held-out")

    shares, notes = tuning.stage_shares(), []
    for stage in sorted({plan.methods[0].stage for plan in plans}):
        if shares[stage] < LEAST_STAGE_SHARE:
            names = ", ".join(plan.methods[0].name for plan in plans if plan.methods[0].stage == stage)
            notes.append(f"Not tried: {names}, which could save {shares[stage]:.0%} of the time at most.")
    search, tried = Search(tuning, held_out, floor), []
    for ladder in (x for x in ladders if shares[x[0].methods[0].stage] >= LEAST_STAGE_SHARE):
        if isinstance(ladder[0].cache, Focus):
            try:
                ladder = with_measured_focus(ladder, bench, asking, to_calibrate(halves[0]))
            except InputError as error:
                notes.append(f"focus was tried with its default schedule: {error}.")
        tried.append(ladder)
    plan = search.best_plan(tried)
    size = search.best_size(_smaller_edges(tuning))
    speeds = {name: x.held_out.speed_up for name, x in (("plan", plan), ("resize", size)) if x and x.held_out}
    return {
        "version": TUNE_VERSION,
        "verdict": max(speeds, key=lambda name: speeds[name], default="nothing"),
        "floor": floor,
        "quality": "score" if asking.by_labels else "agreement",
        "items": {"tuning": len(halves[0]), "held_out": len(halves[1])},
        "plan": plan and _described(plan),
        "resize": size and _described(size),
        "tried": [_described(candidate) for candidate in search.tried],
        "differences": worst_differences(held_out.pairs(plan.treatment)) if plan else [],
        "notes": [
            *notes,
            *tuning.notes_on_cuts(),
            *(held_out.notes_on_warnings(plan.treatment) if plan else ()),
        ],
    }


def _smaller_edges(judge: Judge) -> list[int]:
    """Sizes that suit the item with a middling number of image tokens."""
    middle = median(cost.image_tokens for cost in judge.unpruned)
    row, cost = min(
        zip(judge.rows, judge.unpruned, strict=True), key=lambda x: abs(x[1].image_tokens - middle)
    )
    sizes, bench = [image.size for image in images_in(judge.asking.chat(row))], judge.bench
    edges = {
        bench.family.longest_edge_for(bench.responder.processor, sizes, round(share * cost.image_tokens))
        for share in (RESIZED_SHARES if sizes else ())
    }
    return sorted(filter(None, edges), reverse=True)


def _described(candidate: Candidate) -> dict[str, Any]:
    plan = candidate.treatment.plan
    return {
        "name": label(candidate.treatment),
        "config": plan and plan.to_config(),
        "longest_edge": candidate.treatment.longest_edge,
        "tuning": asdict(candidate.tuning),
        "held_out": candidate.held_out and asdict(candidate.held_out),
    }
