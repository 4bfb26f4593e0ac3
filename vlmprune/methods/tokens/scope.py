"""SCOPE (arXiv:2510.24214)."""

from dataclasses import dataclass
from functools import partial

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, cosines, likenesses
from vlmprune.plan.options import choice


@dataclass(frozen=True, kw_only=True)
class SCOPE(GreedyMethod):
    """Keep salient tokens that between them stand in for all the others (arXiv:2510.24214)."""

    reads_question, loop = False, "cover"

    saliency: str = option(
        "encoder", "encoder, to weigh tokens by the attention that they got there, or none"
    )
    features: str | None = option(None, "encoder, to compare tokens before the projector, as its authors do")

    def __post_init__(self) -> None:
        self._normalise(saliency=choice("saliency", self.saliency, "encoder", "none"))
        if self.features is not None:
            choice("features", self.features, "encoder", "decoder")
        super().__post_init__()

    @property
    def needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return ("encoder",) if "encoder" in (self.saliency, self.features) else ()

    def compare(self, tokens: ImageTokens) -> Comparison:
        worth = tokens.encoder_attention if self.saliency == "encoder" else None
        if self.features != "encoder":
            return Comparison(partial(likenesses, tokens), worth)
        features = tokens.encoder_features
        return Comparison(lambda groups: groups.cleared(cosines(groups.of(features))), worth)
