"""Running every arm in turn, and the figures that come of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from tqdm import tqdm

from vlmprune.apps.bench.arms import Arm
from vlmprune.apps.bench.measure import interleaved, paired_ratio, peak_bytes, spread
from vlmprune.measure.runner import Runner
from vlmprune.models import family_of
from vlmprune.plan.plan import Plan
from vlmprune.report import Report

BENCH_VERSION = 1
STOCK, AGAIN, RECIPE = "stock", "stock again", "fastv, published recipe"
DECODE_TOKENS = 8
STAGES = ("encoder", "prefill", "first_token", "selection")
MOST_EAGER_BYTES = 2**33


def run_bench(
    model: Any,
    request: Mapping[str, Any],
    plans: Mapping[str, Plan],
    rounds: int,
    decode_rounds: int,
    settings: Mapping[str, Any],
) -> dict[str, Any]:
    """`plans` are keyed by the names of their rows. `settings` are for `generate` under a cache method."""
    runner = Runner(model)
    arms = {STOCK: Arm(runner, request), AGAIN: Arm(runner, request)}
    notes = []
    fastv = [name for name, plan in plans.items() if plan.name == "fastv"]
    for name, plan in plans.items():
        config = model.config
        plan = plan.fitted(family_of(model), config.text_config.num_hidden_layers, config)
        arms[name] = Arm(runner, request, plan, settings=settings if plan.bound else {})
        if name in fastv[:1] and (obstacle := too_large_for_eager(model, request)):
            notes.append(obstacle)
        elif name in fastv[:1]:
            arms[RECIPE] = Arm(runner, request, plan, backend="eager")
            if len(fastv) > 1:
                notes.append(f"The published recipe ran only as {name}.")
    chunking = {"prefill_chunk_size": settings.get("prefill_chunk_size")}
    growing = {
        name: Arm(runner, request, replace(arm.plan, cache=replace(bound, decode="grow")), settings=chunking)
        for name, arm in arms.items()
        if arm.plan and (bound := arm.plan.bound) and bound.decode == "bounded"
    }

    with tqdm(total=len(arms) * (rounds + 1), desc="prompts", leave=False, disable=None) as progress:
        peaks = {}
        for name, arm in arms.items():  # also the warm-up
            peaks[name] = peak_bytes(arm.prepare, model.device)
            progress.update()
        prefills = interleaved({name: arm.prefill for name, arm in arms.items()}, rounds, progress.update)
    decodes, limits = _time_decoding(arms, growing, decode_rounds)

    stock_encoder = arms[STOCK].encoder_flops()

    def stage(name: str, which: str) -> list[float]:
        return [run[which] for run in prefills[name]]

    results = []
    for name, arm in arms.items():
        limit = decodes[limits[name]] if name in limits else None
        encoder = arm.encoder_flops() if arm.plan and arm.plan.vision else stock_encoder
        total = total_flop_ratio(arm.start.report, stock_encoder, encoder)
        results.append(
            {
                "name": name,
                "plan": arm.plan and str(arm.plan),
                "acts_in_encoder": bool(arm.plan and arm.plan.encoder),
                "seconds": {
                    **{x: spread(stage(name, x)) for x in STAGES},
                    "per_token": spread(decodes[name]),
                },
                "speed_up": {
                    **{x: paired_ratio(stage(STOCK, x), stage(name, x)) for x in STAGES[:3]},
                    "per_token": paired_ratio(decodes[STOCK], decodes[name]),
                },
                "flop_ratio": arm.start.report.flop_ratio if arm.start.report else 1.0,
                "encoder_flops": encoder,
                "total_flop_ratio": total,
                "of_total_flop_ratio": paired_ratio(
                    stage(STOCK, "first_token"), [total * x for x in stage(name, "first_token")]
                ),
                "decoding_of_limit": limit and paired_ratio(limit, decodes[name]),
                "growing_of_limit": paired_ratio(limit, decodes[f"{name} grow"])
                if limit and name in growing
                else None,
                "peak_bytes": peaks[name],
                "cache_bytes": arm.start.cache_bytes,
                "key_value_bytes": arm.start.key_value_bytes,
                "reason": arm.start.report and arm.start.report.reason,
            }
        )
    reports = [arm.start.report for arm in arms.values() if arm.start.report]
    described = {
        "tokens": request["attention_mask"].sum(dim=1).tolist(),
        "image_tokens": reports[0].image_tokens_in,
    }
    return {
        "version": BENCH_VERSION,
        "request": described,
        "encoder_share": stock_encoder / (stock_encoder + reports[0].stock_flops),
        "rounds": rounds,
        "arms": results,
        "notes": notes,
    }


def total_flop_ratio(report: Report | None, stock_encoder: int, encoder: int) -> float:
    """Of all the work before the first token: a report counts only the decoder's."""
    return 1.0 if report is None else (stock_encoder + report.stock_flops) / (encoder + report.flops)


def _time_decoding(
    arms: Mapping[str, Arm], growing: Mapping[str, Arm], rounds: int
) -> tuple[dict[str, list[float]], dict[str, str]]:
    """The seconds a token of each trial, and the name of each pruned arm's limit among them."""
    extra = {f"{name} grow": arm for name, arm in growing.items()}
    limits = {}
    for name, arm in arms.items():
        if arm.plan is not None and name != RECIPE:
            short = arm.as_short()
            limits[name] = f"text of {short.request['attention_mask'].sum(dim=1).tolist()}"
            extra.setdefault(limits[name], short)
    for arm in extra.values():
        arm.prepare()
    trials = {name: partial(arm.decode, DECODE_TOKENS) for name, arm in {**arms, **extra}.items()}
    with tqdm(total=len(trials) * (rounds + 1), desc="decoding", leave=False, disable=None) as progress:
        seconds = interleaved(trials, rounds + 1, progress.update)
    return {name: values[1:] for name, values in seconds.items()}, limits


def too_large_for_eager(model: Any, request: Mapping[str, Any]) -> str | None:
    batch, tokens = request["input_ids"].shape
    needed = 3 * 4 * batch * model.config.text_config.num_attention_heads * tokens**2
    free = torch.cuda.mem_get_info(model.device)[0] if model.device.type == "cuda" else MOST_EAGER_BYTES
    if needed <= free:
        return None
    return (
        f"The published recipe was not run: its attention would take {needed / 2**30:.0f} GiB in each layer."
    )
