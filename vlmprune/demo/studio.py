"""What the demo asks of the model. Call it from one thread at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from PIL import Image
from torch import Tensor

from vlmprune.demo.jobs import Job
from vlmprune.errors import VLMPruneWarning
from vlmprune.inspection import Inspection, inspect
from vlmprune.io.chat import placed
from vlmprune.io.loading import Checkpoint
from vlmprune.plan import Plan, plan_for_call
from vlmprune.runner.encoder_cache import EncoderCache
from vlmprune.runner.features import Visual
from vlmprune.runner.runner import Runner
from vlmprune.runner.timing import Timing
from vlmprune.viz.holdings import cache_split, share_held
from vlmprune.viz.overlay import dimmed, overlay, side_by_side

SHOWN_EDGE = 640


@dataclass(frozen=True)
class Measures:
    image: Image.Image
    image_tokens: int
    kept_tokens: float
    cache_bytes: int
    timing: Timing
    split: dict[str, list[float]] | None
    notes: list[str]


@dataclass
class Column:
    title: str
    plan: dict[str, Any] = field(default_factory=dict)  # `prune`'s arguments; none for the unpruned model
    share: float = 1.0
    answer: str = ""
    measures: Measures | None = None


@dataclass(frozen=True)
class Asked:
    inputs: Any
    shown: list[Image.Image]
    visuals: list[Visual]
    job: Job

    @property
    def image_tokens(self) -> int:
        return sum(visual.tokens for visual in self.visuals)


class Studio:
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.layers: int = checkpoint.config.text_config.num_hidden_layers
        self.features = EncoderCache(checkpoint.family(model))
        self.runner = Runner(model, encoder_cache=self.features)

    def fits(self, method: str) -> bool:
        """Whether this model takes the method at all; `k` is the visitor's to set."""
        return plan_for_call(method).misfit(self.checkpoint.family) is None

    def ask(self, images: Sequence[Image.Image], question: str, job: Job) -> Asked:
        inputs = placed(self.checkpoint.inputs(images, question), self.model.device, self.model.dtype)
        shown = [image.copy() for image in images]
        for image in shown:
            image.thumbnail((SHOWN_EDGE, SHOWN_EDGE))
        return Asked(inputs, shown, self.features.visuals(inputs), job)

    def _encode(self, asked: Asked, plan: Plan | None) -> None:
        """Ahead of the request, to show progress."""
        status = asked.job.status
        for number, visual in enumerate(asked.visuals, 1):
            asked.job.status = f"Encoding image {number}"
            self.features.get(visual, plan.encoder if plan else None)
        asked.job.status = status

    def answer(self, asked: Asked, column: Column, max_new_tokens: int) -> None:
        """Fill in the column, its answer word by word."""
        processor = self.checkpoint.processor
        plan = self.checkpoint.check(plan_for_call(column.plan)) if column.plan else None
        self._encode(asked, plan)
        settings = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1}
        result = self.runner.generate(asked.inputs, plan, **settings, streamer=_Streamer(column, processor))
        report, split, notes = result.report, None, []
        if plan is None or report is None:
            image, kept = side_by_side([x.copy() for x in asked.shown]), float(asked.image_tokens)
        elif plan.cache is None:
            image, kept = overlay(asked.shown, report, processor), report.image_tokens_out
        else:
            held, images, split = share_held(result.cache), report.rows[0].images, cache_split(result.cache)
            image = dimmed(asked.shown, images, processor, held)
            kept = float(held[[position for x in images for position in x.positions()]].sum())
        if report is not None:
            notes = [str(x.message) for x in result.warnings if issubclass(x.category, VLMPruneWarning)]
            notes += [f"Encoded {report.encoder}"] if report.encoder else []
            notes += [*report.notes, *([f"Nothing was removed: {report.reason}"] if report.reason else [])]
        column.measures = Measures(
            image, asked.image_tokens, kept, result.cache_bytes, result.timing, split, notes
        )

    def inspect(self, asked: Asked, budget: float, max_new_tokens: int) -> Inspection:
        self._encode(asked, None)
        with self.features.replaying(asked.inputs):
            return inspect(self.model, budget=budget, max_new_tokens=max(2, max_new_tokens), **asked.inputs)


class _Streamer:
    def __init__(self, column: Column, processor: Any) -> None:
        self.column, self.processor = column, processor
        self.tokens: list[int] | None = None  # until the prompt has passed

    def put(self, tokens: Tensor) -> None:
        self.tokens = [] if self.tokens is None else [*self.tokens, *tokens.flatten().tolist()]
        self.column.answer = self.processor.decode(self.tokens, skip_special_tokens=True).strip()

    def end(self) -> None:
        pass
