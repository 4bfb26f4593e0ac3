"""Reading a forward's arguments: where its padding, prompt, answer and images are."""

from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import state_of
from vlmprune.engine.kv.state import BatchState
from vlmprune.errors import InputError, UnsupportedError
from vlmprune.models.base import Family, Inputs
from vlmprune.spans import Located, SpanMap, number_tokens

IGNORED_LABEL, ANSWER_MASK = -100, "answer_mask"
NEEDS_IDS = (
    "inputs_embeds alone does not show which tokens are images: pass input_ids with it, "
    "or leave the image tokens' own embeddings in it and pass the pixels"
)


def detect_spans(request: Request, inputs: Inputs, state: BatchState, shape: torch.Size) -> SpanMap:
    """`shape` is the batch and the columns that reached the decoder."""
    inputs = request.family.as_decoded(inputs, generating=False)
    batch, width = shape
    ids, known = inputs.get("input_ids"), request.prompt
    # `exact` need not know which tokens are images, unless token types give them a mask of their own.
    is_all_text = request.plan.exact is not None and not any(
        name.endswith("token_type_ids") for name in inputs
    )
    if ids is None and known is None and not (width == 1 and state.columns) and not is_all_text:
        raise UnsupportedError(NEEDS_IDS)
    if ids is not None and ids.shape != shape:
        raise UnsupportedError(
            f"the decoder got {width} tokens for {ids.shape[1]} ids, so images cannot be found"
        )
    # What generate feeds after the prompt is never padding, and reading the mask would wait for the device.
    is_answer = known is not None and state.columns >= known.end
    mask = None if is_answer else inputs.get("attention_mask")
    if known is not None and known.real.shape == shape and isinstance(mask, Tensor) and mask.shape == shape:
        mask = known.real  # the same, as the request would not own this forward otherwise
    real = real_tokens(_on_host(request, mask), state, batch, width)
    positions = number_tokens(real, state.lengths or [0] * batch)

    if known is not None and not is_answer:
        images = tuple(row for row in known.images for _ in range(request.copies(batch)))
    elif known is None and ids is not None:
        images = _located_once(request, ids, real, inputs, state)
    else:
        images = ((),) * batch

    answer = None if known is not None else _labelled_answer(inputs, shape)
    if width == 1 and state.columns and not any(images):
        prompt = torch.zeros_like(real)  # one more token on a cache is decoding, whoever runs the loop
    elif known is not None:
        prompt = real & (torch.arange(state.columns, state.columns + width) < known.end)
    elif answer is not None:
        prompt = real & ((answer & real).cumsum(dim=1) == 0)
    else:
        prompt = real

    image = torch.zeros_like(real)
    for row, spans in enumerate(images):
        for tile in (tile for span in spans for tile in span.tiles):
            image[row] |= (positions[row] >= tile.start) & (positions[row] < tile.start + tile.tokens)
    return SpanMap(real, prompt, image, positions, images, None if answer is None else answer & real)


def images_to_encode(request: Request, inputs: Inputs | None) -> Located:
    """By row, those that the encoder is about to get. `inputs` are the forward's, if it has begun."""
    if request.prompt is not None:
        known = request.prompt.resent_images or request.prompt.images
        ids = None if inputs is None else inputs.get("input_ids")
        return tuple(row for row in known for _ in range(1 if ids is None else request.copies(len(ids))))
    decoded = request.family.as_decoded(inputs or {}, generating=False)
    if (ids := decoded.get("input_ids")) is None:
        raise UnsupportedError(NEEDS_IDS)
    state = state_of(given_cache(decoded), request.plan, request.family.decoder)
    real = real_tokens(_on_host(request, decoded.get("attention_mask")), state, *ids.shape)
    return _located_once(request, ids, real, decoded, state)


def _on_host(request: Request, mask: Any) -> Any:
    """The encoder and the decoder of a direct forward both read its mask, which is downloaded once."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return mask
    if request.mask is None or request.mask[0] is not mask:
        request.mask = mask, mask.cpu()
    return request.mask[1]


def _located_once(request: Request, ids: Tensor, real: Tensor, inputs: Inputs, state: BatchState) -> Located:
    """The encoder and the decoder of a direct forward both ask, and each search waits for the device."""
    if request.located is None or request.located[0] is not ids:
        request.located = ids, locate_images(request.family, ids, real, inputs, state)
    return request.located[1]


def locate_images(family: Family, ids: Tensor, real: Tensor, inputs: Inputs, state: BatchState) -> Located:
    """The images among a forward's new tokens, by their positions in the conversation."""
    if not family.modalities(inputs):
        return ((),) * len(ids)
    rows = family.locate([row[kept].tolist() for row, kept in zip(ids.cpu(), real, strict=True)], inputs)
    lengths = state.lengths or [0] * len(ids)
    return tuple(tuple(span.moved(n) for span in spans) for spans, n in zip(rows, lengths, strict=True))


def mrope_positions(
    family: Family, ids: Tensor | None, real: Tensor, inputs: Inputs, state: BatchState
) -> Tensor:
    """[3, batch, columns] for a forward's new tokens, going on from those in the cache.

    Without `ids`, the stock models number an image's tokens as they do text, and so does this.
    """
    if ids is not None and family.modalities(inputs):
        own = family.rope_positions(ids, real.to(ids.device), inputs)
    else:
        own = number_tokens(real, [0] * len(real)).clamp_(min=0).expand(3, -1, -1)
    return own + torch.tensor(state.next_positions or [0], device=own.device)[:, None]


def real_tokens(mask: Any, state: BatchState, batch: int, width: int) -> Tensor:
    """[batch, width] on the CPU: which of a forward's new tokens are not padding."""
    if state.rows and len(state.rows) != batch:
        raise InputError(
            f"the cache holds {len(state.rows)} rows and the input {batch}; "
            "for beams or several samples, call the cache's batch_repeat_interleave first"
        )
    if mask is None:
        return torch.ones(batch, width, dtype=torch.bool)
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        raise UnsupportedError("a ready-made attention mask cannot be shortened: pass the 2-D padding mask")
    if mask.shape != (batch, state.columns + width):
        raise InputError(
            f"attention_mask has shape {list(mask.shape)}, but must cover the {state.columns} tokens "
            f"in the cache and the {width} new ones: [{batch}, {state.columns + width}]"
        )
    mask = mask.to("cpu", torch.bool)
    if state.rows and mask[:, : state.columns].sum(dim=1).tolist() != state.lengths:
        raise InputError(
            "attention_mask pads the cached tokens differently from the call that cached them: "
            "extend the earlier mask, and put any new padding after it"
        )
    return mask[:, state.columns :]


def _labelled_answer(inputs: Inputs, shape: torch.Size) -> Tensor | None:
    if (mask := inputs.get(ANSWER_MASK)) is not None:
        if not isinstance(mask, Tensor) or mask.shape != shape:
            raise InputError(f"{ANSWER_MASK} must be a tensor with the shape of input_ids, {list(shape)}")
        return mask.cpu() != 0
    if (shifted := inputs.get("shift_labels")) is not None:
        return torch.nn.functional.pad(shifted.cpu()[:, :-1] != IGNORED_LABEL, (1, 0))
    labels = inputs.get("labels")
    return None if labels is None else labels.cpu() != IGNORED_LABEL
