"""What the demo asks of the model. Call it from one thread at a time."""

import hashlib
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from PIL import Image
from torch import Tensor

from vlmprune.api import pruned
from vlmprune.chat import placed
from vlmprune.demo.jobs import Job
from vlmprune.encoding import Encoded, encode, replaying, visuals_of
from vlmprune.engine.accounting import key_value_bytes
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.errors import VLMPruneWarning
from vlmprune.inspection import Inspection, inspect
from vlmprune.loading import Checkpoint
from vlmprune.timing import Timing, timed_generate
from vlmprune.viz.holdings import cache_split, share_held
from vlmprune.viz.overlay import dimmed, overlay, side_by_side

REMEMBERED_PICTURES = 32
SHOWN_EDGE = 640


@dataclass(frozen=True)
class Measures:
    picture: Image.Image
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
    image_tokens: int
    encoder_seconds: float


class Studio:
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self.model, self.checkpoint, self.family = model, checkpoint, checkpoint.family(model)
        self.layers: int = checkpoint.config.text_config.num_hidden_layers
        self._encoded: OrderedDict[bytes, Encoded] = OrderedDict()

    @contextmanager
    def asking(self, pictures: Sequence[Image.Image], question: str, job: Job) -> Iterator[Asked]:
        """Within this, the pictures cost no more encoding."""
        inputs = placed(self.checkpoint.inputs(pictures, question), self.model.device, self.model.dtype)
        encoded = []
        for number, visual in enumerate(visuals_of(self.family, inputs), 1):
            pixels = b"".join(
                repr(x.shape).encode() + x.float().cpu().numpy().tobytes() for x in visual.inputs.values()
            )
            key = hashlib.sha256(pixels).digest()
            if key not in self._encoded:
                job.status = f"Encoding picture {number}, once for all columns"
                self._encoded[key] = encode(self.model, visual)
            self._encoded.move_to_end(key)
            encoded.append((visual, self._encoded[key]))
        while len(self._encoded) > REMEMBERED_PICTURES:
            self._encoded.popitem(last=False)
        shown = [picture.copy() for picture in pictures]
        for picture in shown:
            picture.thumbnail((SHOWN_EDGE, SHOWN_EDGE))
        with replaying(self.model, encoded):
            yield Asked(inputs, shown, sum(x.tokens for x, _ in encoded), sum(x.seconds for _, x in encoded))

    def answer(self, asked: Asked, column: Column, max_new_tokens: int) -> None:
        """Fill in the column, its answer word by word."""
        model, processor = self.model, self.checkpoint.processor
        with (
            pruned(model, **column.plan) if column.plan else nullcontext(),
            warnings.catch_warnings(record=True) as warned,
        ):
            warnings.simplefilter("always", VLMPruneWarning)
            settings = {"max_new_tokens": max_new_tokens, "do_sample": False, "num_beams": 1}
            streamer = _Streamer(column, processor)
            output, timing = timed_generate(
                model, **asked.inputs, **settings, streamer=streamer, return_dict_in_generate=True
            )
        cache, timing = output[CACHE_KEYWORD], replace(timing, encoder=timing.encoder + asked.encoder_seconds)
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
            picture, kept = overlay(asked.shown, report, processor), report.image_tokens_out
        else:
            held, images, split = share_held(cache), report.rows[0].images, cache_split(cache)
            picture = dimmed(asked.shown, images, processor, held)
            kept = float(held[[position for image in images for position in image._span.positions()]].sum())
        notes = [str(x.message) for x in warned if issubclass(x.category, VLMPruneWarning)]
        notes += [*report.notes, *([f"Nothing was removed: {report.reason}"] if report.reason else [])]
        column.measures = Measures(
            picture, asked.image_tokens, kept, report.cache_bytes, timing, split, notes
        )

    def inspect(self, asked: Asked, budget: float, max_new_tokens: int) -> Inspection:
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
