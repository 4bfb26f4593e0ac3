"""The interface of a vision method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.methods.base import Method

BLOCK_VALUES = 2**25  # pixel values that an accelerator examines at a time


@dataclass(frozen=True)
class TileBatch:
    """The encoder's batch: tiles, thumbnails, frames and whole images. All but pixels are on the CPU."""

    pixels: Tensor  # [tiles, channels, height, width]
    image: Tensor  # [tiles]: which image each belongs to
    thumbnail: Tensor  # [tiles]

    def only(self, chosen: Tensor) -> TileBatch:
        if chosen.all():
            return self
        return TileBatch(self._pixels_at(chosen.nonzero()[:, 0]), self.image[chosen], self.thumbnail[chosen])

    def beside(self, marks: Tensor) -> Tensor:
        """[tiles]: whether any tile of the same image is marked."""
        return torch.isin(self.image, self.image[marks])

    def by_image(self, chosen: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """The chosen tiles in blocks of whole images: their numbers, [images, tiles], and their pixels.

        An accelerator gets many images of one tile count together. A CPU gets one, which suits its cache.
        """
        numbers, by_count = chosen.nonzero()[:, 0], defaultdict(list)
        for own in numbers.split(self.image[numbers].unique_consecutive(return_counts=True)[1].tolist()):
            by_count[len(own)].append(own)
        for count, images in by_count.items():
            size = 1 if self.pixels.is_cpu else max(1, BLOCK_VALUES // count // self.pixels.shape[1:].numel())
            for block in torch.stack(images).split(size):
                yield block, self._pixels_at(block.flatten()).unflatten(0, block.shape)

    def _pixels_at(self, numbers: Tensor) -> Tensor:
        """`numbers` ascend, and a run of them needs no copy."""
        if len(numbers) and numbers[-1] - numbers[0] + 1 == len(numbers):
            return self.pixels.narrow(0, int(numbers[0]), len(numbers))
        return self.pixels.index_select(0, upload(numbers, self.pixels.device))


@dataclass(frozen=True)
class Patches:
    """The tokens of the encoded tiles, as they are about to enter a layer."""

    tiles: TileBatch
    layer: int
    layers: int
    side: int  # in patches
    class_tokens: int  # they come first, and must stay alone
    hidden: Tensor  # [tiles, tokens, width]
    keys: Tensor | None  # [tiles, tokens, dim]: the layer before's, averaged over heads, where `reads_keys`


@dataclass(frozen=True)
class Groups:
    """How tokens merge. The counts are given because reading them from `index` would wait for the device."""

    index: Tensor  # [tiles, tokens]: the new token that each becomes part of, numbered from 0 with no gap
    counts: list[int]  # by tile: its new tokens


@dataclass(frozen=True, kw_only=True)
class VisionMethod(Method, ABC):
    """The base class of vision methods, which reduce the work of the image encoder.

    Vision methods work on the stock processor's output and ignore the question. They need the pixels, so they
    refuse image features that were encoded in advance. Which a model takes depends on its encoder:

    - A *tiled* encoder takes a batch of equal squares. It takes `ink`, `pixelprune` and `tome`, and also
      `tiles` if the processor splits an image into tiles and a thumbnail.
    - A *variable-resolution* encoder takes each image whole. It takes `ink` and `pixelprune`.

    A *block* is the square of pixels that becomes one image token. A dropped block enters neither the
    encoder's layers nor the decoder. The other blocks keep their positions in both, so the result is that of
    the stock model with those patches masked and those tokens removed. Every image keeps at least one block,
    and the prompt's last token is always kept. Video frames that share a token are judged together, but a
    frame is never compared with an earlier one, as it is in `evs`.

    A token that was merged from several patches counts in attention as all of them, and is copied back to
    each of them before the projector.

    On an accelerator, the choices are made on the device. The host reads from it at most three times, or four
    with `resolution="auto"`, however many layers and images there are.
    """

    stage, reads_question = "vision", False
    needs_tiles: ClassVar[bool] = False
    reads_keys: ClassVar[bool] = False
    # Whether `dropped` is called before a variable-resolution encoder, and before a tiled one.
    drops_in_whole_images: ClassVar[bool] = False
    drops_in_tiles: ClassVar[bool] = False

    def dropped(self, pixels: Tensor, size: int) -> Tensor:
        """[images, tiles, rows, columns]: the blocks that neither the encoder nor the decoder gets.

        `pixels` is [images, tiles, planes, height, width], and a block is one token's `size` by `size` of
        them. A whole image is one tile. Each tile must keep a block.
        """
        raise NotImplementedError(f"{self.name} drops no blocks")

    @property
    def retiles(self) -> bool:
        """Whether `tiles_needed` is to be called."""
        return False

    def tiles_needed(self, tiles: Tensor) -> Tensor:
        """[images, 2]: the tiles down and across to draw each on, from [images, rows, columns, *pixels]."""
        raise NotImplementedError(f"{self.name} keeps the processor's resolution")

    def skipped(self, tiles: TileBatch) -> Tensor:
        """[tiles] on the CPU: the tiles not to encode. Their tokens never reach the decoder."""
        return torch.zeros_like(tiles.thumbnail)

    def merges_before(self, layer: int) -> bool:
        return False

    def groups(self, patches: Patches) -> Groups | None:
        """The tokens that merge before this layer; None for no change."""
        return None

    def shortfall(self, share: float) -> str | None:
        """A note for the report, if the encoder did this share of its work and less was asked for."""
        return None

    @abstractmethod
    def why_idle(self) -> str:
        """The reason that a report gives when the method saved nothing."""
