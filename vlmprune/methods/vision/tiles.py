"""Leaving tiles unencoded."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.vision.base import TileBatch, VisionMethod
from vlmprune.methods.vision.content import brightness, fine_detail, holds_print, is_marked
from vlmprune.options import share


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
        for image in tiles.by_image():
            if (thumbnail := tiles.thumbnail[image]).any():
                skipped[image][~thumbnail] = self._needless(tiles.pixels[image][~thumbnail]).cpu()
        return skipped

    def _needless(self, tiles: Tensor) -> Tensor:
        blank, grey = ~is_marked(tiles), brightness(tiles)
        if blank.all() or holds_print(grey):
            return blank
        rank = fine_detail(grey).mean(dim=1).argsort(descending=True, stable=True).argsort()
        return blank | (rank >= round(float(self.photo_tiles) * len(tiles)))

    def why_idle(self) -> str:
        return "no tile is blank, or one that a photograph's thumbnail can stand in for"
