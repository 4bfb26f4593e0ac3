"""The forms in which the attention backends take a mask."""

from enum import Enum, auto

import torch
from torch import Tensor
from transformers import masking_utils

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


def additive(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, visible.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
