"""What each slot of a layer holds, apart from its key and value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from vlmprune.devices import upload

Counts = tuple[int, ...]  # by row
Result = TypeVar("Result")
Memo = dict[tuple[Any, ...], Any]
"""For one change to all layers: those that share their slots compute it once, and go on sharing them."""


def once(memo: Memo, change: Callable[..., Result], *arguments: Any) -> Result:
    if (key := (change, *arguments)) not in memo:
        memo[key] = change(*arguments)
    result: Result = memo[key]
    return result


@dataclass(eq=False)
class Slots:
    """Tensors are [batch, heads, slots]. Where all heads agree, `heads` is 1 and layers share the object.

    A slot is padding in all of a row's heads or in none, so one mask serves them all.
    """

    index: Tensor  # int32; counts the tokens that reached the layer, from 0; -1 for padding
    kinds: Tensor  # int8
    counts: Counts  # real entries, kept on the host so that no step waits for the device
    scores: Tensor | None = None  # float32
    in_order: bool = False  # known to be sorted by index, padding first, which spares sorting them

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
            return torch.cat([old, upload(added, old.device).expand(-1, old.shape[1], -1)], dim=2)

        scores = None if self.scores is None else torch.nn.functional.pad(self.scores, (0, new.width))
        index, kinds = join(self.index, new.index), join(self.kinds, new.kinds)
        in_order = self.in_order and not new.has_padding
        return Slots(index, kinds, self.counts_with(new), scores, in_order=in_order)

    @classmethod
    def stacked(cls, parts: list[Slots], width: int) -> Slots:
        """The heads of several layers side by side, padded to `width`. Their counts stay with the layers."""

        def join(tensors: tuple[Tensor, ...], fill: int) -> Tensor:
            if len({x.shape[2] for x in tensors}) == 1:
                tensors = (torch.cat(tensors, dim=1),)
            padded = [torch.nn.functional.pad(x, (0, width - x.shape[2]), value=fill) for x in tensors]
            return padded[0] if len(padded) == 1 else torch.cat(padded, dim=1)

        index, kinds, *scores = zip(*(slots.tensors() for slots in parts), strict=True)
        return cls(join(index, -1), join(kinds, 0), (), join(scores[0], 0) if scores else None)

    def per_head(self, heads: int, scored: bool, device: torch.device) -> Slots:
        """A copy for one layer to change in place."""
        own = self.map(lambda x: x.to(device).repeat(1, heads, 1))
        own.in_order = self.in_order
        own.scores = torch.zeros_like(own.index, dtype=torch.float32) if scored else None
        return own

    def packed(self, ranked: Tensor, counts: Counts) -> tuple[Tensor, Slots]:
        """Keep each row's first `counts` of the `ranked` slots, in order, behind any padding.

        Returns the old slot of each new one as well.
        """
        chosen = ranked[..., : max(counts)]
        index = self.index.gather(2, chosen)
        if min(counts) < max(counts):
            surplus = torch.arange(max(counts)) >= torch.tensor(counts)[:, None, None]
            index.masked_fill_(upload(surplus, index.device), -1)
        index, order = index.sort(dim=2)
        chosen = chosen.gather(2, order)
        scores = None if self.scores is None else self.scores.gather(2, chosen)
        return chosen, Slots(index, self.kinds.gather(2, chosen), counts, scores, in_order=True)

    def newest(self, counts: Counts) -> tuple[Tensor, Slots]:
        return self.packed(self.index.argsort(dim=2, descending=True), counts)

    def trimmed(self, tokens_seen: Counts | None) -> tuple[Tensor, Slots] | None:
        """Without slots that are padding in every row, or tokens past `tokens_seen`. None for no change."""
        counts, gone = self.counts, None
        if tokens_seen is not None:  # which of the cropped tokens were still held, only the device knows
            gone = (self.index < 0) | (self.index >= self.index.new_tensor(tokens_seen)[:, None, None])
            counts = tuple((~gone[:, 0]).sum(dim=1).tolist())
        if counts == self.counts and max(counts) == self.width:
            return None
        gone = self.index < 0 if gone is None else gone
        return self.packed(gone.byte().argsort(dim=2, stable=True), counts)
