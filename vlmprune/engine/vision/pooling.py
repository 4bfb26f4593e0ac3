"""From the encoder's patches to the prompt's image tokens."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import average_pool
from vlmprune.spans import ImageSpan, Tile


def by_token(images: Sequence[ImageSpan], patches: Tensor, summed: bool = False) -> Sequence[Tensor]:
    """By image, [tokens, width] from [squares, patches, width]: each token's mean or sum; 0 for a newline.

    Tiles of one shape are pooled together, so the kernels do not grow with the images.
    """
    tiles = [tile for image in images for tile in image.tiles]
    ends, alike = list(accumulate(tile.squares for tile in tiles)), defaultdict(list)
    for number, x in enumerate(tiles):
        alike[replace(x, start=0, place=(0, 0), mosaic=(1, 1), thumbnail=False)].append(number)
    pooled: dict[int, Tensor] = {}
    for tile, numbers in alike.items():
        own = patches
        if len(alike) > 1:
            own = torch.cat([patches[ends[x] - tile.squares : ends[x]] for x in numbers])
        tokens = _pooled(tile, own.unflatten(0, (len(numbers), tile.squares)))
        if summed:
            covered = isqrt(own.shape[1]) ** 2 if tile.source is None else tile.source[2] * tile.source[3]
            tokens = tokens * (covered / max(1, tile.rows * tile.columns))
        pooled.update(zip(numbers, tokens, strict=True))
    return torch.cat([pooled[x] for x in range(len(tiles))]).split([image.tokens for image in images])


def _pooled(tile: Tile, patches: Tensor) -> Tensor:
    """[tiles, tokens, width] from [tiles, squares, patches, width]."""
    count, _, given, width = patches.shape
    if not tile.rows * tile.columns:
        return patches.new_zeros(count, tile.tokens, width)
    side = round(given**0.5)
    down, across, rows, columns = tile.source or (1, 1, side, side)
    # A class token is cut off, and a first patch that was lost comes back as zero.
    grid = patches[:, :, -(side**2) :] if given >= side**2 else pad(patches, (0, 0, side**2 - given, 0))
    grid = grid.reshape(count, down, across, side, side, width).transpose(2, 3)
    top, left = (down * side - rows) // 2, (across * side - columns) // 2
    grid = grid.reshape(count, down * side, across * side, width)[:, top : top + rows, left : left + columns]
    if (rows, columns) != (tile.rows, tile.columns):
        planes = average_pool(grid.permute(0, 3, 1, 2).flatten(0, 1), tile.rows, tile.columns)
        grid = planes.unflatten(0, (count, width)).permute(0, 2, 3, 1)
    tokens = (pad(grid, (0, 0, 0, tile.row_end)) if tile.row_end else grid).flatten(1, 2)
    if tile.before or tile.after:
        tokens = pad(tokens, (0, 0, tile.before, tile.after))
        tokens[:, : max(0, tile.before)] = patches[:, 0, :1]
    return tokens
