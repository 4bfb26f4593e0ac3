"""Timing the engine's own scoring and selection."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch

_LAPS: ContextVar[list[tuple[Any, Any]] | None] = ContextVar("laps", default=None)


def _mark(device: torch.device) -> Any:
    if device.type == "cpu":
        return time.perf_counter()
    event = torch.Event(device, enable_timing=True)  # waiting for the device here would slow the run
    event.record(torch.accelerator.current_stream(device))
    return event


@contextmanager
def selecting(device: torch.device) -> Iterator[None]:
    laps = _LAPS.get()
    began = None if laps is None else _mark(device)
    yield
    if laps is not None:
        laps.append((began, _mark(device)))


class Stopwatch:
    def __enter__(self) -> "Stopwatch":
        self._laps: list[tuple[Any, Any]] = []
        self._token = _LAPS.set(self._laps)
        return self

    def __exit__(self, *_: object) -> None:
        _LAPS.reset(self._token)

    def seconds(self) -> float:
        """Once the device has finished."""
        return sum(b - a if isinstance(a, float) else a.elapsed_time(b) / 1000 for a, b in self._laps)
