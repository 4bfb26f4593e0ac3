"""What each slot of a layer holds, apart from its key and value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

Counts = tuple[int, ...]  # by row


@dataclass(eq=False)
class Slots:
    """Tensors are [batch, heads, slots]. Where all heads agree, `heads` is 1 and layers share the object.

    A slot is padding in all of a row's heads or in none, so one mask serves them all.
    """

    index: Tensor  # int32; counts the tokens that reached the layer, from 0; -1 for padding
    kinds: Tensor  # int8
    counts: Counts  # real entries, kept on the host so that no step waits for the device
    scores: Tensor | None = None  # float32
    free: Tensor | None = None  # [batch, heads, 1]: each head's free slot, while it need not be the last

    @property
    def width(self) -> int:
        return self.index.shape[2]

    @property
    def has_padding(self) -> bool:
        return min(self.counts) < self.width

    def present(self) -> Tensor:
        """[batch, slots]"""
        return self.index[:, 0] >= 0

    def tensors(self) -> list[Tensor]:
        return [self.index, self.kinds] if self.scores is None else [self.index, self.kinds, self.scores]

    def map(self, change: Callable[[Tensor], Tensor], counts: Counts | None = None) -> Slots:
        scores = None if self.scores is None else change(self.scores)
        return Slots(change(self.index), change(self.kinds), counts or self.counts, scores)

    def counts_with(self, new: Slots) -> Counts:
        return tuple(a + b for a, b in zip(self.counts, new.counts, strict=True))

    def followed_by(self, new: Slots) -> Slots:
        def join(old: Tensor, added: Tensor) -> Tensor:
            return torch.cat([old, added.to(old.device).expand(-1, old.shape[1], -1)], dim=2)

        scores = None if self.scores is None else torch.nn.functional.pad(self.scores, (0, new.width))
        return Slots(join(self.index, new.index), join(self.kinds, new.kinds), self.counts_with(new), scores)

    @classmethod
    def stacked(cls, layers: list[Slots]) -> Slots:
        """The heads of layers that hold equally many entries, side by side."""
        tensors = zip(*(slots.tensors() for slots in layers), strict=True)
        index, kinds, *scores = (torch.cat(parts, dim=1) for parts in tensors)
        return cls(index, kinds, layers[0].counts, *scores)

    def per_head(self, heads: int, scored: bool, device: torch.device) -> Slots:
        """A copy for one layer to change in place."""
        own = self.map(lambda x: x.to(device).repeat(1, heads, 1))
        own.scores = torch.zeros_like(own.index, dtype=torch.float32) if scored else None
        return own

    def packed(self, ranked: Tensor, counts: Counts) -> tuple[Tensor, Slots]:
        """Keep each row's first `counts` of the `ranked` slots, in order, behind any padding.

        Returns the old slot of each new one as well.
        """
        chosen = ranked[..., : max(counts)]
        limit = torch.tensor(counts, device=ranked.device)[:, None, None]
        surplus = torch.arange(chosen.shape[2], device=ranked.device) >= limit
        index, order = self.index.gather(2, chosen).masked_fill_(surplus, -1).sort(dim=2)
        chosen = chosen.gather(2, order)
        slots = self.map(lambda x: x.gather(2, chosen), counts)
        slots.index = index
        return chosen, slots

    def newest(self, counts: Counts) -> tuple[Tensor, Slots]:
        return self.packed(self.index.argsort(dim=2, descending=True), counts)

    def trimmed(self, tokens_seen: Counts) -> tuple[Tensor, Slots] | None:
        """Without later tokens, and without slots that are padding in every row. None for no change."""
        limit = torch.tensor(tokens_seen, device=self.index.device)[:, None, None]
        gone = (self.index < 0) | (self.index >= limit)
        counts = tuple((~gone[:, 0]).sum(dim=1).tolist())
        if counts == self.counts and max(counts) == self.width:
            return None
        return self.packed(gone.byte().argsort(dim=2, stable=True), counts)
