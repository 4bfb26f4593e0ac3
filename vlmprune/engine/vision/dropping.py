"""Asking a vision method which blocks to drop. The host reads the answer once, for all images."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from math import isqrt

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.methods.vision.base import BLOCK_VALUES, TileBatch, VisionMethod
from vlmprune.models.patch_layout import Grid, PatchLayout
from vlmprune.spans import ImageSpan, Tile


def tile_batch(images: Sequence[ImageSpan], pixels: Tensor) -> TileBatch:
    tiles = [
        (n, x.thumbnail) for n, image in enumerate(images) for x in image.tiles for _ in range(x.squares)
    ]
    numbers, thumbnails = torch.tensor(tiles).unbind(dim=1)
    return TileBatch(pixels, numbers, thumbnails.bool())


def dropped_tokens(
    method: VisionMethod, layout: PatchLayout, pixels: Tensor, grids: Sequence[Grid]
) -> Tensor:
    """[tokens of all the grids] on the CPU, for a packed encoder. Images of one size go together."""
    images, alike = layout.pixels_by_image(pixels, grids), defaultdict(list)
    for number, grid in enumerate(grids):
        alike[grid].append(number)
    found: dict[int, Tensor] = {}
    for grid, numbers in alike.items():
        size = 1 if pixels.is_cpu else max(1, BLOCK_VALUES // images[numbers[0]].numel())
        for block in (numbers[i : i + size] for i in range(0, len(numbers), size)):
            stack = images[block[0]][None] if len(block) == 1 else torch.stack([images[x] for x in block])
            dropped = method.dropped(layout.planes(stack, grid)[:, None], layout.patch * layout.merge)
            found.update(zip(block, dropped.flatten(1), strict=True))
    return torch.cat([found[number] for number in range(len(grids))]).cpu()


def dropped_patches(
    method: VisionMethod,
    batch: TileBatch,
    images: Sequence[ImageSpan],
    patches: int,
    open_ended: Sequence[int],
) -> Tensor:
    """[tiles, patches] on the CPU, for an encoder of tiles. Class tokens stay."""
    side = isqrt(patches)
    merges = torch.tensor(
        [_merge(x, side) for image in images for x in image.tiles for _ in range(x.squares)]
    )
    patch, numbers, found = batch.pixels.shape[-1] // side, [], []
    for merge in merges[merges > 0].unique().tolist():
        for own, pixels in batch.by_image(merges == merge):
            blocks = method.dropped(pixels[..., : side * patch, : side * patch], merge * patch).flatten(0, 1)
            numbers.append(own.flatten())
            found.append(blocks[:, :, None, :, None].expand(-1, -1, merge, -1, merge).flatten(1))
    dropped = torch.zeros(len(merges), side**2, dtype=torch.bool)
    if found:
        dropped[torch.cat(numbers)] = torch.cat(found).cpu()
    ends = list(accumulate(sum(tile.squares for tile in image.tiles) for image in images))
    for last in (ends[number] - 1 for number in open_ended):
        if merge := int(merges[last]):
            dropped[last].view(side, side)[-merge:, -merge:] = False
    return pad(dropped, (patches - side**2, 0))


def _merge(tile: Tile, side: int) -> int:
    """The patches along a token's side; 0 if tokens are resampled, so that neighbours share patches."""
    if tile.source is not None:
        return int((tile.rows, tile.columns) == tile.source[2:])
    return side // tile.rows if tile.rows == tile.columns and tile.rows and side % tile.rows == 0 else 0
