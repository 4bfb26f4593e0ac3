"""MMTok (arXiv:2508.18264)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.greedy import as_scores, cosines, cover
from vlmprune.options import share

IMAGE_TEMPERATURE, IMAGE_WEIGHT = 0.2, 0.5


@dataclass(frozen=True, kw_only=True)
class MMTok(TokenMethod):
    """Keep the tokens that best cover both the question's words and the image (arXiv:2508.18264)."""

    reads_question = True

    text_temperature: float = option(0.02, "how widely a word spreads over tokens")

    def __post_init__(self) -> None:
        self._normalise(text_temperature=share("text_temperature", self.text_temperature))
        super().__post_init__()

    @property
    def reads_encoder(self) -> bool:
        return True

    def score(self, tokens: ImageTokens) -> Tensor:
        assert tokens._features is not None
        words = (cosines(tokens.question, tokens.hidden) / self.text_temperature).softmax(dim=1)
        image = cosines(tokens._features).div_(IMAGE_TEMPERATURE).exp_()
        image *= IMAGE_WEIGHT / len(tokens) / image.sum(dim=1, keepdim=True)
        stands_in = torch.cat([words / max(1, len(tokens.question)), image])
        return as_scores(cover(stands_in, None, tokens.count), tokens.hidden)
