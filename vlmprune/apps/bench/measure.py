"""Measuring on a machine whose speed drifts."""

import gc
import random
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np
import torch
from scipy.stats import binom
from torch.profiler import ProfilerActivity, profile

Result = TypeVar("Result")
Spread = dict[str, float]


def interleaved(
    trials: Mapping[str, Callable[[], Result]], rounds: int, tick: Callable[[], object]
) -> dict[str, list[Result]]:
    """Each round runs every trial once, in a new order."""
    gc.collect()
    gc.freeze()  # a full collection takes longer than a short trial
    try:
        return shuffled_rounds(trials, rounds, tick)
    finally:
        gc.unfreeze()


def shuffled_rounds(
    trials: Mapping[str, Callable[[], Result]], rounds: int, tick: Callable[[], object] = lambda: None
) -> dict[str, list[Result]]:
    """`interleaved`, for a process that has frozen its older objects itself."""
    order, generator = list(trials), random.Random(0)
    results: dict[str, list[Result]] = {name: [] for name in trials}
    for _ in range(rounds):
        generator.shuffle(order)
        for name in order:
            gc.collect()
            results[name].append(trials[name]())
            tick()
    return results


def spread(values: Sequence[float]) -> Spread:
    """The median, and the narrowest pair of order statistics that holds the true one 95 times in 100.

    Fewer than six values have no such pair. They give their range, and `coverage` says what that is worth.
    """
    ordered, tails = sorted(values), binom.cdf(np.arange(len(values)), len(values), 0.5)
    outside = max(0, int((tails <= 0.025).sum()) - 1)  # the values beyond each end
    return {
        "median": float(np.median(values)),
        "low": float(ordered[outside]),
        "high": float(ordered[-1 - outside]),
        "coverage": float(1 - 2 * tails[outside]),
    }


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Spread:
    return spread([a / b for a, b in zip(numerators, denominators, strict=True)])


def peak_bytes(work: Callable[[], object], device: torch.device) -> int | None:
    """The most tensor memory that `work` holds at once, beyond what was held before; None where unknown."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    if device.type != "cpu":
        work()
        return None
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
        gc.collect()
    assert recording.profiler is not None and recording.profiler.kineto_results is not None
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
