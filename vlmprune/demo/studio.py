"""What the demo asks of the model. Call it from one thread at a time."""

import warnings
from collections import OrderedDict
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from vlmprune.api import pruned
from vlmprune.demo.jobs import Job
from vlmprune.encoding import Encoded, Visual, encode, encoder_part, replaying, visuals_of
from vlmprune.engine.accounting import key_value_bytes
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.errors import VLMPruneWarning
from vlmprune.inspection import Inspection, inspect
from vlmprune.io.chat import placed
from vlmprune.io.loading import Checkpoint
from vlmprune.plan import Plan, plan_for_call
from vlmprune.timing import Timing, timed_generate
from vlmprune.viz.holdings import cache_split, share_held
from vlmprune.viz.overlay import dimmed, overlay, side_by_side

REMEMBERED_ENCODINGS = 64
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
        self.model, self.checkpoint, self.family = model, checkpoint, checkpoint.family(model)
        self.layers: int = checkpoint.config.text_config.num_hidden_layers
        self._encoded: OrderedDict[str, Encoded] = OrderedDict()

    def fits(self, method: str) -> bool:
        """Whether this model takes the method at all; `k` is the visitor's to set."""
        return plan_for_call(method).misfit(self.checkpoint.family) is None

    def ask(self, images: Sequence[Image.Image], question: str, job: Job) -> Asked:
        inputs = placed(self.checkpoint.inputs(images, question), self.model.device, self.model.dtype)
        shown = [image.copy() for image in images]
        for image in shown:
            image.thumbnail((SHOWN_EDGE, SHOWN_EDGE))
        return Asked(inputs, shown, list(visuals_of(self.family, inputs)), job)

    def _encode(self, asked: Asked, plan: Plan | None) -> list[tuple[Visual, Encoded]]:
        """Once for all the plans that treat the encoder alike."""
        part, encoded, status = encoder_part(plan), [], asked.job.status
        for number, visual in enumerate(asked.visuals, 1):
            key = repr((visual.content, part))
            if key not in self._encoded:
                asked.job.status = f"Encoding image {number}"
                self._encoded[key] = encode(self.model, visual, part)
            self._encoded.move_to_end(key)
            encoded.append((visual, self._encoded[key]))
        while len(self._encoded) > REMEMBERED_ENCODINGS:
            self._encoded.popitem(last=False)
        asked.job.status = status
        return encoded

    def answer(self, asked: Asked, column: Column, max_new_tokens: int) -> None:
        """Fill in the column, its answer word by word."""
        model, processor = self.model, self.checkpoint.processor
        plan = self.checkpoint.check(plan_for_call(column.plan)) if column.plan else None
        encoded = self._encode(asked, plan)
        with (
            replaying(model, encoded),
            nullcontext() if plan is None else pruned(model, plan.methods),
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always", VLMPruneWarning)
            settings = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1}
            streamer = _Streamer(column, processor)
            output, timing = timed_generate(
                model, **asked.inputs, **settings, streamer=streamer, return_dict_in_generate=True
            )
        cache = output[CACHE_KEYWORD]
        timing = replace(timing, encoder=timing.encoder + sum(x.seconds for _, x in encoded))
        if not column.plan:
            size = key_value_bytes(cache)
            column.measures = Measures(
                side_by_side([x.copy() for x in asked.shown]),
                asked.image_tokens,
                asked.image_tokens,
                size,
                timing,
                None,
                [],
            )
            return
        report, split = cache.report, None
        if cache.history.plan.cache is None:
            image, kept = overlay(asked.shown, report, processor), report.image_tokens_out
        else:
            held, images, split = share_held(cache), report.rows[0].images, cache_split(cache)
            image = dimmed(asked.shown, images, processor, held)
            kept = float(held[[position for x in images for position in x._span.positions()]].sum())
        notes = [str(x.message) for x in warned if issubclass(x.category, VLMPruneWarning)]
        notes += [f"Encoded {report.encoder}"] if report.encoder else []
        notes += [*report.notes, *([f"Nothing was removed: {report.reason}"] if report.reason else [])]
        column.measures = Measures(image, asked.image_tokens, kept, report.cache_bytes, timing, split, notes)

    def inspect(self, asked: Asked, budget: float, max_new_tokens: int) -> Inspection:
        with replaying(self.model, self._encode(asked, None)):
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
