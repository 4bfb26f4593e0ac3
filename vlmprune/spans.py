"""Where a request's images lie among its tokens, and where each image token lies in its picture.

A *column* is an index into the padded batch. A *position* counts only a row's real tokens, from the
start of its conversation, so it is the same in a batch as alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""


class Kind(IntEnum):
    TEXT = 0
    IMAGE = 1
    ANSWER = 2


@dataclass(frozen=True)
class Tile:
    """A run of image tokens: one square of patches, row by row, as the encoder saw it."""

    start: int
    tokens: int
    side: int
    place: tuple[int, int] = (0, 0)  # row and column in the mosaic of tiles
    mosaic: tuple[int, int] = (1, 1)
    thumbnail: bool = False

    def _patches(self) -> Tensor:
        # Counted from the end, as an encoder may add a class token in front (-1) or lose its first patch.
        return torch.arange(self.side**2 - self.tokens, self.side**2)

    def cells(self) -> Tensor:
        """[tokens, 2]: row and column in the grid that the whole mosaic makes."""
        patches = self._patches().clamp(min=0)
        within = torch.stack([patches // self.side, patches % self.side], dim=1)
        return within + torch.tensor(self.place) * self.side

    def boxes(self) -> Tensor:
        """[tokens, 4], as fractions of the encoder's view of the picture. A class token's box is empty."""
        corner = self.cells().flip(1)
        extent = (self._patches() >= 0)[:, None]
        size = torch.tensor(self.mosaic[::-1]) * self.side
        return torch.cat([corner / size, (corner + extent) / size], dim=1)


@dataclass(frozen=True)
class ImageSpan:
    """One picture or frame. `end` is the position after its last token and any closing marker."""

    tiles: tuple[Tile, ...]
    end: int

    def positions(self) -> list[int]:
        return [position for tile in self.tiles for position in range(tile.start, tile.start + tile.tokens)]

    def boxes(self) -> Tensor:
        return torch.cat([tile.boxes() for tile in self.tiles])

    def in_thumbnail(self) -> Tensor:
        return torch.cat([torch.full((tile.tokens,), tile.thumbnail) for tile in self.tiles])


@dataclass(frozen=True)
class SpanMap:
    """The layout of one forward call. Tensors are [batch, columns], on the CPU."""

    real: Tensor  # not padding
    prompt: Tensor  # real, and before the answer
    image: Tensor  # real, and holding image features
    positions: Tensor  # -1 for padding
    images: tuple[tuple[ImageSpan, ...], ...]  # by row

    def kinds(self) -> Tensor:
        kinds = torch.where(self.prompt, Kind.TEXT, Kind.ANSWER)
        return kinds.masked_fill_(self.image, Kind.IMAGE).to(torch.int8)


def number_tokens(present: Tensor, firsts: list[int]) -> Tensor:
    """Number each row's present tokens on from its entry in `firsts`; the others get -1."""
    return torch.where(present, present.cumsum(1) + (torch.tensor(firsts)[:, None] - 1), -1)
