"""Folding evicted entries into the kept entry whose key is most like theirs."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

BLOCK = 256  # evicted entries matched at a time, so that memory stays linear


def merge_into_nearest(
    keys: Tensor, values: Tensor, kept: Tensor, evicted: Tensor, mergeable: Tensor, mode: str
) -> tuple[Tensor, Tensor]:
    """The keys and values of the `kept` slots, with the mergeable `evicted` slots folded in.

    keys, values: [heads, slots, dim]; mergeable: [heads, slots]; kept, evicted: [heads, n] slot numbers.
    """
    heads = torch.arange(len(keys), device=keys.device)[:, None]
    own = [states[heads, kept].float() for states in (keys, values)]
    directions = normalize(own[0], dim=-1).mT
    sums = [torch.zeros_like(states) for states in own]
    matches = torch.zeros_like(own[0][..., :1])
    for block in evicted.split(BLOCK, dim=1):
        leaving = [states[heads, block].float() for states in (keys, values)]
        cosine, nearest = (normalize(leaving[0], dim=-1) @ directions).max(dim=-1, keepdim=True)
        counted = mergeable[heads, block][..., None].float()
        weight = counted * cosine if mode == "weighted" else counted
        matches.scatter_add_(1, nearest, counted)
        for total, states in zip(sums, leaving, strict=True):
            total.scatter_add_(1, nearest.expand_as(states), states * weight)

    def combine(states: Tensor, total: Tensor) -> Tensor:
        if mode == "pivotal":
            total = (total + matches * states) / 2
        return ((states + total) / (matches + 1)).to(keys.dtype)

    return combine(own[0], sums[0]), combine(own[1], sums[1])
