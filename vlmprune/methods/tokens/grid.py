"""The evenly spaced control."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden

BITS = 16  # enough for any row or column; spare ones change no order


@dataclass(frozen=True, kw_only=True)
class Grid(TokenMethod):
    """Keep evenly spaced tokens in each image, as a control that ignores both image and question."""

    reads_question = reads_attention = False

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        grids = tokens.image * 2 + tokens.thumbnail
        order = (grids * 4**BITS + _dither_order(tokens.cells)).argsort(stable=True)
        grids = grids[order]
        start, end = (torch.searchsorted(grids, grids, right=right) for right in (False, True))
        rank = torch.arange(len(order), device=order.device) - start
        # As a share of its own grid, so that every image and thumbnail is thinned alike.
        shares = -(rank + 0.5) / (end - start)
        return torch.empty_like(shares).scatter_(0, order, shares)


def _dither_order(cells: Tensor) -> Tensor:
    """Each cell's place in a Bayer matrix, of which any first m cells are evenly spread."""
    rows, columns = cells[:, :1], cells[:, 1:]
    bits = torch.arange(BITS, device=cells.device)
    digits = (((rows ^ columns) >> bits) & 1) * 2 + ((rows >> bits) & 1)
    return (digits << 2 * (BITS - 1 - bits)).sum(dim=1)
