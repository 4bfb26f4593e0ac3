"""The random control."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden
from vlmprune.plan.options import whole_number


@dataclass(frozen=True, kw_only=True)
class Random(TokenMethod):
    """Keep a seeded random choice of the image tokens: the control that a method has to beat."""

    reads_question = reads_attention = False

    seed: int = option(0, "the same seed and token count give the same choice")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._normalise(seed=whole_number("seed", self.seed))

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        # A generator of its own: sampling is undisturbed, and the choice is the same on every device.
        return torch.randperm(len(tokens), generator=torch.Generator().manual_seed(self.seed))
