"""CDPruner (arXiv:2506.10967)."""

from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import as_scores, cosines, greatest_volume
from vlmprune.options import choice

LEAST_RELEVANCE = 1e-6


@dataclass(frozen=True, kw_only=True)
class CDPruner(TokenMethod):
    """Keep tokens that are both unlike one another and relevant to the question (arXiv:2506.10967)."""

    reads_question = True

    relevance: str = option(
        "similar",
        "tokens similar to the question count as relevant; or opposite, as in the authors' code",
    )

    def __post_init__(self) -> None:
        self._normalise(relevance=choice("relevance", self.relevance, "similar", "opposite"))
        super().__post_init__()

    def score(self, tokens: ImageTokens) -> Tensor:
        relevance = cosines(tokens.hidden, tokens.question.sum(dim=0, keepdim=True))[:, 0]
        relevance = relevance if self.relevance == "similar" else -relevance
        relevance = relevance - relevance.min() + LEAST_RELEVANCE
        relevance /= relevance.max()
        kernel = cosines(tokens.hidden).mul_(relevance).mul_(relevance[:, None])
        chosen = greatest_volume(kernel, tokens.count)
        # Past the tokens' rank nothing adds volume, and what is left is rounding. Relevance decides then.
        return as_scores(chosen, tokens.hidden) + relevance.cpu() / 2
