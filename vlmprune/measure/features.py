"""Running the image encoder once, and handing its output to any number of requests."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, wraps
from inspect import signature
from itertools import accumulate
from typing import Any, get_args

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlmprune.engine.hf.attach import encoding
from vlmprune.engine.stopwatch import Stopwatch
from vlmprune.engine.vision.encoder import encoder_pass
from vlmprune.engine.vision.outputs import OUTPUTS_ATTRIBUTE, EncoderOutput
from vlmprune.measure.keys import tensor_bytes
from vlmprune.measure.timing import clock
from vlmprune.models import Family
from vlmprune.plan.plan import EncoderPlan
from vlmprune.spans import ImageSpan

Features = Tensor | list[Tensor]  # releases and families differ in which they use


@dataclass(frozen=True)
class Visual:
    """The encoder's inputs for one image or video."""

    modality: str
    inputs: dict[str, Any]  # the pixels first
    images: tuple[ImageSpan, ...]  # one, or a video's frames
    request_size: int  # the values in all its request's pixels of this modality, padding included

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
    features: list[Features]  # what enters the decoder, then any that later layers add
    seconds: float
    images: Sequence[EncoderOutput] = ()  # if made under a plan that needs the encoder
    selection_seconds: float = 0.0  # the part of `seconds` that the plan added
    key_seconds: float = 0.0  # the part of that which recording keys added, if a pass without them was timed


def visuals_of(family: Family, inputs: Mapping[str, Any]) -> Iterator[Visual]:
    """For a batch of one. Entries of the pixel inputs go together where they make one image."""
    ids = inputs["input_ids"][0].tolist()
    (images,) = family.locate([ids], inputs)
    for modality in family.modalities(inputs):
        waiting = [x for x in images if ids[x.start] == family.token_ids[modality]]
        ends = {end: i + 1 for i, end in enumerate(accumulate(x.tokens for x in waiting))}
        entries, before, size = [], 0, family.pixels(modality, inputs).numel()
        for number, end in enumerate(accumulate(family.entry_tokens(modality, inputs))):
            entries.append(number)
            if end in ends:
                own = family.select(modality, inputs, [entries])
                yield Visual(modality, own, tuple(waiting[before : ends[end]]), size)
                entries, before = [], ends[end]


@torch.no_grad()
def encode(
    family: Family, visual: Visual, plan: EncoderPlan | None = None, decided: Tensor | None = None
) -> Encoded:
    """`decided` is what the plan leaves out, if that was worked out ahead."""
    model, running = family.model, None
    if plan is not None:
        running = encoder_pass(plan, family.tower(visual.modality), visual.images, {})
        running.decided = decided
    with nullcontext() if running is None else encoding(family, running), Stopwatch() as selection:
        encoder = getattr(model.base_model, f"get_{visual.modality}_features")
        (_, pixels), *others = visual.inputs.items()
        known = {name: value for name, value in others if name in signature(encoder).parameters}
        began = clock(model.device)
        output = encoder(pixels, **known, return_dict=True)
        images = [] if running is None else running.outputs()
        seconds = clock(model.device) - began
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return Encoded(
        [x if isinstance(x, Tensor) else list(x) for x in parts], seconds, images, selection.seconds()
    )


@contextmanager
def replaying(model: Any, encoded: Sequence[tuple[Visual, Encoded]]) -> Iterator[None]:
    """Make the model's encoder return these features.

    Attach any plan within this, not around it. No other thread may use the model meanwhile.
    """
    with ExitStack() as undo:
        for modality in {visual.modality for visual, _ in encoded}:
            name, own = f"get_{modality}_features", [x for x in encoded if x[0].modality == modality]
            setattr(model.base_model, name, replay(getattr(model.base_model, name), own))
            undo.callback(delattr, model.base_model, name)
        yield


def replay(encoder: Callable[..., Any], encoded: list[tuple[Visual, Encoded]]) -> Callable[..., Any]:
    """A stand-in for the `encoder` that returns these features."""
    size = encoded[0][0].request_size
    # A model may read more fields of its own output class, which are then None.
    kinds = [x for x in get_args(signature(encoder).return_annotation) if isinstance(x, type)]
    kind = next((x for x in kinds if issubclass(x, BaseModelOutputWithPooling)), BaseModelOutputWithPooling)

    @wraps(encoder)  # generate reads its signature
    def replayed(*args: Any, **kwargs: Any) -> Any:
        pixels = max((x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)), key=Tensor.numel)
        # Beams, and a batch of one request, repeat the pixels. A cache that holds some images leaves fewer.
        repeated = [x for _, x in encoded * max(1, pixels.numel() // size)]
        columns = zip(*(x.features for x in repeated), strict=True)
        first, *deepstack = map(_joined, columns)
        output = kind(pooler_output=first)
        vars(output)[OUTPUTS_ATTRIBUTE] = [image for x in repeated for image in x.images]
        if deepstack:
            output.deepstack_features = deepstack
        return output

    return replayed


def _joined(parts: Sequence[Any]) -> Features:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]
