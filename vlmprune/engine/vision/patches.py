"""The encoder's hidden states under a vision method: fewer tiles, and fewer tokens in each."""

from __future__ import annotations

import torch
from torch import Tensor

from vlmprune.methods.vision.grouping import pooled


class PackedPatches:
    """The tokens of the encoded tiles, end to end, so that no layer works on padding."""

    def __init__(self, hidden: Tensor, encoded: Tensor) -> None:
        """`hidden` is [tiles, patches, width], and `encoded` [tiles] on the CPU."""
        self.shape, self.encoded = hidden.shape, encoded.nonzero()[:, 0].to(hidden.device)
        tiles, patches = len(self.encoded), hidden.shape[1]
        self.hidden = hidden[self.encoded].flatten(0, 1)
        self.lengths = [patches] * tiles
        self.sizes = torch.ones(tiles, patches, device=hidden.device)  # patches in each token; 0 for padding
        self.owners = torch.arange(patches, device=hidden.device).expand(tiles, -1)  # each patch's token
        self.work = torch.zeros_like(self.sizes)  # by patch: its share of a token, summed over layers

    @property
    def is_ragged(self) -> bool:
        return min(self.lengths) < max(self.lengths)

    @property
    def is_merged(self) -> bool:
        return min(self.lengths) < self.shape[1]

    def padded(self, values: Tensor) -> Tensor:
        """[tiles, tokens, ...] from values that lie end to end."""
        if not self.is_ragged:
            return values.unflatten(0, (len(self.lengths), -1))
        return torch.nn.utils.rnn.pad_sequence(list(values.split(self.lengths)), batch_first=True)

    def merge(self, groups: Tensor) -> None:
        """`groups` is [tiles, tokens]: the new token that each one becomes part of."""
        device = self.hidden.device
        hidden, self.sizes = pooled(self.padded(self.hidden), self.sizes.to(device), groups)
        present = self.sizes > 0
        self.hidden, self.lengths = hidden[present].to(self.hidden.dtype), present.sum(dim=1).tolist()
        self.owners = groups.gather(1, self.owners.to(device))

    def batch(self) -> Tensor:
        """What a layer is given: a row for each tile, or one row of them all."""
        return self.hidden[None] if self.is_ragged else self.padded(self.hidden)

    def by_patch(self, values: Tensor) -> Tensor:
        """[all tiles, patches] from [encoded tiles, tokens]: each token's value, shared among its patches."""
        shares = (values.to(self.sizes.device) / self.sizes).gather(1, self.owners)
        return self.among_all(shares)

    def among_all(self, values: Tensor) -> Tensor:
        return values.new_zeros(self.shape[:2]).index_copy(0, self.encoded.to(values.device), values)

    def advance(self, output: Tensor) -> Tensor:
        """Take a layer's output, and return it on the full grid. A skipped tile's patches mean nothing."""
        self.hidden, device = output.flatten(0, 1), output.device
        self.work = self.work.to(self.sizes.device) + self.sizes.reciprocal().gather(1, self.owners)
        starts = torch.tensor([0, *self.lengths[:-1]]).cumsum(dim=0).to(self.owners.device)
        sources = self.among_all(self.owners + starts[:, None]).to(device)
        return self.hidden.index_select(0, sources.flatten()).view(self.shape)
