"""Attention masks for a layer, from its own slots."""

from enum import Enum, auto

import torch
from torch import Tensor
from transformers import masking_utils

from vlmprune.engine.sight import Sight
from vlmprune.engine.slots import Slots
from vlmprune.errors import UnsupportedError


class MaskFormat(Enum):
    ADDITIVE = auto()
    BOOLEAN = auto()
    PADDING_ONLY = auto()  # FlashAttention, which aligns its own causal mask to the last key


def mask_format(backend: str) -> MaskFormat:
    formats = {
        masking_utils.eager_mask: MaskFormat.ADDITIVE,
        masking_utils.sdpa_mask: MaskFormat.BOOLEAN,
        masking_utils.flash_attention_mask: MaskFormat.PADDING_ONLY,
    }
    builder = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS.get(backend)
    if builder not in formats:
        raise UnsupportedError(
            f"attn_implementation={backend!r} is not supported: use sdpa, eager or FlashAttention"
        )
    return formats[builder]


def build_mask(slots: Slots, queries: int, form: MaskFormat, like: Tensor) -> Tensor | None:
    """The mask for the last `queries` slots, which see each earlier entry and themselves."""
    if form is MaskFormat.PADDING_ONLY:
        return slots.present().to(like.device) if slots.has_filler else None
    # Without a mask, SDPA aligns causality to the first key, which is right only if nothing is stored.
    if not slots.has_filler and (queries == 1 or (form is MaskFormat.BOOLEAN and queries == slots.width)):
        return None
    visible = slots.present().to(like.device)[:, None, None, :]
    if queries > 1:
        causal = torch.ones(queries, slots.width, dtype=torch.bool, device=like.device)
        visible = visible & causal.tril_(slots.width - queries)
    return in_format(visible, form, like)


def step_mask(present: Tensor, form: MaskFormat, like: Tensor) -> Tensor:
    """The mask for one query, from [batch, slots]."""
    return present if form is MaskFormat.PADDING_ONLY else in_format(present[:, None, None], form, like)


def build_sight_mask(sight: Sight, index: Tensor, form: MaskFormat, query: Tensor) -> Tensor:
    visible = sight.visible(index.to(query.device))
    if visible.shape[1] > 1:
        visible = visible.repeat_interleave(query.shape[1] // visible.shape[1], dim=1)
    return in_format(visible, form, query)


def in_format(visible: Tensor, form: MaskFormat, like: Tensor) -> Tensor:
    if form is not MaskFormat.ADDITIVE:
        return visible
    return torch.where(visible, like.new_zeros(()), torch.finfo(like.dtype).min)
