"""The evenly spaced control."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden


@dataclass(frozen=True, kw_only=True)
class Grid(TokenMethod):
    """Keep tokens evenly spaced over each image: a control that looks at nothing."""

    reads_question = False

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        order = _dither_order(tokens.cells)
        grids = tokens.image * 2 + tokens.thumbnail
        scores = torch.empty(len(tokens), device=order.device)
        for grid in grids.unique():
            members = grids == grid
            rank = order[members].argsort(stable=True).argsort()
            # As a share of its own grid, so that every image and thumbnail is thinned alike.
            scores[members] = -(rank + 0.5) / len(rank)
        return scores


def _dither_order(cells: Tensor) -> Tensor:
    """Each cell's place in a Bayer matrix, of which any first m cells are evenly spread."""
    rows, columns = cells.unbind(1)
    order = torch.zeros_like(rows)
    for bit in range(int(cells.max()).bit_length()):
        order = order * 4 + (((rows ^ columns) >> bit) & 1) * 2 + ((rows >> bit) & 1)
    return order
