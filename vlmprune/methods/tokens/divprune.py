"""DivPrune (arXiv:2503.02175)."""

from dataclasses import dataclass
from functools import partial

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, likenesses


@dataclass(frozen=True, kw_only=True)
class DivPrune(GreedyMethod):
    """Keep the tokens that are least like one another.

    Paper: [DivPrune, arXiv:2503.02175](https://arxiv.org/abs/2503.02175).

    It repeatedly adds the token that is farthest, by cosine, from those already chosen. It ignores the
    question. The authors' code renumbers positions, as `positions="compact"` does.
    """

    reads_question, loop = False, "spread"

    def compare(self, tokens: ImageTokens) -> Comparison:
        return Comparison(partial(likenesses, tokens))
