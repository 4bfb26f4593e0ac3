"""MMTok (arXiv:2508.18264)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, cosines
from vlmprune.methods.tokens.groups import Groups
from vlmprune.plan.options import share

IMAGE_TEMPERATURE, IMAGE_WEIGHT = 0.2, 0.5


@dataclass(frozen=True, kw_only=True)
class MMTok(GreedyMethod):
    """Keep the tokens that best cover both the words of the question and the image.

    Paper: [MMTok, arXiv:2508.18264](https://arxiv.org/abs/2508.18264).

    It greedily maximises the coverage of the question's embeddings and of the encoder's features. With
    `group`, each group covers the question by itself.

    The authors' code covers only the keywords of the question, whereas this covers all the text after the
    image, including the chat template and stop words. Their code also renumbers positions, as
    `positions="compact"` does.

    Args:
        text_temperature: The temperature of the softmax that spreads each word over the image tokens. A lower
            value ties each word to fewer tokens.
    """

    reads_question, loop = True, "cover"
    needs = ("encoder",)

    text_temperature: float = 0.02

    def __post_init__(self) -> None:
        self._normalise(text_temperature=share("text_temperature", self.text_temperature))
        super().__post_init__()

    def compare(self, tokens: ImageTokens) -> Comparison:
        features = tokens.encoder_features
        words = (cosines(tokens.question, tokens.hidden) / self.text_temperature).softmax(dim=1)
        words /= max(1, len(words))

        def pairs(groups: Groups) -> Tensor:
            image = groups.cleared(cosines(groups.of(features)).div_(IMAGE_TEMPERATURE).exp_())
            # Only a row of padding sums to less than 1, as each token is like itself.
            image *= IMAGE_WEIGHT / len(tokens) / image.sum(dim=2, keepdim=True).clamp_(min=1)
            return torch.cat([groups.of(words.T).mT, image], dim=1).contiguous()

        return Comparison(pairs)
