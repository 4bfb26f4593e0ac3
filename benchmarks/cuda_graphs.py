"""Counting what `torch.compile` compiles, and the CUDA graphs that it records and replays."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._dynamo.utils import counters


@contextmanager
def counting_graphs() -> Iterator[dict[str, int]]:
    """The counts are complete once the block has ended.

    A recording counts when it first runs, as torch also records an empty graph to hold its memory pool.
    """
    counts, new = {"compiled": 0, "recorded": 0, "replayed": 0}, set[int]()
    kind = torch.cuda.CUDAGraph
    capture, replay = kind.capture_begin, kind.replay

    def on_capture(graph: Any, *args: Any, **kwargs: Any) -> None:
        new.add(id(graph))
        capture(graph, *args, **kwargs)

    def on_replay(graph: Any) -> None:
        counts["recorded" if id(graph) in new else "replayed"] += 1
        new.discard(id(graph))
        replay(graph)

    before = counters["stats"]["unique_graphs"]
    with patch.object(kind, "capture_begin", on_capture), patch.object(kind, "replay", on_replay):
        yield counts
    counts["compiled"] = counters["stats"]["unique_graphs"] - before
