"""DART (arXiv:2502.11494)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import K_HELP, ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import cosines
from vlmprune.plan.options import whole_number


@dataclass(frozen=True, kw_only=True)
class DART(TokenMethod):
    """Keep a few pivot tokens, and those that duplicate them least (arXiv:2502.11494)."""

    reads_question, needs = True, ("keys",)

    k: int = option(2, K_HELP)
    image_pivots: int = option(4, "the image tokens with the largest keys, which stay")
    text_pivots: int = option(4, "the question's tokens with the largest keys")

    def __post_init__(self) -> None:
        self._normalise(
            image_pivots=whole_number("image_pivots", self.image_pivots, least=1),
            text_pivots=whole_number("text_pivots", self.text_pivots),
        )
        super().__post_init__()
        if not self.k:
            raise OptionError("dart reads the keys of layer k-1, so k must be 1 or more")

    def score(self, tokens: ImageTokens) -> Tensor:
        states, own = tokens.states, _heaviest(tokens.keys, min(self.image_pivots, tokens.count))
        words = tokens.question_hidden[_heaviest(tokens.question_keys, self.text_pivots)]
        pivots = tokens.final_norm(torch.cat([states.at(states.places[own]), words]))
        likeness = torch.cat([cosines(pivots, tokens.final_norm(block)) for block in states.blocks()], dim=1)
        kept = torch.zeros_like(likeness[0], dtype=torch.bool).index_fill_(0, own, True)
        each, extra = divmod(tokens.count - len(own), len(pivots))
        for number, row in enumerate(likeness):
            unlike = row.masked_fill(kept, torch.inf).argsort(stable=True)
            kept.index_fill_(0, unlike[: each + (number < extra)], True)
        return kept + likeness.sum() * 0  # which passes a NaN on


def _heaviest(keys: Tensor, count: int) -> Tensor:
    weights: Tensor = torch.linalg.vector_norm(keys, ord=1, dim=(1, 2), dtype=torch.float32)
    return weights.argsort(descending=True, stable=True)[:count]
