"""Running the image encoder once, and handing its output to any number of requests."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from vlmprune.models import Family
from vlmprune.timing import clock

Features = Tensor | list[Tensor]  # releases and families differ in which they use


@dataclass(frozen=True)
class Visual:
    """The encoder's inputs for one picture or video."""

    modality: str
    inputs: dict[str, Any]  # the pixels first
    tokens: int


@dataclass(frozen=True)
class Encoded:
    outputs: list[Features]  # what enters the decoder, then any that later layers add
    seconds: float


def visuals_of(family: Family, inputs: Mapping[str, Any]) -> Iterator[Visual]:
    """For a batch of one. Entries of the pixel inputs go together where they make one picture."""
    ids = inputs["input_ids"][0].tolist()
    (images,) = family.locate([ids], inputs)
    for modality in family.modalities(inputs):
        ends = set(accumulate(x.tokens for x in images if ids[x.start] == family.token_ids[modality]))
        entries, before = [], 0
        for number, end in enumerate(accumulate(family.entry_tokens(modality, inputs))):
            entries.append(number)
            if end in ends:
                yield Visual(modality, family.select(modality, inputs, [entries]), end - before)
                entries, before = [], end


@torch.no_grad()
def encode(model: Any, visual: Visual) -> Encoded:
    encoder = getattr(model.base_model, f"get_{visual.modality}_features")
    (_, pixels), *others = visual.inputs.items()
    known = {name: value for name, value in others if name in signature(encoder).parameters}
    began = clock(model.device)
    output = encoder(pixels, **known, return_dict=True)
    seconds = clock(model.device) - began
    outputs = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return Encoded([x if isinstance(x, Tensor) else list(x) for x in outputs], seconds)


@contextmanager
def replaying(model: Any, encoded: Sequence[tuple[Visual, Encoded]]) -> Iterator[None]:
    """Make the model's encoder return these features. No other thread may use the model meanwhile."""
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
        columns = zip(*(features.outputs for _, features in encoded * (pixels.numel() // size)), strict=True)
        first, *late = map(_joined, columns)
        output = BaseModelOutputWithPooling(pooler_output=first)
        if late:
            output.deepstack_features = late
        return output

    return replay


def _joined(parts: Sequence[Any]) -> Features:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]
