"""SCOPE (arXiv:2510.24214)."""

from dataclasses import dataclass
from functools import partial

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, cosines, likenesses
from vlmprune.plan.options import choice


@dataclass(frozen=True, kw_only=True)
class SCOPE(GreedyMethod):
    """Keep salient tokens that together represent all the others.

    Paper: [SCOPE, arXiv:2510.24214](https://arxiv.org/abs/2510.24214).

    It greedily maximises how well the kept tokens cover all tokens, and weights each token's gain by the
    attention that it received in the encoder. It ignores the question.

    By default, tokens are compared after the projector, over the whole prompt. The authors' code compares
    them before the projector, renumbers positions, and gives each tile an equal quota. To do the same, set
    `features="encoder"`, `positions="compact"` and `per="tile"`.

    Args:
        saliency: `"encoder"` weights tokens by their attention in the encoder, and `"none"` skips that work.
        features: `"encoder"` compares tokens before the projector. `None` or `"decoder"` compares them after
            it.
    """

    reads_question, loop = False, "cover"

    saliency: str = "encoder"
    features: str | None = None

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
