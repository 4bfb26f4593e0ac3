"""SCOPE (arXiv:2510.24214)."""

from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import as_scores, cosines, cover
from vlmprune.options import choice


@dataclass(frozen=True, kw_only=True)
class SCOPE(TokenMethod):
    """Keep salient tokens that between them stand in for all the others (arXiv:2510.24214)."""

    reads_question = False

    saliency: str = option(
        "encoder", "encoder, to weigh tokens by the attention that they got there, or none"
    )

    def __post_init__(self) -> None:
        self._normalise(saliency=choice("saliency", self.saliency, "encoder", "none"))
        super().__post_init__()

    @property
    def reads_encoder(self) -> bool:
        return self.saliency == "encoder"

    def score(self, tokens: ImageTokens) -> Tensor:
        worth = tokens._saliency if self.reads_encoder else None
        return as_scores(cover(cosines(tokens.hidden), worth, tokens.count), tokens.hidden)
