"""Arranging a prompt's image tokens by tile, for methods that choose within all tiles at once."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vlmprune.devices import upload
from vlmprune.methods.tokens.inputs import ImageTokens


class ByTile:
    """Tiles share the kept tokens in proportion to their sizes. Newline tokens belong to no tile."""

    def __init__(self, tokens: ImageTokens, most: int | None = None) -> None:
        """A tile of more than `most` tokens is cut into equal runs, each of which counts as a tile."""
        layout, self.device, self.total = tokens.layout, tokens.states.source.device, len(tokens)
        shown = (layout.shows | ~layout.shows.any()).nonzero()[:, 0]
        numbers, order = layout.tile[shown].sort(stable=True)
        tiles = shown[order].split(numbers.unique_consecutive(return_counts=True)[1].tolist())
        runs = [run for x in tiles for run in x.tensor_split(-(-len(x) // (most or len(x))))]
        members, self.sizes = pad_sequence(runs, batch_first=True), torch.tensor([len(x) for x in runs])
        self.numbers = layout.tile[members[:, 0]]
        # Rounding the running total keeps the whole exact.
        ends = (self.sizes.cumsum(dim=0) * min(tokens.count, len(shown)) + len(shown) // 2) // len(shown)
        self.quotas = ends.diff(prepend=ends.new_zeros(1))
        is_real = torch.arange(members.shape[1]) < self.sizes[:, None]
        self.members, self.is_real = upload(members, self.device), upload(is_real, self.device)
        self._places = upload(members.masked_fill(~is_real, self.total).flatten(), self.device)

    def column(self, values: Tensor) -> Tensor:
        """A number for each tile, as [tiles, 1] on the device."""
        return upload(values[:, None], self.device)

    def ranked(self, scores: Tensor) -> Tensor:
        """[tiles, longest]: each tile's places by falling score, and then its padding."""
        own = scores[self.members].masked_fill(~self.is_real, -torch.inf)
        return own.argsort(dim=1, descending=True, stable=True)

    def by_token(self, values: Tensor, others: float) -> Tensor:
        """[N] from [tiles, longest]."""
        return values.new_full((self.total + 1,), others).index_put_((self._places,), values.flatten())[:-1]
