"""The attention that each token of the encoder receives."""

import torch
from torch import Tensor

# Queries are scored a block at a time: small enough for a CPU's cache, or large enough to fill a GPU.
CPU_BLOCK_LOGITS, BLOCK_LOGITS = 2**21, 2**25
LEAST_QUERIES = 16


def attention_mass(
    queries: Tensor,
    keys: Tensor,
    scale: float,
    has_class_token: bool,
    bias: Tensor | None = None,
    is_real: Tensor | None = None,
) -> Tensor:
    """[tiles, keys] in float32, averaged over heads: the class token's attention, or else the sum of all.

    `is_real` is [tiles, queries], where some are padding.
    """
    keys = keys.float().mT
    if not keys.is_cpu:
        keys = keys.contiguous()  # or each block's product would copy them
    if has_class_token:
        queries, is_real = queries[:, :, :1], None
    total = keys.new_zeros(len(keys), keys.shape[3])
    logits = CPU_BLOCK_LOGITS if keys.is_cpu else BLOCK_LOGITS
    size = max(LEAST_QUERIES, logits // keys[:, :, 0].numel())
    for start in range(0, queries.shape[2], size):
        # Autocast would put the product back in 16 bits, where it can overflow.
        with torch.autocast(keys.device.type, enabled=False):
            scores = (queries[:, :, start : start + size].float() * scale) @ keys
        weights = (scores if bias is None else scores + bias).softmax(dim=-1)
        if is_real is not None:
            weights.mul_(is_real[:, None, start : start + size, None])
        total += weights.sum(dim=(1, 2))
    return total / keys.shape[1]
