"""The encoder's hidden states under a vision method: fewer tiles, and fewer tokens in each."""

from __future__ import annotations

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.methods.vision.base import Groups
from vlmprune.methods.vision.grouping import pooled


class Packing:
    """Where each tile's tokens lie, when all lie end to end. It is worked out on the host."""

    def __init__(self, lengths: list[int], device: torch.device) -> None:
        self.lengths, self.longest = lengths, max(lengths)
        self.is_ragged = min(lengths) < self.longest
        counts = torch.tensor(lengths)[:, None]
        starts = counts.cumsum(dim=0) - counts
        self.starts = upload(starts, device)
        if self.is_ragged:
            slots = torch.arange(self.longest)
            self._tokens = upload((starts + slots.minimum(counts - 1)).flatten(), device)
            self._slots = upload((slots < counts).flatten().nonzero()[:, 0], device)

    def padded(self, values: Tensor) -> Tensor:
        """[tiles, longest, ...] from values that lie end to end. Padding repeats its tile's last token."""
        if self.is_ragged:
            values = values.index_select(0, self._tokens.to(values.device))
        return values.unflatten(0, (len(self.lengths), self.longest))

    def packed(self, values: Tensor) -> Tensor:
        """The reverse of `padded`."""
        values = values.flatten(0, 1)
        return values.index_select(0, self._slots.to(values.device)) if self.is_ragged else values


class PackedPatches:
    """The tokens of the encoded tiles, end to end, so that no linear layer works on padding."""

    def __init__(self, hidden: Tensor, encoded: Tensor, layers_run: int = 0) -> None:
        """`hidden` is [tiles, patches, width], and `encoded` [tiles] on the CPU."""
        self.shape, self._encoded, device = hidden.shape, encoded, hidden.device
        self._numbers = None if encoded.all() else upload(encoded.nonzero()[:, 0], device)
        tiles, patches = int(encoded.sum()), hidden.shape[1]
        self.hidden = (hidden if self._numbers is None else hidden[self._numbers]).flatten(0, 1)
        self.packing = Packing([patches] * tiles, device)
        self.sizes = torch.ones(tiles, patches, device=device)  # patches in each token; 0 for padding
        self._owners = torch.arange(patches, device=device).expand(tiles, -1)  # each patch's token
        # By patch: its share of a token, and the sum of that over layers. They are numbers until a merge.
        self._shares: Tensor | float = 1.0
        self._work: Tensor | float = float(layers_run)
        self._sources: Tensor | None = None  # for each patch of every tile, its place in `hidden`

    @property
    def is_merged(self) -> bool:
        return min(self.packing.lengths) < self.shape[1]

    def merge(self, groups: Groups) -> None:
        device = self.hidden.device
        before, self.packing = self.packing, Packing(groups.counts, device)
        hidden, self.sizes = pooled(
            before.padded(self.hidden), self.sizes.to(device), groups.index, self.packing.longest
        )
        self.hidden = self.packing.packed(hidden.to(self.hidden.dtype))
        self._owners = groups.index.gather(1, self._owners.to(device))
        self._shares, self._sources = self.sizes.reciprocal().gather(1, self._owners), None
        if isinstance(self._work, Tensor):
            self._work = upload(self._work, device)

    def drop(self, dropped: Tensor) -> None:
        """Leave out these patches, [encoded tiles, patches] on the CPU, before any layer or merge."""
        kept, device = ~dropped, self.hidden.device
        counts = kept.sum(dim=1)
        self.packing = Packing(counts.tolist(), device)
        self.hidden = self.hidden.index_select(0, upload(kept.flatten().nonzero()[:, 0], device))
        self.sizes = upload((torch.arange(self.packing.longest) < counts[:, None]).float(), device)
        self._owners = upload((kept.cumsum(dim=1) - 1).clamp_(min=0), device)
        self._shares = kept.float()  # on the CPU, so that `work` need not wait for the device

    def batch(self) -> Tensor:
        """What a layer is given: a row for each tile, or one row of them all."""
        return self.hidden[None] if self.packing.is_ragged else self.packing.padded(self.hidden)

    def by_patch(self, values: Tensor) -> Tensor:
        """[all tiles, patches] from [encoded tiles, tokens]: each token's value, shared among its patches."""
        shared = (values.to(self.sizes.device) / self.sizes).gather(1, self._owners)
        if isinstance(self._shares, Tensor):
            shared = shared * upload(self._shares > 0, shared.device)
        return self._among_all(shared)

    def _among_all(self, values: Tensor) -> Tensor:
        if self._numbers is None:
            return values
        return values.new_zeros(self.shape[:2]).index_copy_(0, self._numbers.to(values.device), values)

    def advance(self, output: Tensor) -> Tensor:
        """Take a layer's output, and return it on the full grid. Patches that were left out mean nothing."""
        self.hidden, self._work = output.flatten(0, 1), self._work + self._shares
        return self.on_grid(self.hidden)

    def on_grid(self, values: Tensor) -> Tensor:
        """[all tiles, patches, width] from values that lie end to end."""
        if self._sources is None:
            self._sources = self._among_all(self._owners + self.packing.starts).flatten()
        return values.index_select(0, self._sources.to(values.device)).unflatten(0, self.shape[:2])

    def work(self) -> Tensor:
        """[all tiles, patches] on the CPU: each patch's share of a token, summed over the layers so far."""
        work = torch.zeros(self.shape[:2], dtype=self.sizes.dtype)
        work[self._encoded] = self._work.cpu() if isinstance(self._work, Tensor) else self._work
        return work
