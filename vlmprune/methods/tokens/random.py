"""The random control."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden
from vlmprune.plan.options import whole_number


@dataclass(frozen=True, kw_only=True)
class Random(TokenMethod):
    """Keep a random choice of the image tokens, as a control that other methods should beat.

    Args:
        seed: The same seed and number of tokens give the same choice, on every device.
    """

    reads_question = reads_attention = False

    seed: int = 0

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalise(seed=whole_number("seed", self.seed))

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        # A generator of its own: sampling is undisturbed, and the choice is the same on every device.
        return torch.randperm(len(tokens), generator=torch.Generator().manual_seed(self.seed))
