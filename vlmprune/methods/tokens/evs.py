"""Efficient Video Sampling."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.errors import warn
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.grid import Grid

ABOVE_ANY_CHANGE = 4.0  # a change is at most 2, and a grid score at least -1


@dataclass(frozen=True, kw_only=True)
class EVS(TokenMethod):
    """For video, keep the first frame, and the tokens that have changed most since the previous frame.

    Paper: Efficient Video Sampling.

    Change is the cosine distance from the token at the same place in the previous frame. Consecutive images
    with the same layout count as frames. If the first frames alone exceed `keep`, they are thinned evenly.
    With no frames to compare, it warns and keeps an even grid. It ignores the question. It follows the paper,
    and has not been compared with the authors' code.
    """

    reads_question = reads_attention = False

    def score(self, tokens: ImageTokens) -> Tensor:
        is_first = tokens.previous < 0
        if (tokens.layout.previous < 0).all():
            message = "evs found no frames to compare, so it kept an even grid; for images, use fastv"
            warn(message)
        change = 1 - torch.cosine_similarity(tokens.hidden, tokens.hidden[tokens.previous])
        # First frames are thinned evenly if they alone exceed `keep`.
        return torch.where(is_first, ABOVE_ANY_CHANGE + Grid().score(tokens), change)
