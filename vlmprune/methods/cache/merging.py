"""Folding evicted entries into the kept entry whose key is most like theirs."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

# Evicted entries are matched a block at a time, so that memory stays linear.
CPU_BLOCK, DEVICE_COSINES = 256, 2**26


def merge_into_nearest(
    keys: Tensor,
    values: Tensor,
    kept: Tensor,
    evicted: Tensor,
    mergeable: Tensor,
    absent: Tensor | None,
    mode: str,
) -> tuple[Tensor, Tensor]:
    """The keys and values of the `kept` slots, with the `mergeable` of the `evicted` slots folded in.

    keys, values: [batch, heads, slots, dim]; the rest: [batch, heads, n]. Nothing goes to an `absent` slot.
    """

    def taken(slots: Tensor) -> Tensor:
        """Keys and values side by side, so that each kernel serves both."""
        parts = [x.gather(2, slots[..., None].expand(-1, -1, -1, x.shape[3])) for x in (keys, values)]
        return torch.cat(parts, dim=3).float()

    own, leaving, dim = taken(kept), taken(evicted), keys.shape[3]
    directions = normalize(own[..., :dim], dim=-1).mT
    found, size = [], CPU_BLOCK if keys.is_cpu else max(CPU_BLOCK, DEVICE_COSINES // kept.numel())
    for block in normalize(leaving[..., :dim], dim=-1).split(size, dim=2):
        cosines = block @ directions
        if absent is not None:
            cosines.masked_fill_(absent[:, :, None], -2)
        found.append(cosines.max(dim=-1, keepdim=True))
    cosine, nearest = found[0] if len(found) == 1 else (torch.cat(x, dim=2) for x in zip(*found, strict=True))
    counted = mergeable[..., None].float()
    matches = torch.zeros_like(own[..., :1]).scatter_add_(2, nearest, counted)
    leaving = leaving * (counted * cosine if mode == "weighted" else counted)
    total = torch.zeros_like(own).scatter_add_(2, nearest.expand_as(leaving), leaving)
    if mode == "pivotal":
        total = (total + matches * own) / 2
    merged = ((own + total) / (matches + 1)).to(keys.dtype)
    return merged[..., :dim], merged[..., dim:]
