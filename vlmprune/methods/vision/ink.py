"""Spending the encoder by content."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from vlmprune.methods.base import option
from vlmprune.methods.vision.base import Patches
from vlmprune.methods.vision.content import unevenness
from vlmprune.methods.vision.grouping import best_pairs, numbered, pooled
from vlmprune.methods.vision.tiles import Tiles
from vlmprune.options import share

BLANK = 0.05  # a standard deviation of normalised pixels; less in a faint image
BESIDE_INK = 4.0  # the weight of a blank patch that touches a marked one, whose text it comes to carry
ROUND = 0.2  # the share of tokens that merge at a time


@dataclass(frozen=True, kw_only=True)
class Ink(Tiles):
    """As tiles, and blank patches share tokens in the encoder, so that its work goes to what is marked."""

    sized_by, needs_tiles = "blank", False

    blank: float | str = option(0.35, "encoder tokens for each blank patch")

    def __post_init__(self) -> None:
        self._normalise(blank=share("blank", self.blank))
        super().__post_init__()

    def merges_before(self, layer: int) -> bool:
        return layer == 0 and self.blank != 1

    def groups(self, patches: Patches) -> Tensor | None:
        weights = pad(_blank_weights(patches), (patches.class_tokens, 0)).to(patches.hidden.device)
        counts = (weights > 0).sum(dim=1, keepdim=True)
        wanted = (counts * float(self.blank)).ceil().long()
        if torch.equal(wanted, counts):
            return None
        blanks = (weights == 0).byte().argsort(dim=1, stable=True)[:, : int(counts.max())]
        hidden = patches.hidden.gather(1, blanks[..., None].expand(-1, -1, patches.hidden.shape[2]))
        own = weights.gather(1, blanks)
        with torch.autocast(hidden.device.type, enabled=False):
            clusters = _clusters(hidden.float(), own, wanted)
        # Each joins the first of its cluster.
        firsts = torch.full_like(blanks, weights.shape[1])
        firsts.scatter_reduce_(1, clusters, blanks.masked_fill(own == 0, weights.shape[1]), "amin")
        targets = torch.arange(weights.shape[1], device=weights.device).repeat(len(weights), 1)
        return numbered(targets.scatter_(1, blanks, torch.where(own > 0, firsts.gather(1, clusters), blanks)))

    def why_idle(self) -> str:
        return "blank=1.0 merges nothing, and every tile is needed" if self.blank == 1 else "nothing is blank"


def _blank_weights(patches: Patches) -> Tensor:
    """[tiles, patches]; 0 for one that stays as it is."""
    tiles, parts = patches.tiles, []
    for image in tiles.by_image():
        pixels = tiles.pixels[image]
        blank = unevenness(pixels, patches.side) <= BLANK * (pixels.max() - pixels.min()).clamp(max=1)
        if tiles.thumbnail[image].all():  # it is all that is left of the image
            blank = torch.zeros_like(blank)
        beside = max_pool2d((~blank).float(), 3, stride=1, padding=1)
        parts.append((blank * (1 + (BESIDE_INK - 1) * beside)).flatten(1))
    return torch.cat(parts)


def _clusters(hidden: Tensor, weights: Tensor, wanted: Tensor) -> Tensor:
    """Each token's cluster, by Ward's rule. Blank patches differ by place and shade, so neighbours join."""
    clusters = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
    while (surplus := (counts := (weights > 0).sum(dim=1, keepdim=True)) - wanted).any():
        even, odd = weights[:, ::2, None], weights[:, None, 1::2]
        costs = torch.cdist(hidden[:, ::2], hidden[:, 1::2]).square_() * (even * odd / (even + odd))
        costs.masked_fill_((even == 0) | (odd == 0), torch.inf)
        merges = surplus.minimum((counts * ROUND).long().clamp(min=1))
        groups = numbered(best_pairs(costs, hidden.shape[1], merges)).masked_fill_(weights == 0, 0)
        (hidden, weights), clusters = pooled(hidden, weights, groups), groups.gather(1, clusters)
    return clusters
