"""Our own vision method, which saves the encoder's work on blank areas."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from vlmprune.devices import upload
from vlmprune.methods.vision.base import Groups, Patches
from vlmprune.methods.vision.content import unevenness, value_range
from vlmprune.methods.vision.grouping import best_pairs, numbered, pooled
from vlmprune.methods.vision.marks import marked_blocks
from vlmprune.methods.vision.resolution import legible_mosaics
from vlmprune.methods.vision.thinning import share_of, thinned
from vlmprune.methods.vision.tiles import Tiles
from vlmprune.plan.options import choice, share

BLANK = 0.05  # a standard deviation of normalised pixels; less in a faint image
BESIDE_INK = 4.0  # the weight of a blank patch beside a non-blank one, whose text the encoder stores in it
ROUND = 0.2  # the share of tokens that merge at a time


@dataclass(frozen=True, kw_only=True)
class Ink(Tiles):
    """Skip, merge or drop the blank parts of an image, so that the encoder works mostly on its content.

    The saving depends on the image, and a full page of small text saves little. This method is our own.

    **In a tiled encoder** it skips tiles as `tiles` does, and then merges blank patches before the first
    layer. They are merged and not dropped, because an encoder can store the text that it has read in them.

    **In a variable-resolution encoder** it drops each block (the pixels of one token) that is blank and has
    only blank neighbours. Unlike `pixelprune`, this also works on scans, where no two blocks are equal.
    `photo_tiles` has no effect there.

    - Pixels are averaged in cells of 4 by 4. A block has content if four cells differ from its mean by 4% of
      the image's range (or by more on grainy paper), or if one cell differs by 25%. Dust and shading count as
      blank, **and so does a very faint grid line**.
    - The margins around content count towards `blank`, and evenly spaced blocks make up the rest.
    - A photograph loses only areas that are perfectly flat, such as a border. Faint text on very noisy paper
      can be mistaken for a photograph.

    **With `resolution="auto"`** it measures the printed text, and redraws the image on the fewest tiles that
    leave small lines 5 pixels high and dense strokes 7 pixels apart. An image keeps its thumbnail and at
    least two tiles. Photographs are not redrawn, and text that is turned on its side is not measured. The
    smaller image takes the upper left tiles of the prompt, and the others are skipped, so this works only on
    models whose prompts name each tile's place. Reports and overlays still show where each token came from.
    **Do not use it if the answer gives positions**: granite-docling then places its boxes too high on the
    page, and can omit a sentence.

    Args:
        blank: The share of blank patches that the encoder still works on. At 1.0, none is merged or dropped.
        resolution: `"auto"` redraws an image on fewer tiles if its text is large enough. `None` keeps the
            processor's resolution.

    Example:
        ```python
        prune(model, "ink", blank=0.2, photo_tiles=0.25)
        ```
    """

    sized_by, needs_tiles, drops_in_whole_images = "blank", False, True

    blank: float | str = 0.35
    resolution: str | None = None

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
