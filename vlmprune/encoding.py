"""Running the image encoder once, and handing its output to any number of requests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, partial, wraps
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlmprune.api import pruned
from vlmprune.engine.hooks import encode_alone
from vlmprune.engine.stopwatch import Stopwatch
from vlmprune.engine.trace import TRACES, Trace
from vlmprune.methods import SCOPE
from vlmprune.models import Family
from vlmprune.plan import Plan
from vlmprune.spans import ImageSpan
from vlmprune.timing import clock

Features = Tensor | list[Tensor]  # releases and families differ in which they use


@dataclass(frozen=True)
class Visual:
    """The encoder's inputs for one image or video."""

    modality: str
    inputs: dict[str, Any]  # the pixels first
    images: tuple[ImageSpan, ...]  # one, or a video's frames

    @property
    def tokens(self) -> int:
        return sum(image.tokens for image in self.images)

    @cached_property
    def content(self) -> list[tuple[str, torch.Size, str]]:
        """A digest of the processed pixels, which show the image and every setting that shaped it."""
        return [
            (name, x.shape, hashlib.sha256(tensor_bytes(x)).hexdigest()) for name, x in self.inputs.items()
        ]


@dataclass(frozen=True)
class Encoded:
    outputs: list[Features]  # what enters the decoder, then any that later layers add
    seconds: float
    traces: Sequence[Trace] = ()  # by image, if made under a plan that needs the encoder
    selection_seconds: float = 0.0  # the part of `seconds` that the plan added


def tensor_bytes(tensor: Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def visuals_of(family: Family, inputs: Mapping[str, Any]) -> Iterator[Visual]:
    """For a batch of one. Entries of the pixel inputs go together where they make one image."""
    ids = inputs["input_ids"][0].tolist()
    (images,) = family.locate([ids], inputs)
    for modality in family.modalities(inputs):
        waiting = [x for x in images if ids[x.start] == family.token_ids[modality]]
        ends = {end: i + 1 for i, end in enumerate(accumulate(x.tokens for x in waiting))}
        entries, before = [], 0
        for number, end in enumerate(accumulate(family.entry_tokens(modality, inputs))):
            entries.append(number)
            if end in ends:
                yield Visual(
                    modality, family.select(modality, inputs, [entries]), tuple(waiting[before : ends[end]])
                )
                entries, before = [], ends[end]


def encoder_part(plan: Plan | None) -> Plan | None:
    """The least plan under which the encoder does, and leaves, all that this fitted one needs."""
    if plan is None or not plan.needs_encoder:
        return None
    return Plan(vision=plan.vision, tokens=SCOPE() if plan.tokens and plan.tokens.reads_encoder else None)


@torch.no_grad()
def encode(model: Any, visual: Visual, plan: Plan | None = None) -> Encoded:
    """`plan` is an `encoder_part`."""
    with nullcontext() if plan is None else pruned(model, plan.methods), Stopwatch() as selection:
        encoder = getattr(model.base_model, f"get_{visual.modality}_features")
        (_, pixels), *others = visual.inputs.items()
        known = {name: value for name, value in others if name in signature(encoder).parameters}
        run = partial(encoder, pixels, **known, return_dict=True)
        began = clock(model.device)
        output, traces = (run(), []) if plan is None else encode_alone(model, visual.images, run)
        seconds = clock(model.device) - began
    outputs = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return Encoded(
        [x if isinstance(x, Tensor) else list(x) for x in outputs], seconds, traces, selection.seconds()
    )


@contextmanager
def replaying(model: Any, encoded: Sequence[tuple[Visual, Encoded]]) -> Iterator[None]:
    """Make the model's encoder return these features.

    Attach any plan within this, not around it. No other thread may use the model meanwhile.
    """
    with ExitStack() as undo:
        for modality in {visual.modality for visual, _ in encoded}:
            name, own = f"get_{modality}_features", [x for x in encoded if x[0].modality == modality]
            setattr(model.base_model, name, _replay(getattr(model.base_model, name), own))
            undo.callback(delattr, model.base_model, name)
        yield


def _replay(encoder: Callable[..., Any], encoded: list[tuple[Visual, Encoded]]) -> Callable[..., Any]:
    size = sum(next(iter(visual.inputs.values())).numel() for visual, _ in encoded)

    @wraps(encoder)  # generate reads its signature
    def replay(*args: Any, **kwargs: Any) -> Any:
        pixels = max((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), key=Tensor.numel)
        # Beams, and a batch of one request, repeat the pixels.
        repeated = [features for _, features in encoded * (pixels.numel() // size)]
        columns = zip(*(features.outputs for features in repeated), strict=True)
        first, *late = map(_joined, columns)
        output = BaseModelOutputWithPooling(pooler_output=first)
        vars(output)[TRACES] = [trace for features in repeated for trace in features.traces]
        if late:
            output.deepstack_features = late
        return output

    return replay


def _joined(parts: Sequence[Any]) -> Features:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]
