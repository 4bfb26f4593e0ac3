"""CDPruner (arXiv:2506.10967)."""

from dataclasses import dataclass

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, cosines, weighed
from vlmprune.plan.options import choice

LEAST_RELEVANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class CDPruner(GreedyMethod):
    """Keep tokens that are both unlike one another and relevant to the question.

    Paper: [CDPruner, arXiv:2506.10967](https://arxiv.org/abs/2506.10967).

    It greedily maximises the determinant of the tokens' cosines, weighted by each token's similarity to the
    mean embedding of the question. With `group`, relevance is still scaled over the whole row.

    The authors' code takes relevance from CLIP's text encoder, whereas this always takes it from the
    decoder's embeddings. Their code also renumbers positions and gives each tile an equal quota, as
    `positions="compact"` and `per="tile"` do.

    Args:
        relevance: `"similar"` favours tokens that are similar to the question. `"opposite"` reverses the
            sign, as the authors' code does.
    """

    reads_question, loop = True, "volume"

    relevance: str = "similar"

    def __post_init__(self) -> None:
        self._normalise(relevance=choice("relevance", self.relevance, "similar", "opposite"))
        super().__post_init__()

    def compare(self, tokens: ImageTokens) -> Comparison:
        relevance = cosines(tokens.hidden, tokens.question.sum(dim=0, keepdim=True))[:, 0]
        relevance = relevance if self.relevance == "similar" else -relevance
        relevance = relevance - relevance.min() + LEAST_RELEVANCE
        relevance /= relevance.max()
        hidden = tokens.hidden
        # Once the chosen tokens span all the others, the gains are only rounding, so relevance decides.
        return Comparison(
            lambda groups: weighed(groups.of(hidden), relevance, groups), fallback=relevance / 2
        )
