"""Where a request's images lie among its tokens, and where each image token lies in its image.

A *column* is an index into the padded batch. A *position* counts only a row's real tokens, from the
start of its conversation, so it is the same in a batch as alone.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

Box = tuple[float, float, float, float]
"""Left, top, right, bottom."""
View = Callable[[Any, int, int, bool], Box]
"""What a model sees of an image, from the processor, the width, the height and whether it is a frame."""


class Kind:
    """Not an enum: under torch.compile, a tensor compared with one is simply False."""

    TEXT, IMAGE, ANSWER = range(3)


@dataclass(frozen=True)
class Tile:
    """A run of image tokens: a grid, row by row, with any tokens around it that show nothing."""

    rows: int
    columns: int
    _: KW_ONLY
    before: int = 0  # such as a class token; -1 where the first patch is lost
    row_end: int = 0  # newline tokens after each row
    after: int = 0
    place: tuple[int, int] = (0, 0)  # row and column in the mosaic of tiles
    mosaic: tuple[int, int] = (1, 1)
    thumbnail: bool = False
    area: Box = (0.0, 0.0, 1.0, 1.0)  # what the whole mosaic covers, as fractions of the family's view
    # If it is cut from the middle of several encoded tiles: those, down and across, and the patches cut.
    source: tuple[int, int, int, int] | None = None
    start: int = 0  # set when the tile is found in a prompt

    @property
    def tokens(self) -> int:
        return self.before + self.rows * (self.columns + self.row_end) + self.after

    @property
    def squares(self) -> int:
        """The encoder's inputs that it comes from."""
        return 1 if self.source is None else self.source[0] * self.source[1]

    def _grid(self) -> tuple[Tensor, Tensor]:
        """Each token's row and column, and whether it shows that cell or only stands beside it."""
        line = max(1, self.columns + self.row_end)  # a thin strip can lose every row or column to unpadding
        numbers = torch.arange(self.tokens) - self.before
        within = numbers.clamp(0, max(0, self.rows * line - 1))
        cells = torch.stack([within // line, within % line], dim=1)
        shows = (numbers == within) & (cells[:, 1] < self.columns)
        return cells + torch.tensor([self.place[0] * self.rows, self.place[1] * self.columns]), shows

    def cells(self) -> Tensor:
        """[tokens, 2]: row and column in the grid that the whole mosaic makes."""
        return self._grid()[0]

    def square_numbers(self) -> Tensor:
        """[tokens]: which of its `squares` each comes from. A newline goes with the token before it."""
        if self.source is None or not self.rows * self.columns:
            return torch.zeros(self.tokens, dtype=torch.long)
        squares, cut = torch.tensor(self.source).view(2, 2)
        own, side = torch.tensor([self.rows, self.columns]), (-(-cut // squares)).max()
        cells = (self.cells() - own * torch.tensor(self.place)).minimum(own - 1)
        down, across = ((cells * cut // own + (squares * side - cut) // 2) // side).unbind(dim=1)
        return down * squares[1] + across

    def boxes(self) -> Tensor:
        """[tokens, 4], as fractions of the family's view of the image. A newline's box is empty."""
        cells, shows = self._grid()
        left, top, right, bottom = self.area
        across, down = max(1, self.mosaic[1] * self.columns), max(1, self.mosaic[0] * self.rows)
        size = [(right - left) / across, (bottom - top) / down]
        corners = torch.cat([cells.flip(1), cells.flip(1) + shows[:, None]], dim=1)
        return corners * torch.tensor(size * 2) + torch.tensor([left, top] * 2)


@dataclass(frozen=True)
class ImageSpan:
    """One image or frame. `end` is the position after its last token and any closing marker."""

    tiles: tuple[Tile, ...]
    end: int
    frame: int | None = None  # its number in its video

    @property
    def start(self) -> int:
        return self.tiles[0].start

    @property
    def tokens(self) -> int:
        return sum(tile.tokens for tile in self.tiles)

    def moved(self, offset: int) -> ImageSpan:
        tiles = tuple(replace(tile, start=tile.start + offset) for tile in self.tiles)
        return ImageSpan(tiles, self.end + offset, self.frame)

    def follows(self, other: ImageSpan) -> bool:
        """Whether this is the next frame. Images of one layout count, as video may come that way."""
        if self.frame is not None or other.frame is not None:
            return bool(self.frame)
        return [replace(x, start=0) for x in self.tiles] == [replace(x, start=0) for x in other.tiles]

    def positions(self) -> list[int]:
        return [position for tile in self.tiles for position in range(tile.start, tile.start + tile.tokens)]

    def boxes(self) -> Tensor:
        return torch.cat([tile.boxes() for tile in self.tiles])

    def in_thumbnail(self) -> Tensor:
        return torch.cat([torch.full((tile.tokens,), tile.thumbnail) for tile in self.tiles])


def tile_numbers(images: Sequence[ImageSpan], has_tiles: bool) -> Tensor:
    """For each of their tokens: which of the encoder's inputs it comes from, a tile or else a whole image."""
    if not has_tiles:
        return torch.cat([torch.full((image.tokens,), i) for i, image in enumerate(images)])
    tiles = [tile for image in images for tile in image.tiles]
    firsts = accumulate((tile.squares for tile in tiles), initial=0)
    return torch.cat([tile.square_numbers() + first for tile, first in zip(tiles, firsts, strict=False)])


Located = tuple[tuple[ImageSpan, ...], ...]
"""Images, by row."""


@dataclass(frozen=True)
class SpanMap:
    """The layout of one forward call. Tensors are [batch, columns], on the CPU."""

    real: Tensor  # not padding
    prompt: Tensor  # real, and before the answer
    image: Tensor  # real, and holding image features
    positions: Tensor  # -1 for padding
    images: Located
    labelled: Tensor | None = None  # the answers, where the caller has said which they are

    @cached_property
    def prompt_images(self) -> Tensor:
        """The image tokens that a method may drop: those of an answer stay."""
        return self.image & self.prompt

    @cached_property
    def kinds(self) -> Tensor:
        kinds = torch.where(self.prompt, Kind.TEXT, Kind.ANSWER)
        return kinds.masked_fill_(self.image, Kind.IMAGE).to(torch.int8)


def number_tokens(present: Tensor, firsts: list[int]) -> Tensor:
    """Number each row's present tokens on from its entry in `firsts`; the others get -1."""
    return torch.where(present, present.cumsum(1) + (torch.tensor(firsts)[:, None] - 1), -1)
