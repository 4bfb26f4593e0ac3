"""Merging tokens in pairs. Tensors are [tiles, tokens, ...], and a weight of 0 marks padding."""

import torch
from torch import Tensor


def pooled(values: Tensor, weights: Tensor, groups: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Each group's weighted mean in float32, and its weight. No tile has more than `count` groups."""
    shape = len(groups), count
    totals = weights.new_zeros(shape).scatter_add_(1, groups, weights)
    weighed = values * weights[..., None]
    sums = weighed.new_zeros(*shape, values.shape[2]).scatter_add_(
        1, groups[..., None].expand_as(values), weighed
    )
    return sums.div_(totals.clamp(min=1e-9)[..., None]), totals


def numbered(targets: Tensor) -> Tensor:
    """Number the groups in order, given the token that each token joins. An unmerged one joins itself."""
    stays = targets == torch.arange(targets.shape[1], device=targets.device)
    return (stays.cumsum(dim=1) - 1).gather(1, targets)


def best_pairs(costs: Tensor, tokens: int, merges: Tensor | int) -> Tensor:
    """Targets, where the `merges` cheapest of the even tokens each join their cheapest odd one.

    `costs` is [tiles, even tokens, odd tokens].
    """
    least, partners = costs.min(dim=2)
    leaves = least.argsort(dim=1, stable=True).argsort(dim=1) < merges
    targets = torch.arange(tokens, device=costs.device).repeat(len(costs), 1)
    targets[:, ::2] = torch.where(leaves, 2 * partners + 1, targets[:, ::2])
    return targets
