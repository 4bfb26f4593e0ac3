"""Spending the encoder by content."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from vlmprune.devices import upload
from vlmprune.methods.base import option
from vlmprune.methods.vision.base import Groups, Patches
from vlmprune.methods.vision.content import unevenness, value_range
from vlmprune.methods.vision.grouping import best_pairs, numbered, pooled
from vlmprune.methods.vision.marks import marked_blocks
from vlmprune.methods.vision.resolution import legible_mosaics
from vlmprune.methods.vision.thinning import share_of, thinned
from vlmprune.methods.vision.tiles import Tiles
from vlmprune.plan.options import choice, share

BLANK = 0.05  # a standard deviation of normalised pixels; less in a faint image
BESIDE_INK = 4.0  # the weight of a blank patch that touches a marked one, whose text it comes to carry
ROUND = 0.2  # the share of tokens that merge at a time


@dataclass(frozen=True, kw_only=True)
class Ink(Tiles):
    """Spend the encoder on what is marked: blank tiles and patches are skipped, merged or dropped."""

    sized_by, needs_tiles, drops_in_whole_images = "blank", False, True

    blank: float | str = option(0.35, "encoder tokens for each blank patch")
    resolution: str | None = option(None, "auto draws an image on fewer tiles if its print is large enough")

    def __post_init__(self) -> None:
        self._normalise(blank=share("blank", self.blank))
        if self.resolution is not None:
            choice("resolution", self.resolution, "auto")
        super().__post_init__()

    @property
    def retiles(self) -> bool:
        return self.resolution is not None

    def tiles_needed(self, tiles: Tensor) -> Tensor:
        return legible_mosaics(tiles)

    def dropped(self, pixels: Tensor, size: int) -> Tensor:
        marked = marked_blocks(pixels.flatten(0, 1), size)
        far = max_pool2d(marked.float(), 3, stride=1, padding=1) == 0
        # The margins around marks always stay, and count towards the share of blank blocks that does.
        wanted = share_of(~marked, float(self.blank)) - (~marked & ~far).sum(dim=(1, 2))
        return thinned(far, wanted.clamp(min=0)).unflatten(0, pixels.shape[:2])

    def merges_before(self, layer: int) -> bool:
        return layer == 0 and self.blank != 1

    def groups(self, patches: Patches) -> Groups | None:
        if patches.tiles.thumbnail.all():
            return None
        weights = pad(_blank_weights(patches), (patches.class_tokens, 0)).to(patches.hidden.device)
        # This is the only read: every later shape follows from these counts.
        counts = (weights > 0).sum(dim=1).cpu()
        wanted = (counts * float(self.blank)).ceil().long()
        if torch.equal(wanted, counts):
            return None
        blanks = (weights == 0).byte().argsort(dim=1, stable=True)[:, : int(counts.max())]
        own, places = weights.gather(1, blanks), blanks[..., None].expand(-1, -1, patches.hidden.shape[2])
        with torch.autocast(own.device.type, enabled=False):
            clusters = _clusters(patches.hidden.gather(1, places).float(), own, counts, wanted)
        # Each joins the first of its cluster. MPS cannot scatter the minimum of 64-bit integers.
        firsts = torch.full_like(blanks, weights.shape[1], dtype=torch.int32)
        firsts.scatter_reduce_(1, clusters, blanks.int().masked_fill(own == 0, weights.shape[1]), "amin")
        targets = torch.arange(weights.shape[1], device=weights.device).repeat(len(weights), 1)
        targets.scatter_(1, blanks, torch.where(own > 0, firsts.gather(1, clusters), blanks))
        return Groups(numbered(targets), (weights.shape[1] - counts + wanted).tolist())

    def why_idle(self) -> str:
        if self.blank == 1:
            return "blank=1.0 merges nothing, and every tile is needed"
        return "nothing is blank"


def _blank_weights(patches: Patches) -> Tensor:
    """[tiles, patches]; 0 for one that stays as it is."""
    tiles, device = patches.tiles, patches.tiles.pixels.device
    weights = torch.zeros(len(tiles.pixels), patches.side**2, device=device)
    # A thumbnail stays whole if it is all that is left of its image.
    for numbers, pixels in tiles.by_image(tiles.beside(~tiles.thumbnail)):
        limits = BLANK * value_range(pixels).clamp(max=1)
        blank = (unevenness(pixels, patches.side) <= limits[:, None, None, None]).flatten(0, 1)
        beside = max_pool2d((~blank).float(), 3, stride=1, padding=1)
        own = (blank * (1 + (BESIDE_INK - 1) * beside)).flatten(1)
        weights.index_copy_(0, upload(numbers.flatten(), device), own.to(weights.dtype))
    return weights


def _clusters(hidden: Tensor, weights: Tensor, counts: Tensor, wanted: Tensor) -> Tensor:
    """Each token's cluster, by Ward's rule. Blank patches differ by place and shade, so neighbours join.

    `counts` and `wanted` are [tiles] on the CPU: the tokens that each has, and is to have.
    """
    clusters = torch.arange(hidden.shape[1], device=hidden.device).expand(len(hidden), -1)
    while (surplus := counts - wanted).any():
        even, odd = weights[:, ::2, None], weights[:, None, 1::2]
        costs = torch.cdist(hidden[:, ::2], hidden[:, 1::2]).square_().mul_((even * odd).div_(even + odd))
        # Real pairs must come before padding even if they overflow, or the counts would be wrong.
        costs.nan_to_num_(torch.finfo(costs.dtype).max)
        costs.masked_fill_(even == 0, torch.inf).masked_fill_(odd == 0, torch.inf)
        merges = surplus.minimum((counts * ROUND).long().clamp(min=1))
        targets = best_pairs(costs, hidden.shape[1], upload(merges[:, None], costs.device))
        groups, counts = numbered(targets).masked_fill_(weights == 0, 0), counts - merges
        hidden, weights = pooled(hidden, weights, groups, int(counts.max()))
        clusters = groups.gather(1, clusters)
    return clusters
