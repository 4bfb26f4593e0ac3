"""The tokens that one layer runs in a forward, and the map between them and the input's columns."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.kv.slots import Slots


@dataclass(eq=False)
class ActiveTokens:
    present: Tensor  # [batch, tokens] on the CPU; false for padding
    slots: Slots
    seen: list[int]  # by row: the tokens that have reached the layer, these included
    columns: Tensor | None = None  # [batch, tokens]: where each stood in the input; None if none is gone
    picks: Tensor | None = None  # the same, among the tokens before the cut

    @classmethod
    def of(
        cls, present: Tensor, index: Tensor, kinds: Tensor, seen: list[int], device: torch.device
    ) -> ActiveTokens:
        counts = tuple(present.sum(dim=1).tolist())
        in_order = bool((present[:, 1:] >= present[:, :-1]).all())
        index = upload(index.masked_fill(~present, -1), device, torch.int32)
        kinds = upload(kinds.clone(), device)
        return cls(present, Slots(index[:, None], kinds[:, None], counts, in_order=in_order), seen)

    @cached_property
    def seen_on_device(self) -> Tensor:
        """[batch, 1, 1]"""
        seen = torch.tensor(self.seen, dtype=torch.int32)
        return upload(seen, self.slots.index.device)[:, None, None]

    def shortened(self, before: ActiveTokens) -> ActiveTokens:
        """The same tokens, all of which `before` holds, in as few columns as the fullest row needs."""
        present, device = before.gather(self.present), self.slots.index.device
        picks = present.byte().argsort(dim=1, stable=True)[:, present.shape[1] - max(self.slots.counts) :]
        on_device = upload(picks, device)
        columns = on_device if before.columns is None else before.columns.gather(1, on_device)
        slots = self.slots.map(lambda x: x.gather(2, columns[:, None]))
        slots.in_order = True
        return ActiveTokens(present.gather(1, picks), slots, self.seen, columns, on_device)

    def narrow(self, hidden: Tensor) -> Tensor:
        """From the tokens before the cut to these."""
        return _taken(hidden, self.picks)

    def widen(self, hidden: Tensor, width: int) -> Tensor:
        """The reverse, with zeros for the others."""
        return _spread(hidden, self.picks, width)

    def gather(self, tensor: Tensor) -> Tensor:
        """[batch or 1, input columns, ...] to [batch, tokens, ...]"""
        return _taken(tensor, self.columns)

    def scatter(self, hidden: Tensor, width: int) -> Tensor:
        """Back to the input's `width`, with zeros where tokens were dropped."""
        if self.columns is not None and self.slots.has_padding:
            hidden = hidden.masked_fill(~upload(self.present, hidden.device)[..., None], 0)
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
