"""VidCom2 (arXiv:2505.14454)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlmprune.devices import upload
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.lazy import States
from vlmprune.methods.tokens.merging import group_means

WIDTHS = (1 / 8, 1 / 4, 1 / 2, 1.0, 2.0)  # of the Gaussians that measure likeness
TEMPERATURE = 0.01


@dataclass(frozen=True, kw_only=True)
class VidCom2(TokenMethod):
    """For video, keep the most unusual tokens of each frame, and more of them in unusual frames.

    Paper: [VidCom2, arXiv:2505.14454](https://arxiv.org/abs/2505.14454).

    A token is unusual if it is far from both the mean of its frame and the mean of the video. It ignores the
    question.

    The authors' code rounds each frame's count, so its total drifts. Here `keep` is met exactly, and the
    counts equal theirs whenever theirs add up to it.
    """

    reads_question = reads_attention = False

    def score(self, tokens: ImageTokens) -> Tensor:
        device, everyone = tokens.states.source.device, torch.arange(len(tokens))
        _, frames, sizes = tokens.layout.image.unique_consecutive(return_inverse=True, return_counts=True)
        ranks = everyone - (sizes.cumsum(dim=0) - sizes)[frames]
        frames, sizes, ranks = (upload(x, device) for x in (frames, sizes, ranks))
        points = States(_steady_directions(tokens.states), upload(everyone, device))
        centre, centres = points.source.mean(dim=0), group_means(points, frames, len(sizes))
        blocks = zip(points.blocks(), frames.split(points.block_rows), strict=True)
        squares = torch.cat(
            [
                torch.stack([(x - to).square().sum(dim=1) for to in (centre, centres[own])])
                for x, own in blocks
            ],
            dim=1,
        )
        to_video, to_frame = (squares[..., None] / upload(-2 * torch.tensor(WIDTHS), device)).exp().sum(dim=2)

        usual = to_video.new_zeros(len(sizes)).index_add_(0, frames, to_video) / sizes
        weights = 1 + (-usual / TEMPERATURE).softmax(dim=0) - 1 / len(sizes)
        quotas = sizes * (weights * tokens.count / len(tokens)).clamp(max=1)
        order = (to_video + to_frame).argsort(stable=True)
        order = order[frames[order].argsort(stable=True)]
        # This ranking gives every frame one token first, and then its rounded quota, if those add up.
        shares = torch.where(ranks > 0, -(ranks + 0.5) / quotas[frames], quotas[frames])
        return torch.empty_like(shares).scatter_(0, order, shares)


def _steady_directions(states: States) -> Tensor:
    """The half of the channels that varies least, at length 1."""
    mean = torch.stack([x.sum(dim=0) for x in states.blocks()]).sum(dim=0) / len(states.places)
    spread = torch.stack([x.sub_(mean).square_().sum(dim=0) for x in states.blocks()]).sum(dim=0)
    channels = spread.argsort(stable=True)[: max(1, len(spread) // 2)]
    points = mean.new_empty(len(states.places), len(channels))
    for block, into in zip(states.blocks(), points.split(states.block_rows), strict=True):
        into.copy_(normalize(block[:, channels], dim=1))
    return points
