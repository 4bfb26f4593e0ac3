"""Where each token's patches lie in a variable-resolution encoder, which takes each image whole."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

Grid = tuple[int, int]
"""The rows and columns of tokens in one image or frame."""


@dataclass(frozen=True, kw_only=True)
class PatchLayout:
    patch: int  # pixels along a patch's side
    merge: int  # patches along a token's side
    # Whether each token's patches come together, or the patches come row by row across the image.
    order: Literal["by_token", "raster"] = "by_token"
    # How the layers keep images apart: by `cu_seqlens`, by a mask over one row, or in a padded row each.
    images: Literal["cu_seqlens", "masked", "padded"] = "cu_seqlens"
    # The pixel input: patches of [planes, y, x], patches of [y, x, planes], or padded [images, planes, y, x].
    pixels: Literal["planar", "interleaved", "whole"] = "planar"
    class_tokens: int = 0  # before each image's patches, in the layers
    # If the layers get the tokens in another order: from the tower's arguments, each token's place.
    token_order: Callable[[Mapping[str, Any]], Tensor] | None = None
    # Modules before and after the layers that map rows to rows, token by token, and can skip dropped ones.
    embedders: Sequence[nn.Module] = ()
    mergers: Sequence[nn.Module] = ()

    def patches(self, grid: Grid) -> int:
        return grid[0] * grid[1] * self.merge**2

    def patch_grids(self, grids: Sequence[Grid], arguments: Mapping[str, Any]) -> list[Grid]:
        """The rows and columns of patches in each image, given the tower's arguments.

        An image that comes whole can end in a row or a column of patches that is too narrow to make tokens.
        The layers attend to those patches, and the merger then discards them.
        """
        if self.pixels == "whole" and (sizes := arguments.get("image_sizes")) is not None:
            return [(rows, columns) for rows, columns in (torch.as_tensor(sizes) // self.patch).tolist()]
        return [(rows * self.merge, columns * self.merge) for rows, columns in grids]

    def by_token(self, patch_grid: Grid) -> Tensor:
        """[tokens, patches of a token], numbered within the image."""
        numbers, merge = torch.arange(patch_grid[0] * patch_grid[1]), self.merge
        if self.order == "raster":
            numbers = numbers.view(patch_grid).unfold(0, merge, merge).unfold(1, merge, merge)
        return numbers.reshape(-1, merge**2)

    def fits(self, pixels: Tensor, grids: Sequence[Grid]) -> bool:
        """Whether the pixel input holds just these images."""
        if self.pixels == "whole" or self.images == "padded":
            return len(pixels) == len(grids)
        return len(self._rows(pixels)) == sum(map(self.patches, grids))

    def pixels_by_image(self, pixels: Tensor, grids: Sequence[Grid]) -> Sequence[Tensor]:
        """Views of the pixel input, without its padding."""
        if self.pixels == "whole":
            size = self.patch * self.merge
            return [
                x[:, : rows * size, : columns * size]
                for x, (rows, columns) in zip(pixels, grids, strict=True)
            ]
        if self.images == "padded":
            # An older processor keeps the frames of each video on an axis of their own.
            return [x[: self.patches(grid)] for x, grid in zip(pixels.flatten(0, -3), grids, strict=True)]
        return self._rows(pixels).split([self.patches(grid) for grid in grids])

    def planes(self, pixels: Tensor, grid: Grid) -> Tensor:
        """[images, planes, height, width], from a stack of `pixels_by_image` of one size."""
        if self.pixels == "whole":
            return pixels
        (rows, columns), merge, patch = grid, self.merge, self.patch
        is_planar = self.pixels == "planar"
        values = (-1, patch, patch) if is_planar else (patch, patch, -1)
        if self.order == "raster":
            parts = pixels.reshape(len(pixels), rows, merge, columns, merge, *values)
        else:
            parts = pixels.reshape(len(pixels), rows, columns, merge, merge, *values).transpose(2, 3)
        parts = parts if is_planar else parts.movedim(7, 5)
        size = merge * patch
        return parts.permute(0, 5, 1, 2, 6, 3, 4, 7).reshape(len(pixels), -1, rows * size, columns * size)

    def _rows(self, pixels: Tensor) -> Tensor:
        """[patches, values]. Some models give the input a batch of one."""
        return pixels.flatten(0, 1).flatten(1) if pixels.ndim == 5 else pixels.flatten(1)
