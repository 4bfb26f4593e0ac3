"""What each query may see, where a sliding window or a two-way image makes that more than causality."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(eq=False)
class Sight:
    """Tensors are [batch, queries], and count the tokens that the layer was given, as `Slots.index` does."""

    oldest: Tensor
    newest: Tensor

    def visible(self, index: Tensor, queries: slice = slice(None)) -> Tensor:
        """[batch, heads, queries, slots], from each slot's index, [batch, heads, slots]."""
        oldest, newest = (x[:, None, queries, None].to(index.device) for x in (self.oldest, self.newest))
        return (index[:, :, None] >= oldest) & (index[:, :, None] <= newest)

    def row(self, i: int) -> "Sight":
        return Sight(self.oldest[i : i + 1], self.newest[i : i + 1])


def sliding_windows(config: Any) -> tuple[int | None, ...]:
    """By layer: how many of the newest tokens a query sees, itself included; None for all."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    if kinds is None:
        return (window,) * config.num_hidden_layers
    return tuple(window if kind == "sliding_attention" else None for kind in kinds)


def ends_of_images(index: Tensor, is_image: Tensor) -> Tensor:
    """`index`, with each image token's raised to the highest in its run. Absent tokens have -1."""
    runs = (~is_image).cumsum(dim=1)
    highest = index.new_full((len(index), index.shape[1] + 1), -1)
    highest.scatter_reduce_(1, runs, index.masked_fill(~is_image, -1), "amax")
    return torch.where(is_image, highest.gather(1, runs), index)
