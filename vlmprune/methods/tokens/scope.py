"""SCOPE (arXiv:2510.24214)."""

from dataclasses import dataclass
from functools import partial

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, likenesses
from vlmprune.options import choice


@dataclass(frozen=True, kw_only=True)
class SCOPE(GreedyMethod):
    """Keep salient tokens that between them stand in for all the others (arXiv:2510.24214)."""

    reads_question, loop = False, "cover"

    saliency: str = option(
        "encoder", "encoder, to weigh tokens by the attention that they got there, or none"
    )

    def __post_init__(self) -> None:
        self._normalise(saliency=choice("saliency", self.saliency, "encoder", "none"))
        super().__post_init__()

    @property
    def reads_encoder(self) -> bool:
        return self.saliency == "encoder"

    def compare(self, tokens: ImageTokens) -> Comparison:
        return Comparison(partial(likenesses, tokens), tokens._saliency if self.reads_encoder else None)
