"""Reading a forward call's arguments into a span map."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.cache import history_of
from vlmprune.engine.compat import given_cache
from vlmprune.engine.history import History
from vlmprune.engine.request import Request
from vlmprune.errors import InputError, UnsupportedError
from vlmprune.models import Family
from vlmprune.spans import ImageSpan, SpanMap, number_tokens

IGNORED_LABEL = -100
NEEDS_IDS = "inputs_embeds does not show which tokens are images: pass input_ids"
Located = tuple[tuple[ImageSpan, ...], ...]


def detect_spans(
    family: Family, inputs: Mapping[str, Any], history: History, request: Request, shape: torch.Size
) -> SpanMap:
    """`shape` is the batch and the columns that reached the decoder."""
    inputs = family.as_decoded(inputs, generating=False)
    batch, width = shape
    ids, prompt_end = inputs.get("input_ids"), request.prompt_end
    if ids is None and request.images is None:
        raise UnsupportedError(NEEDS_IDS)
    if ids is not None and ids.shape != shape:
        raise UnsupportedError(
            f"the decoder got {width} tokens for {ids.shape[1]} ids, so images cannot be found"
        )
    # What generate feeds after the prompt is never padding, and reading the mask would wait for the device.
    is_answer = prompt_end is not None and history.columns >= prompt_end
    real = real_tokens(None if is_answer else inputs.get("attention_mask"), history, batch, width)
    positions = number_tokens(real, [row.length for row in history.rows] or [0] * batch)

    if request.images is None:
        images = locate_images(family, inputs["input_ids"], real, inputs, history)
    elif not is_answer:
        images = tuple(row for row in request.images for _ in range(batch // len(request.images)))  # beams
    else:
        images = ((),) * batch

    if width == 1 and history.columns and not any(images):
        prompt = torch.zeros_like(real)  # one more token on a cache is decoding, whoever runs the loop
    elif prompt_end is not None:
        prompt = real & (torch.arange(history.columns, history.columns + width) < prompt_end)
    elif (answer := _labelled_answer(inputs)) is not None:
        prompt = real & ((answer & real).cumsum(dim=1) == 0)
    else:
        prompt = real

    image = torch.zeros_like(real)
    for row, spans in enumerate(images):
        for tile in (tile for span in spans for tile in span.tiles):
            image[row] |= (positions[row] >= tile.start) & (positions[row] < tile.start + tile.tokens)
    return SpanMap(real, prompt, image, positions, images)


def images_to_encode(
    family: Family, decoder: Any, request: Request, inputs: Mapping[str, Any] | None
) -> Located:
    """By row, those that the encoder is about to get. `inputs` are the forward call's, if it has begun."""
    assert request.plan is not None
    if (known := request.resent_images or request.images) is not None:
        ids = None if inputs is None else inputs.get("input_ids")
        return tuple(row for row in known for _ in range(1 if ids is None else len(ids) // len(known)))
    decoded = family.as_decoded(inputs or {}, generating=False)
    if (ids := decoded.get("input_ids")) is None:
        raise UnsupportedError(NEEDS_IDS)
    history = history_of(given_cache(decoded), request.plan, decoder)
    real = real_tokens(decoded.get("attention_mask"), history, *ids.shape)
    return locate_images(family, ids, real, decoded, history)


def locate_images(
    family: Family, ids: Tensor, real: Tensor, inputs: Mapping[str, Any], history: History
) -> Located:
    """The images among a call's new tokens, by their positions in the conversation."""
    if not family.modalities(inputs):
        return ((),) * len(ids)
    rows = family.locate([row[kept].tolist() for row, kept in zip(ids.cpu(), real, strict=True)], inputs)
    lengths = [row.length for row in history.rows] or [0] * len(ids)
    return tuple(tuple(span.moved(n) for span in spans) for spans, n in zip(rows, lengths, strict=True))


def real_tokens(mask: Any, history: History, batch: int, width: int) -> Tensor:
    """[batch, width] on the CPU: which of a call's new tokens are not padding."""
    if history.rows and len(history.rows) != batch:
        raise InputError(
            f"the cache holds {len(history.rows)} rows and the input {batch}; "
            "for beams or several samples, call the cache's batch_repeat_interleave first"
        )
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
