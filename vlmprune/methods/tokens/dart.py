"""DART (arXiv:2502.11494)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import cosines
from vlmprune.plan.options import whole_number


@dataclass(frozen=True, kw_only=True)
class DART(TokenMethod):
    """Keep a few pivot tokens, and the tokens that duplicate them least.

    Paper: [DART, arXiv:2502.11494](https://arxiv.org/abs/2502.11494).

    The pivots are the image tokens and the question's tokens whose keys are largest in layer `k - 1`, so `k`
    must be 1 or more. Each pivot in turn selects the image tokens that are least like it.

    The authors' code keeps four more tokens than it is asked to, and its pivots take turns in the order of a
    hash set. Here `keep` is met exactly, and the image pivots go first, in order of the size of their keys.

    Args:
        image_pivots: The number of image tokens that are pivots. These are always kept.
        text_pivots: The number of the question's tokens that are pivots.
    """

    reads_question, needs = True, ("keys",)

    k: int = 2
    image_pivots: int = 4
    text_pivots: int = 4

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
