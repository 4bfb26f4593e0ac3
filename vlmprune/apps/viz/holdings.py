"""What a cache holds, for a batch of one."""

from typing import Any

import torch
from torch import Tensor

from vlmprune.models.layers import layers_with_keys


def share_held(cache: Any) -> Tensor:
    """By position: the share of layers and heads that hold the token."""
    layers = layers_with_keys(cache)
    positions = torch.cat([layer.positions[0].flatten().cpu() for layer in layers])
    heads = sum(layer.keys.shape[1] for layer in layers)
    return positions[positions >= 0].bincount(minlength=cache.get_seq_length()) / heads


def cache_split(cache: Any) -> dict[str, list[float]]:
    """Entries by layer, averaged over heads. The recent ones are the unbroken run that ends at the newest."""
    images = torch.tensor([x for image in cache.report.rows[0].images for x in image.kept_positions])
    split: dict[str, list[float]] = {"text": [], "image": [], "recent": []}
    for layer in cache.layers:
        held = torch.zeros(1, 0, dtype=torch.long) if layer.positions is None else layer.positions[0].cpu()
        positions = held.sort(dim=1, descending=True).values
        recent = positions == positions[:, :1] - torch.arange(positions.shape[1])
        image = torch.isin(positions, images) & ~recent
        for kind, members in zip(split, (~image & ~recent, image, recent), strict=True):
            split[kind].append(float(members.sum(dim=1).float().mean()))
    return split
