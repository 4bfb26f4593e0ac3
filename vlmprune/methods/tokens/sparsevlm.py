"""SparseVLM (arXiv:2410.04417)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.tokens.base import Cut, ImageTokens
from vlmprune.methods.tokens.lazy import BLOCK_NUMBERS, States
from vlmprune.methods.tokens.merging import group_means, survivors_with
from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.plan.options import Amount, amount, choice

CUTS, DEPTH, HEADS_READ = (3, 7, 16), 32, 14 / 32  # as published, for a decoder of 32 layers and 32 heads
PAIRS_AT_A_TIME = BLOCK_NUMBERS // 32  # of a word and an image token, in each head


@dataclass(frozen=True, kw_only=True)
class SparseVLM(ProgressiveMethod):
    """Drop tokens at three depths by the attention of the relevant words, and merge some of the rest.

    Paper: [SparseVLM, arXiv:2410.04417](https://arxiv.org/abs/2410.04417).

    In a decoder of 32 layers the cuts come before layers 3, 7 and 16, and other depths are scaled to match.
    At each cut, the best 30% of the dropped tokens are clustered, and about every ten of them become one new
    token. `keep` is what the last cut leaves, including the new tokens.

    It differs from the authors' code in these ways:

    - Their code has fixed counts, which average more tokens than their names "192", "128" and "64" say. The
      files `configs/sparsevlm-*.yaml` have those counts.
    - They append the new tokens after the kept ones. Here a new token takes the place of its cluster's
      centre, and at most half of the kept tokens are new.
    - They break ties with noise, and here the earlier token wins.

    Args:
        k: The layer before which the first cut is made. `None` means after 3/32 of the layers.
        variant: `"v1"` is described above. `"v2"` makes no new tokens, corrects attention for RoPE, and reads
            only 14 of every 32 heads.
        first: The tokens that the first cut leaves. `None` makes each cut keep the same share.
        second: The tokens that the second cut leaves. `None` makes each cut keep the same share.
    """

    needs = ("keys",)

    k: int | None = None
    keep: Amount | None = 0.2
    variant: str = "v1"
    first: Amount | None = None
    second: Amount | None = None

    def __post_init__(self) -> None:
        given = {x: amount(x, value) for x in ("first", "second") if (value := getattr(self, x)) is not None}
        self._normalise(variant=choice("variant", self.variant, "v1", "v2"), **given)
        super().__post_init__()

    def cuts(self, layers: int) -> tuple[int, ...]:
        if self.k is None:
            return tuple(sorted({max(1, round(x * layers / DEPTH)) for x in CUTS}))
        return tuple(
            sorted({self.k + max(0, layers - self.k) * (x - CUTS[0]) // (DEPTH - CUTS[0]) for x in CUTS})
        )

    def passing(self, cut: Cut) -> int:
        if cut.is_last or (given := (self.first, self.second)[cut.number]) is None:
            return super().passing(cut)
        return max(
            self.survivors(cut.total), given if isinstance(given, int) else round(cut.total * float(given))
        )

    @property
    def merges(self) -> bool:
        return self.variant == "v1"

    def score(self, tokens: ImageTokens) -> Tensor:
        attention = self._attention_of_raters(tokens)
        if not self.merges:
            return attention
        made = _made(len(tokens), tokens.count)
        order, best = attention.argsort(descending=True, stable=True), tokens.count - made
        pool = order[best : best + _recycled(len(tokens) - best)]
        centres, groups = _density_peaks(tokens.states.at(tokens.states.places[pool]), made)
        tokens.shared.update(pool=pool, centres=pool[centres], groups=groups)
        scores = -order.argsort().float()
        return scores.index_fill_(0, pool[centres], 0.5 - best) + attention.sum() * 0  # which passes a NaN on

    def merge_dropped(self, tokens: ImageTokens, kept: Tensor) -> Tensor:
        """Each group's mean takes the place of its centre."""
        states, centres = tokens.states, tokens.shared["centres"]
        pool = States(states.source, states.places[tokens.shared["pool"]])
        return survivors_with(states, kept, centres, group_means(pool, tokens.shared["groups"], len(centres)))

    def _attention_of_raters(self, tokens: ImageTokens) -> Tensor:
        assert tokens.attention is not None
        if not (words := len(tokens.question)):
            return tokens.attention
        raters, size = _raters(tokens), max(1, PAIRS_AT_A_TIME // len(tokens))
        by_head = torch.zeros_like(tokens.attention)
        for own in (slice(start, start + size) for start in range(0, words, size)):
            weights = tokens.question_attention(own)
            if self.variant == "v2":
                weights = weights / (tokens.question_rope[own] @ tokens.rope.T)
            by_head = by_head + (weights * raters[own, None]).sum(dim=1)
        if self.variant == "v2":
            most = by_head.sum(dim=1).argsort(descending=True, stable=True)
            by_head = by_head[most[: max(1, round(len(by_head) * HEADS_READ))]]
        # Text that comes before the image gives it no attention.
        return torch.where(by_head.any(), by_head.mean(dim=0), tokens.attention)


def _raters(tokens: ImageTokens) -> Tensor:
    """[T]: marks the words that draw more than an equal share of the image, or all words if none does."""
    images, words = tokens.image_embeddings, tokens.question
    with torch.autocast(words.device.type, enabled=False):
        drawn = torch.stack([(x @ words.T).softmax(dim=1).sum(dim=0) for x in images.blocks()]).sum(dim=0)
    raters = drawn > len(images.places) / len(words)
    return raters | ~raters.any()


def _recycled(dropped: int) -> int:
    return 3 * dropped // 10 + 1


def _made(present: int, count: int) -> int:
    """How many of the `count` survivors are new tokens: one for every ten recycled, and at most half."""
    made = 0
    while made < min(count // 2, _recycled(present - count + made) // 10 + 1):
        made += 1
    return made


def _density_peaks(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` centres, and each point's group. Of equally dense points, the earlier is the denser."""
    numbers = torch.arange(len(points), device=points.device)
    if not count:
        return numbers[:0], torch.zeros_like(numbers)
    distances = torch.cdist(points, points).fill_diagonal_(0).div_(points.shape[1] ** 0.5)
    # As a logarithm, since the density itself underflows on large activations.
    density = -distances.topk(count, dim=1, largest=False).values.square().mean(dim=1)
    ranks = density.argsort(descending=True, stable=True).argsort()
    gaps = torch.where(ranks < ranks[:, None], distances, distances.max()).amin(dim=1)
    centres = (density + gaps.log()).argsort(descending=True, stable=True)[:count]
    return centres, distances[:, centres].argmin(dim=1).index_copy_(0, centres, numbers[:count])
