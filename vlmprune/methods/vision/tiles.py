"""Leaving tiles unencoded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.vision.base import TileBatch, VisionMethod
from vlmprune.methods.vision.content import brightness, fine_detail, holds_print, is_marked
from vlmprune.plan.options import share


@dataclass(frozen=True, kw_only=True)
class Tiles(VisionMethod):
    """Skip the tiles that are blank, and those of a photograph, whose thumbnail is usually enough.

    The tokens of a skipped tile never reach the decoder. A tile is blank if nothing in it stands out by 7% of
    the image's range of values. An image that holds printed text keeps every tile that is not blank.

    Printed text is recognised from the pixels, as strokes on a plain background or a few very sharp ones. A
    small amount of text in or beside a photograph can be missed, and the model then reads it from the
    thumbnail alone. `photo_tiles=1.0` prevents that.

    It needs a model whose processor makes tiles and a thumbnail. This method is our own.

    Args:
        photo_tiles: The share of a photograph's tiles to encode, starting with the most detailed. At 0, only
            its thumbnail is encoded.
    """

    sized_by, needs_tiles = "photo_tiles", True

    photo_tiles: float | str = 0.0

    def __post_init__(self) -> None:
        self._normalise(photo_tiles=share("photo_tiles", self.photo_tiles, allow_zero=True))

    def skipped(self, tiles: TileBatch) -> Tensor:
        skipped = torch.zeros_like(tiles.thumbnail)
        blocks = [
            (numbers.flatten(), self._needless(pixels).flatten())
            for numbers, pixels in tiles.by_image(tiles.beside(tiles.thumbnail) & ~tiles.thumbnail)
        ]
        if blocks:
            numbers, needless = (torch.cat(parts) for parts in zip(*blocks, strict=True))
            skipped[numbers] = needless.cpu()
        return skipped

    def _needless(self, pixels: Tensor) -> Tensor:
        """[images, tiles]"""
        blank, wanted = ~is_marked(pixels), round(float(self.photo_tiles) * pixels.shape[1])
        # Only on a CPU is it free to ask whether all are blank.
        if wanted == pixels.shape[1] or (pixels.is_cpu and blank.all()):
            return blank
        grey = brightness(pixels)
        detail = fine_detail(grey)
        rank = detail.mean(dim=2).argsort(dim=1, descending=True, stable=True).argsort(dim=1)
        return blank | ((rank >= wanted) & ~holds_print(grey, detail)[:, None])

    def why_idle(self) -> str:
        return "no tile is blank, or one that a photograph's thumbnail can stand in for"
