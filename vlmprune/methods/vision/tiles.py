"""Leaving tiles unencoded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.vision.base import TileBatch, VisionMethod
from vlmprune.methods.vision.content import brightness, fine_detail, holds_print, is_marked
from vlmprune.plan.options import share


@dataclass(frozen=True, kw_only=True)
class Tiles(VisionMethod):
    """Do not encode blank tiles, nor those of a photograph, for which the thumbnail will do."""

    sized_by, needs_tiles = "photo_tiles", True

    photo_tiles: float | str = option(
        0.0, "the share of a photograph's tiles to encode, the most detailed first"
    )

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
