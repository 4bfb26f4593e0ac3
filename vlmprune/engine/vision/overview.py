"""Finding the print in a request's images from its pixel inputs, without the encoder."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.vision.packed import grid_of
from vlmprune.methods.vision.printed import SIDE, printed_share
from vlmprune.models.base import Family, modality_of
from vlmprune.spans import ImageSpan, Located

MOST_VALUES = 2**23  # of pixels, that are examined at a time
Shares = list[dict[ImageSpan, float]]
"""By row: the share of each image that is print. An image that came without its pixels is absent."""


@torch.no_grad()
def print_shares(family: Family, inputs: Mapping[str, Any], images: Located) -> Shares:
    """`images` are all those of the pixel `inputs`. The host reads the result once."""
    places: list[tuple[int, ImageSpan]] = []
    found: list[Tensor] = []
    for modality in family.token_ids if family.has_encoder else ():
        own = [(row, x) for row, spans in enumerate(images) for x in spans if modality_of(x) == modality]
        if own and (pixels := family.pixels(modality, inputs)) is not None:
            for numbers, views in _views(family, modality, pixels, [x for _, x in own]):
                places += [own[number] for number in numbers]
                found.append(printed_share(views))
    shares: Shares = [{} for _ in images]
    values = torch.cat([x.to(found[0].device) for x in found]).tolist() if found else []
    for (row, image), share in zip(places, values, strict=True):
        shares[row][image] = share
    return shares


def _views(
    family: Family, modality: str, pixels: Any, images: Sequence[ImageSpan]
) -> Iterator[tuple[Sequence[int], Tensor]]:
    """Some of the images' numbers, and a view of the whole of each: [images, planes, height, width]."""
    if family.encodes_tiles or (layout := family.tower(modality).layout) is None:
        tiles = (pixels if isinstance(pixels, Tensor) else torch.cat([_flat(x) for x in pixels])).detach()
        tiles, places = _flat(tiles), _overviews(images)
        if len(tiles) > sum(x.squares for image in images for x in image.tiles):  # padding is all zeros
            is_padding = ~tiles.flatten(1).any(dim=1)
            places = is_padding.byte().argsort(stable=True)[upload(places, tiles.device)]
        for block in _blocks(range(len(images)), tiles[0].numel()):
            yield block, tiles[upload(places[block[0] : block[-1] + 1], tiles.device)]
        return
    grids, alike = [grid_of(image) for image in images], defaultdict(list)
    each = layout.pixels_by_image(pixels, grids)
    for number, grid in enumerate(grids):
        alike[grid].append(number)
    for grid, numbers in alike.items():
        for block in _blocks(numbers, each[numbers[0]].numel()):
            yield block, layout.planes(torch.stack([each[x] for x in block]), grid)


def _flat(tiles: Tensor) -> Tensor:
    return tiles.reshape(-1, *tiles.shape[-3:])


def _overviews(images: Sequence[ImageSpan]) -> Tensor:
    """Among all the tiles: each image's thumbnail, or else its first."""
    tiles = [tile for image in images for tile in image.tiles]
    firsts = iter(accumulate((tile.squares for tile in tiles), initial=0))
    by_image = [[(not tile.thumbnail, next(firsts)) for tile in image.tiles] for image in images]
    return torch.tensor([min(own)[1] for own in by_image])


def _blocks(numbers: Sequence[int], values: int) -> Iterator[Sequence[int]]:
    size = max(1, MOST_VALUES // max(values, 3 * SIDE**2))
    return (numbers[i : i + size] for i in range(0, len(numbers), size))
