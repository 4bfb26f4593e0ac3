"""Averaging groups of tokens, and writing the results over kept tokens."""

import torch
from torch import Tensor

from vlmprune.methods.tokens.lazy import States


def group_means(states: States, groups: Tensor, count: int) -> Tensor:
    """[count, width], and zero for an empty group. A state whose group is `count` is in none."""
    sums = states.source.new_zeros(count + 1, states.source.shape[1], dtype=torch.float32)
    for block, own in zip(states.blocks(), groups.split(states.block_rows), strict=True):
        sums.index_add_(0, own, block)
    sizes = sums.new_zeros(count + 1).index_add_(0, groups, sums.new_ones(len(groups)))
    return (sums / sizes.clamp(min=1)[:, None])[:count]


def survivors_with(states: States, kept: Tensor, places: Tensor, made: Tensor) -> Tensor:
    """The `kept` states, with those at `places` replaced by the `made`. Places not kept are ignored."""
    slots = kept.new_full((len(states.places) + 1,), len(kept))
    slots[kept] = torch.arange(len(kept), device=kept.device)
    own = states.source.index_select(0, states.places[torch.cat([kept, kept[:1]])])
    return own.index_put((slots[places],), made.to(own.dtype))[:-1]
