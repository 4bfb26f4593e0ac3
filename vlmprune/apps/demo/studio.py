"""What the demo asks of the model. Call it from one thread at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from vlmprune.apps.demo.jobs import Job
from vlmprune.apps.inspection import Inspection, inspect
from vlmprune.apps.viz.holdings import cache_split, share_held
from vlmprune.apps.viz.overlay import dimmed, overlay, side_by_side
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import placed
from vlmprune.io.loading import Checkpoint
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.features import Visual
from vlmprune.measure.runner import Runner
from vlmprune.measure.timing import Timing
from vlmprune.methods import CacheMethod
from vlmprune.plan.plan import EncoderPlan, Plan, plan_for_call

SHOWN_EDGE = 640
DROPPED = "dark patches were dropped, and dim ones were merged or are seen only in the thumbnail"
EVICTED = (
    "a patch's brightness is the share of layers and heads whose cache still holds it when the answer "
    "ends, and the count of image tokens is their mean"
)
QUANTISED = "no patch is dropped, because the cache holds every one in fewer bits"


@dataclass(frozen=True)
class Measures:
    image: Image.Image
    legend: str  # what the image's shading means
    image_tokens: int
    kept_tokens: float
    cache_bytes: int
    timing: Timing
    split: dict[str, list[float]] | None
    notes: list[str]
    is_cut: bool  # by the token limit, or because it was looping
    is_loop: bool


@dataclass
class Column:
    title: str
    plan: dict[str, Any] = field(default_factory=dict)  # `prune`'s arguments; none for the unpruned model
    size: str = ""  # its label in the chart of costs, which leaves out a column that has none
    has_begun: bool = False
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
        self.decoder = Decoder(checkpoint.processor, model.generation_config)
        self._forget_features()

    def _forget_features(self) -> None:
        self.features = EncoderCache(self.checkpoint.family(self.model))
        self.runner = Runner(self.model, encoder_cache=self.features)

    def warm_up(self, images: Sequence[Image.Image], question: str) -> None:
        """A model's first pass is slow, so no visitor is shown its time."""
        self.compare(self.ask(images, question, Job()), [Column("")], 2)
        self._forget_features()

    def ask(self, images: Sequence[Image.Image], question: str, job: Job) -> Asked:
        inputs = placed(self.checkpoint.inputs(images, question), self.model.device, self.model.dtype)
        shown = [image.copy() for image in images]
        for image in shown:
            image.thumbnail((SHOWN_EDGE, SHOWN_EDGE))
        return Asked(inputs, shown, self.features.visuals(inputs), job)

    def compare(self, asked: Asked, columns: Sequence[Column], max_new_tokens: int) -> None:
        """Fill in the columns, their answers word by word."""
        plans = [self.checkpoint.check(plan_for_call(x.plan)) if x.plan else None for x in columns]
        encoders = [plan.encoder for plan in plans if plan and plan.encoder]
        if encoders:  # times that are set against each other are taken together
            self._forget_features()
        # The plans that record least go first, so that none is charged for what only another records.
        for encoder in sorted((x for x in encoders if not x.vision), key=lambda x: x.records_keys):
            self._encode(asked, encoder)
        for number, (column, plan) in enumerate(zip(columns, plans, strict=True), 1):
            asked.job.status = f"Answering {number} of {len(columns)}: {column.title}"
            column.has_begun = True
            self._encode(asked, plan.encoder if plan else None)
            column.measures = self._answer(asked, column, plan, max_new_tokens)

    def inspect(self, asked: Asked, budget: float, max_new_tokens: int) -> Inspection:
        self._encode(asked, None)
        with self.features.replaying(asked.inputs):
            return inspect(self.model, budget=budget, max_new_tokens=max(2, max_new_tokens), **asked.inputs)

    def _encode(self, asked: Asked, plan: EncoderPlan | None) -> float:
        """Ahead of the request, to show progress. Returns the seconds that the pass took."""
        status, seconds = asked.job.status, 0.0
        for number, visual in enumerate(asked.visuals, 1):
            asked.job.status = f"Encoding image {number}"
            seconds += self.features.get(visual, plan).seconds
        asked.job.status = status
        return seconds

    def _answer(self, asked: Asked, column: Column, plan: Plan | None, max_new_tokens: int) -> Measures:
        processor, streamer = self.checkpoint.processor, _Streamer(column, self.decoder)
        answer, result = self.runner.answer(
            asked.inputs, plan, self.decoder, max_new_tokens, num_beams=1, streamer=streamer
        )
        report, split, notes, legend = result.report, None, [], ""
        if plan is None or report is None:
            image, kept = side_by_side([x.copy() for x in asked.shown]), float(asked.image_tokens)
        elif not isinstance(plan.cache, CacheMethod):
            image, kept = overlay(asked.shown, report, processor), report.image_tokens_out
            legend = QUANTISED if plan.methods == [plan.quantiser] else DROPPED
        else:
            held, images, split = share_held(result.cache), report.rows[0].images, cache_split(result.cache)
            image, legend = dimmed(asked.shown, images, processor, held), EVICTED
            kept = float(held[[position for x in images for position in x.positions()]].sum())
            notes.append(_what_is_held(plan.cache, float(held.sum()), kept))
        notes += result.warnings
        if report is not None:
            notes += [f"Encoded {report.encoder}"] if report.encoder else []
            notes += [*report.notes, *([f"Nothing was removed: {report.reason}"] if report.reason else [])]
        # The runner's figure includes the start of `generate`, whose noise would look like a saving.
        timing = replace(result.timing, encoder=self._encode(asked, plan.encoder if plan else None))
        is_cut, is_loop = bool(answer.flags), "loop" in answer.flags
        return Measures(
            image, legend, asked.image_tokens, kept, result.cache_bytes, timing, split, notes, is_cut, is_loop
        )


def _what_is_held(method: CacheMethod, entries: float, of_images: float) -> str:
    """The counts are means over layers and heads."""
    images = round(of_images)
    text = (
        f"When the answer ends, a head's cache holds {round(entries)} entries on average: {images} of the "
        f"image, and {round(entries) - images} of the prompt's text and the answer."
    )
    if of_images < 1:
        text += f" The budget counts text too, and {method.name} spent it on text and the newest tokens."
    if method.options().get("merge", "none") != "none":
        text += " Evicted image entries were merged into those that stay."
    return f"{text} Entries are evicted only after the prompt has attended to them."


class _Streamer:
    def __init__(self, column: Column, decoder: Decoder) -> None:
        self.column, self.decoder = column, decoder
        self.tokens: list[int] | None = None  # until the prompt has passed

    def put(self, tokens: Tensor) -> None:
        self.tokens = [] if self.tokens is None else [*self.tokens, *tokens.flatten().tolist()]
        self.column.answer = self.decoder.text(self.tokens)

    def end(self) -> None:
        pass
