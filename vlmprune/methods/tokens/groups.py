"""Cutting a row's image tokens into groups of neighbours, which are then worked on as one batch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor

from vlmprune.devices import upload

MOST_NUMBERS = 2**24  # in the states, or the pairs, of the groups that are compared at a time


@dataclass(frozen=True)
class Groups:
    """Consecutive groups of one row. A shorter one is padded at its end."""

    start: int
    sizes: tuple[int, ...]
    device: torch.device

    @property
    def is_ragged(self) -> bool:
        return min(self.sizes) < max(self.sizes)

    @cached_property
    def tokens(self) -> Tensor:
        """[groups, size]: each one's number in its row. Padding repeats a group's last."""
        ends = torch.tensor([*accumulate(self.sizes, initial=self.start)])[:, None]
        return upload(torch.minimum(ends[:-1] + torch.arange(max(self.sizes)), ends[1:] - 1), self.device)

    @cached_property
    def _padding(self) -> Tensor:
        return upload(torch.arange(max(self.sizes)) >= torch.tensor(self.sizes)[:, None], self.device)

    def of(self, values: Tensor) -> Tensor:
        """[groups, size, ...] from the row's [N, ...]. It may be a view."""
        if self.is_ragged:
            return values[self.tokens]
        return values[self.start : self.start + sum(self.sizes)].unflatten(0, (len(self.sizes), -1))

    def cleared(self, pairs: Tensor) -> Tensor:
        """The same [groups, size, size], now zero for every pair with padding."""
        if self.is_ragged:
            pairs.masked_fill_(self._padding[:, None], 0).masked_fill_(self._padding[:, :, None], 0)
        return pairs


def grouped(tokens: int, most: int, width: int, device: torch.device) -> Iterator[Groups]:
    """The fewest equal groups of at most `most`, longer ones first, a bounded number at a time."""
    count = -(-tokens // most)
    sizes = [tokens // count + (i < tokens % count) for i in range(count)]
    together = max(1, MOST_NUMBERS // (sizes[0] * max(sizes[0], width)))
    for first in range(0, count, together):
        yield Groups(sum(sizes[:first]), tuple(sizes[first : first + together]), device)
