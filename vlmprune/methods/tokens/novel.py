"""Keeping what the other tokens do not already say."""

from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import as_scores, cosines, greatest_volume

RIDGE = 0.1  # keeps the DPP kernel full rank


@dataclass(frozen=True, kw_only=True)
class Novel(TokenMethod):
    """Keep the tokens that are farthest from the typical one, and that those kept explain least."""

    reads_question = False

    def score(self, tokens: ImageTokens) -> Tensor:
        offsets = tokens.hidden - tokens.hidden.median(dim=0).values  # the median is the background
        lengths = offsets.norm(dim=1)
        lengths /= lengths.max().clamp(min=1e-30)
        kernel = cosines(offsets).mul_(lengths).mul_(lengths[:, None])
        kernel.diagonal().mul_(1 + RIDGE)
        return as_scores(greatest_volume(kernel, tokens.count), tokens.hidden)
