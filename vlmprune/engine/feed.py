"""The tokens that a layer is given in one pass, and the way between them and the full input."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.engine.slots import Slots


@dataclass(eq=False)
class Feed:
    present: Tensor  # [batch, tokens] on the CPU; false for filler
    slots: Slots
    given: list[int]  # by row: the tokens that the layer has been given, these included
    columns: Tensor | None = None  # [batch, tokens]: where each stood in the input; None if none is gone
    picks: Tensor | None = None  # the same, among the tokens of the feed before

    @classmethod
    def of(
        cls, present: Tensor, index: Tensor, kinds: Tensor, given: list[int], device: torch.device
    ) -> Feed:
        counts = tuple(present.sum(dim=1).tolist())
        index = index.masked_fill(~present, -1).to(device, torch.int32, non_blocking=True)
        kinds = kinds.to(device, non_blocking=True, copy=True)
        return cls(present, Slots(index[:, None], kinds[:, None], counts), given)

    def shortened(self, before: Feed) -> Feed:
        """The same tokens, all of which `before` holds, in as few columns as the fullest row needs."""
        present, device = before.gather(self.present), self.slots.index.device
        picks = present.byte().argsort(dim=1, stable=True)[:, present.shape[1] - max(self.slots.counts) :]
        on_device = picks.to(device)
        columns = on_device if before.columns is None else before.columns.gather(1, on_device)
        slots = self.slots.map(lambda x: x.gather(2, columns[:, None]))
        return Feed(present.gather(1, picks), slots, self.given, columns, on_device)

    def narrow(self, hidden: Tensor) -> Tensor:
        """From the tokens of the feed before to these."""
        return _taken(hidden, self.picks)

    def widen(self, hidden: Tensor, width: int) -> Tensor:
        """The reverse, with zeros for the others."""
        return _spread(hidden, self.picks, width)

    def gather(self, tensor: Tensor) -> Tensor:
        """[batch or 1, input columns, ...] to [batch, tokens, ...]"""
        return _taken(tensor, self.columns)

    def scatter(self, hidden: Tensor, width: int) -> Tensor:
        """Back to the input's `width`, with zeros where tokens were dropped."""
        if self.columns is not None and self.slots.has_filler:
            hidden = hidden.masked_fill(~self.present.to(hidden.device)[..., None], 0)
        return _spread(hidden, self.columns, width)


def _taken(tensor: Tensor, columns: Tensor | None) -> Tensor:
    if columns is None:
        return tensor
    rows = torch.arange(len(columns), device=tensor.device)[:, None]
    return tensor.expand(len(rows), *tensor.shape[1:])[rows, columns.to(tensor.device)]


def _spread(hidden: Tensor, columns: Tensor | None, width: int) -> Tensor:
    if columns is None:
        return hidden
    columns = columns.to(hidden.device)[..., None].expand_as(hidden)
    return hidden.new_zeros(len(hidden), width, hidden.shape[2]).scatter_(1, columns, hidden)
