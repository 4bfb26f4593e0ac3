"""What a greedy loop is given, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.devices import upload

SPENT = 1e-6  # a remaining variance below this counts as zero; the greatest is 1
FIRST = 3.0  # lifts the gain of a group's first choice above any cosine

Choices = tuple[Tensor, Tensor]
"""The token chosen and its gain, both [groups, steps]. A gain of -inf says that the step chose nothing."""


@dataclass(frozen=True)
class Problems:
    """Groups of tokens, in each of which a loop chooses on its own. The loop may overwrite `matrix`."""

    matrix: Tensor  # [groups, rows, tokens] in float32, contiguous, and zero in the rows of padding
    sizes: Sequence[int]  # each group's tokens; padding follows them
    steps: int
    worth: Tensor | None = None  # [groups, tokens]: scales the gains of a cover

    def padding(self) -> Tensor:
        """[groups, tokens]"""
        is_padding = torch.arange(self.matrix.shape[2]) >= torch.tensor(self.sizes)[:, None]
        return upload(is_padding, self.matrix.device)

    def barred(self) -> Tensor:
        """[groups, tokens]: infinite for padding, and else zero."""
        return torch.where(self.padding(), torch.inf, 0.0).float()

    def no_choices(self) -> Choices:
        gains = self.matrix.new_full((len(self.sizes), self.steps), -torch.inf)
        return torch.zeros_like(gains, dtype=torch.long), gains


def joined(parts: Sequence[Problems]) -> Problems:
    """One batch of them all, padded to the largest."""
    if len(parts) == 1:
        return parts[0]
    sizes = [size for part in parts for size in part.sizes]
    rows, tokens = (max(part.matrix.shape[axis] for part in parts) for axis in (1, 2))
    matrix = parts[0].matrix.new_zeros(len(sizes), rows, tokens)
    worth = None if parts[0].worth is None else matrix.new_zeros(len(sizes), tokens)
    start = 0
    for part in parts:
        groups, rows, tokens = part.matrix.shape
        matrix[start : start + groups, :rows, :tokens] = part.matrix
        if worth is not None and part.worth is not None:
            worth[start : start + groups, :tokens] = part.worth
        start += groups
    return Problems(matrix, sizes, max(part.steps for part in parts), worth)
