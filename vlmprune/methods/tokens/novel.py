"""Keeping what the other tokens do not already say."""

from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, weighed
from vlmprune.methods.tokens.groups import Groups

RIDGE = 0.1  # keeps the DPP kernel full rank


@dataclass(frozen=True, kw_only=True)
class Novel(GreedyMethod):
    """Keep the tokens that are farthest from the typical one, and that those kept explain least."""

    reads_question, loop = False, "volume"

    def compare(self, tokens: ImageTokens) -> Comparison:
        offsets = tokens.hidden - tokens.hidden.median(dim=0).values  # the median is the background
        lengths = offsets.norm(dim=1)
        lengths /= lengths.max().clamp(min=1e-30)

        def pairs(groups: Groups) -> Tensor:
            kernel = weighed(offsets, lengths, groups)
            kernel.diagonal(dim1=1, dim2=2).mul_(1 + RIDGE)
            return kernel

        return Comparison(pairs)
