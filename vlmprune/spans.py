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
    """What a token is. It is not an enum, because under torch.compile a tensor never equals an enum."""

    TEXT, IMAGE, ANSWER = range(3)


@dataclass(frozen=True)
class Tile:
    """A run of image tokens that form a grid, row by row, as `Family.pictures` describes it.

    Its tokens have the config's `image_token_id` or `video_token_id`. The *mosaic* is the grid of tiles into
    which an image is split.

    Args:
        rows: The rows of tokens in the grid.
        columns: The columns of tokens in the grid.
        before: The tokens before the grid that show no pixels, such as a class token. It is -1 if the model
            discards the first patch.
        row_end: The newline tokens after each row.
        after: The tokens after the grid that show no pixels.
        place: The tile's row and column in the mosaic.
        mosaic: The rows and columns of tiles in the mosaic. The default is an image of one tile.
        thumbnail: Whether this is the small copy of a whole image that accompanies its mosaic.
        area: The left, top, right and bottom of what the mosaic covers, as fractions of `Family.view`.
        source: For a grid that is cropped from the middle of several encoded tiles, as in LLaVA-NeXT: the
            rows and columns of those tiles, and then the rows and columns of patches in the crop. `None`
            means that the tile is encoded by itself.
        start: The position of its first token. Leave it unset, as vlmprune fills it in.
    """

    rows: int
    columns: int
    _: KW_ONLY
    before: int = 0
    row_end: int = 0
    after: int = 0
    place: tuple[int, int] = (0, 0)
    mosaic: tuple[int, int] = (1, 1)
    thumbnail: bool = False
    area: Box = (0.0, 0.0, 1.0, 1.0)
    source: tuple[int, int, int, int] | None = None
    start: int = 0

    @property
    def tokens(self) -> int:
        return self.before + self.rows * (self.columns + self.row_end) + self.after

    @property
    def squares(self) -> int:
        """The number of the encoder's square inputs that it comes from."""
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
