"""Paired timings, and peak memory."""

import gc
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile


def interleaved(trials: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Each trial's seconds in each round. The order is shuffled, and a first round warms up."""
    order, generator = list(trials), np.random.default_rng(0)
    seconds: dict[str, list[float]] = {name: [] for name in trials}
    for _ in range(rounds + 1):
        generator.shuffle(order)
        for name in order:
            gc.collect()
            seconds[name].append(trials[name]())
    return {name: values[1:] for name, values in seconds.items()}


def median_with_interval(values: Sequence[float]) -> str:
    """With its 95% bootstrap interval."""
    medians = np.median(np.random.default_rng(0).choice(values, (2000, len(values))), axis=1)
    low, high = np.quantile(medians, [0.025, 0.975])
    return f"{np.median(values):.2f} ({low:.2f} to {high:.2f})"


def paired_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    return median_with_interval([a / b for a, b in zip(numerators, denominators, strict=True)])


def peak_bytes(work: Callable[[], object], device: torch.device) -> int:
    """The most tensor memory that `work` holds at once, beyond what was held before it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return torch.cuda.max_memory_allocated(device) - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recording:
        work()
        gc.collect()
    assert recording.profiler is not None and recording.profiler.kineto_results is not None
    events = [event for event in recording.profiler.kineto_results.events() if event.name() == "[memory]"]
    return max(accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())))
