"""The interface of a vision method."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from vlmprune.methods.base import Method


@dataclass(frozen=True)
class TileBatch:
    """The encoder's batch: tiles, thumbnails, frames and whole images. All but pixels are on the CPU."""

    pixels: Tensor  # [tiles, channels, height, width]
    image: Tensor  # [tiles]: which image each belongs to
    thumbnail: Tensor  # [tiles]

    def only(self, chosen: Tensor) -> TileBatch:
        return (
            self
            if chosen.all()
            else TileBatch(self.pixels[chosen], self.image[chosen], self.thumbnail[chosen])
        )

    def by_image(self) -> Iterator[slice]:
        end = 0
        for count in self.image.unique_consecutive(return_counts=True)[1].tolist():
            end += count
            yield slice(end - count, end)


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


@dataclass(frozen=True, kw_only=True)
class VisionMethod(Method, ABC):
    stage, reads_question = "vision", False
    needs_tiles: ClassVar[bool] = False
    reads_keys: ClassVar[bool] = False

    def skipped(self, tiles: TileBatch) -> Tensor:
        """[tiles] on the CPU: the tiles not to encode. Their tokens never reach the decoder."""
        return torch.zeros_like(tiles.thumbnail)

    def merges_before(self, layer: int) -> bool:
        return False

    def groups(self, patches: Patches) -> Tensor | None:
        """[tiles, tokens]: the new token that each becomes part of, numbered from 0; None for no change."""
        return None

    def shortfall(self, share: float) -> str | None:
        """A note, if leaving the encoder this share of its work is not what was asked for."""
        return None

    @abstractmethod
    def why_idle(self) -> str:
        """For a request in which it saved nothing."""
