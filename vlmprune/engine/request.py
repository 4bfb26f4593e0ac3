"""One `generate` call, or one direct forward call."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.models import Family
from vlmprune.plan import Plan
from vlmprune.report import Report
from vlmprune.spans import Located


@dataclass
class Request:
    """Nothing that it holds refers back to it, so all is freed when the call returns."""

    plan: Plan
    family: Family
    publish: Callable[[Report], None] | None = None
    # Read from `generate`'s arguments:
    prompt_end: int | None = None  # a column of the whole conversation
    prompts: int | None = None  # rows before beams or samples repeat them
    images: Located | None = None  # by prompt
    resent_images: Located | None = None  # with those that the cache holds, if all are encoded again
    pixels: Mapping[str, Any] | None = None  # as given, before beams or samples repeat them
    chunk_size: int | None = None
    compiled_step: Callable[..., Tensor] | None = None
    # Left by its forwards:
    started: bool = False
    cache: PrunedCache | None = None
    kept: list[Tensor] = field(default_factory=list)  # with no cache, each step drops what the first did
    encoder_outputs: dict[tuple[int, int], EncoderOutput] = field(default_factory=dict)  # by prompt and start

    def owns(self, inputs: Mapping[str, Any]) -> bool:
        """False for a side call, as classifier-free guidance makes with a prompt and cache of its own."""
        if not self.started:
            return True
        return given_cache(inputs) is self.cache and (self.cache is not None or not inputs.get("use_cache"))

    def copies(self, rows: int) -> int:
        """How many of a forward's `rows` each prompt has become, as beams or samples."""
        return max(1, rows // (self.prompts or rows))

    def report(self, report: Report | None) -> None:
        if self.publish is not None and report is not None:
            self.publish(report)
