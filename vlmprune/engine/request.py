"""One `generate` call, or one direct forward call."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.trace import Trace
from vlmprune.plan import Plan
from vlmprune.report import Report
from vlmprune.spans import ImageSpan


@dataclass
class Request:
    plan: Plan | None  # None runs the stock model
    publish: Callable[[Report], None] | None = None
    prompt_end: int | None = None  # a column of the whole conversation
    prompts: int | None = None  # rows before beams or samples repeat them
    images: tuple[tuple[ImageSpan, ...], ...] | None = None  # by prompt; found before generate encodes them
    resent_images: tuple[tuple[ImageSpan, ...], ...] | None = (
        None  # with those seen, if all are encoded again
    )
    pixels: Mapping[str, Any] | None = None  # as given, before beams or samples repeat them
    chunk_size: int | None = None
    compiled_step: Callable[..., Tensor] | None = None
    started: bool = False
    cache: Any = None
    report: Report | None = None
    kept: list[Tensor] = field(default_factory=list)  # with no cache, each step drops what the first did
    traces: dict[tuple[int, int], Trace] = field(default_factory=dict)  # by prompt and the image's start

    def owns(self, inputs: Mapping[str, Any]) -> bool:
        """False for a side call, as classifier-free guidance makes with a prompt and cache of its own."""
        if not self.started:
            return True
        return given_cache(inputs) is self.cache and (self.cache is not None or not inputs.get("use_cache"))
