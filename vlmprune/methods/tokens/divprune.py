"""DivPrune (arXiv:2503.02175)."""

from dataclasses import dataclass
from functools import partial

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, likenesses


@dataclass(frozen=True, kw_only=True)
class DivPrune(GreedyMethod):
    """Keep the tokens that are least like one another (arXiv:2503.02175)."""

    reads_question, loop = False, "spread"

    def compare(self, tokens: ImageTokens) -> Comparison:
        return Comparison(partial(likenesses, tokens))
