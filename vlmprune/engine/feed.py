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

    @classmethod
    def of(
        cls, present: Tensor, index: Tensor, kinds: Tensor, given: list[int], device: torch.device
    ) -> Feed:
        counts = tuple(present.sum(dim=1).tolist())
        index = index.masked_fill(~present, -1).to(device, torch.int32, non_blocking=True)
        kinds = kinds.to(device, non_blocking=True, copy=True)
        return cls(present, Slots(index[:, None], kinds[:, None], counts), given)

    def shortened(self) -> Feed:
        """The same tokens in as few columns as the fullest row needs, behind any filler."""
        width = max(self.slots.counts)
        columns = self.present.byte().argsort(dim=1, stable=True)[:, self.present.shape[1] - width :]
        on_device = columns.to(self.slots.index.device)
        slots = self.slots.map(lambda x: x.gather(2, on_device[:, None]))
        return Feed(self.present.gather(1, columns), slots, self.given, on_device)

    def gather(self, tensor: Tensor) -> Tensor:
        """[batch or 1, input columns, ...] to [batch, tokens, ...]"""
        if self.columns is None:
            return tensor
        rows = torch.arange(len(self.columns), device=tensor.device)[:, None]
        return tensor.expand(len(rows), *tensor.shape[1:])[rows, self.columns.to(tensor.device)]

    def scatter(self, hidden: Tensor, width: int) -> Tensor:
        """Back to the input's `width`, with zeros where tokens were dropped."""
        if self.columns is None:
            return hidden
        if self.slots.has_filler:
            hidden = hidden.masked_fill(~self.present.to(hidden.device)[..., None], 0)
        return self.spread(hidden, width)

    def spread(self, hidden: Tensor, width: int) -> Tensor:
        """As `scatter`, but filler too goes back to its column."""
        assert self.columns is not None
        columns = self.columns.to(hidden.device)[..., None].expand_as(hidden)
        return hidden.new_zeros(len(hidden), width, hidden.shape[2]).scatter_(1, columns, hidden)
