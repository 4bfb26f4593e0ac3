"""CDPruner (arXiv:2506.10967)."""

from dataclasses import dataclass

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, cosines, weighed
from vlmprune.plan.options import choice

LEAST_RELEVANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class CDPruner(GreedyMethod):
    """Keep tokens that are both unlike one another and relevant to the question (arXiv:2506.10967)."""

    reads_question, loop = True, "volume"

    relevance: str = option(
        "similar",
        "tokens similar to the question count as relevant; or opposite, as in the authors' code",
    )

    def __post_init__(self) -> None:
        self._normalise(relevance=choice("relevance", self.relevance, "similar", "opposite"))
        super().__post_init__()

    def compare(self, tokens: ImageTokens) -> Comparison:
        relevance = cosines(tokens.hidden, tokens.question.sum(dim=0, keepdim=True))[:, 0]
        relevance = relevance if self.relevance == "similar" else -relevance
        relevance = relevance - relevance.min() + LEAST_RELEVANCE
        relevance /= relevance.max()
        hidden = tokens.hidden
        # Past the tokens' rank nothing adds volume, and what is left is rounding. Relevance decides then.
        return Comparison(
            lambda groups: weighed(groups.of(hidden), relevance, groups), fallback=relevance / 2
        )
