"""DivPrune (arXiv:2503.02175)."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import as_scores, cosines


@dataclass(frozen=True, kw_only=True)
class DivPrune(TokenMethod):
    """Keep the tokens that are least like one another (arXiv:2503.02175)."""

    reads_question = False

    def score(self, tokens: ImageTokens) -> Tensor:
        likeness = cosines(tokens.hidden).cpu().numpy()
        np.fill_diagonal(likeness, -np.inf)
        chosen = [int(likeness.max(axis=1).argmin())]
        np.fill_diagonal(likeness, np.inf)  # so that none is chosen twice
        nearest = likeness[chosen[0]].copy()
        while len(chosen) < tokens.count:
            chosen.append(int(nearest.argmin()))
            np.maximum(nearest, likeness[chosen[-1]], out=nearest)
        return as_scores(chosen, tokens.hidden)
