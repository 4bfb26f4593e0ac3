"""Reading a forward call's arguments into a span map."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import carries_images
from vlmprune.engine.history import History
from vlmprune.errors import InputError, UnsupportedError
from vlmprune.models import Family
from vlmprune.spans import ImageSpan, SpanMap, number_tokens

IGNORED_LABEL = -100


def detect_spans(
    family: Family, inputs: Mapping[str, Any], history: History, prompt_end: int | None
) -> SpanMap:
    """`prompt_end` is the column where `generate` began to answer, if this call is one of its own."""
    ids = inputs.get("input_ids")
    if ids is None:
        raise UnsupportedError("inputs_embeds does not show which tokens are images: pass input_ids")
    batch, width = ids.shape
    if history.rows and len(history.rows) != batch:
        raise InputError(
            f"the cache holds {len(history.rows)} rows and the input {batch}; "
            "for beams or several samples, call the cache's batch_repeat_interleave first"
        )
    lengths = [row.length for row in history.rows] or [0] * batch
    real = _real_tokens(inputs.get("attention_mask"), history, batch, width)
    has_images = carries_images(inputs)

    if width == 1 and history.columns and not has_images:
        prompt = torch.zeros_like(real)  # one more token on a cache is decoding, whoever runs the loop
    elif prompt_end is not None:
        prompt = real & (torch.arange(history.columns, history.columns + width) < prompt_end)
    elif (answer := _labelled_answer(inputs)) is not None:
        prompt = real & ((answer & real).cumsum(dim=1) == 0)
    else:
        prompt = real

    # Without features, the image id is a token like any other: a model may even generate it.
    image = torch.zeros_like(real)
    located: list[tuple[ImageSpan, ...]] = [()] * batch
    if has_images:
        ids = ids.cpu()
        image = real & (ids == family.image_token_id)
        tile_tokens = family.tile_tokens(inputs)
        located = [family.locate(ids[i][real[i]].tolist(), lengths[i], tile_tokens) for i in range(batch)]
    return SpanMap(real, prompt, image, number_tokens(real, lengths), tuple(located))


def _real_tokens(mask: Any, history: History, batch: int, width: int) -> Tensor:
    if mask is None:
        return torch.ones(batch, width, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise UnsupportedError("a ready-made attention mask cannot be shortened: pass the 2-D padding mask")
    if mask.shape != (batch, history.columns + width):
        raise InputError(
            f"attention_mask has shape {list(mask.shape)}, but must cover the {history.columns} tokens "
            f"in the cache and the {width} new ones: [{batch}, {history.columns + width}]"
        )
    mask = mask.to("cpu", torch.bool)
    if history.rows and mask[:, : history.columns].sum(dim=1).tolist() != [
        row.length for row in history.rows
    ]:
        raise InputError(
            "attention_mask pads the cached tokens differently from the call that cached them: "
            "extend the earlier mask, and put any new padding after it"
        )
    return mask[:, history.columns :]


def _labelled_answer(inputs: Mapping[str, Any]) -> Tensor | None:
    if (shifted := inputs.get("shift_labels")) is not None:
        return torch.nn.functional.pad(shifted.cpu()[:, :-1] != IGNORED_LABEL, (1, 0))
    labels = inputs.get("labels")
    return None if labels is None else labels.cpu() != IGNORED_LABEL
