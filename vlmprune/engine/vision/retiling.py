"""Drawing an image again on fewer tiles, where a vision method says that they will do.

The prompt is already written, so the smaller image takes its mosaic's upper left, and the rest is skipped.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from vlmprune.devices import upload
from vlmprune.engine.vision.dropping import tile_batch
from vlmprune.methods.vision.base import VisionMethod
from vlmprune.methods.vision.resolution import joined
from vlmprune.spans import ImageSpan

Mosaic = tuple[int, int]  # tiles down and across


def retiled(
    method: VisionMethod, images: Sequence[ImageSpan], pixels: Tensor
) -> tuple[Tensor, dict[int, Mosaic]]:
    """The encoder's new pixels, and the new mosaic of each image that has one. The host reads once."""
    batch, shapes = tile_batch(images, pixels.detach()), [image.tiles[0].mosaic for image in images]
    asked, answers = [], []
    for shape in sorted(set(shapes) - {(1, 1)}):
        has_shape = torch.tensor([x == shape for x in shapes])[batch.image]
        for numbers, tiles in batch.by_image(has_shape & ~batch.thumbnail):
            asked += list(numbers.unflatten(1, shape))
            answers.append(method.tiles_needed(tiles.unflatten(1, shape)))
    alike, mosaics = defaultdict(list), {}
    for numbers, (rows, columns) in zip(asked, torch.cat(answers).tolist() if answers else [], strict=True):
        if (rows, columns) != numbers.shape:
            mosaics[int(batch.image[numbers[0, 0]])] = rows, columns
            alike[numbers.shape, rows, columns].append(numbers)
    redrawn = pixels.clone() if alike else pixels
    for (_, rows, columns), own in alike.items():
        numbers = upload(torch.stack(own), pixels.device)
        redrawn[numbers[:, :rows, :columns]] = _shrunk(pixels[numbers], rows, columns)
    return redrawn, mosaics


def _shrunk(tiles: Tensor, rows: int, columns: int) -> Tensor:
    """Both are [images, rows, columns, channels, height, width]."""
    pictures, (height, width) = joined(tiles).float(), tiles.shape[-2:]
    small = interpolate(pictures, (rows * height, columns * width), mode="bicubic", antialias=True)
    small = small.clamp(*(x(dim=(2, 3), keepdim=True) for x in (pictures.amin, pictures.amax)))
    small = small.unflatten(3, (columns, width)).unflatten(2, (rows, height))
    return small.permute(0, 2, 4, 1, 3, 5).to(tiles.dtype)


def _is_vacated(place: Mosaic, mosaic: Mosaic) -> bool:
    return place[0] >= mosaic[0] or place[1] >= mosaic[1]


def without_vacated(skipped: Tensor, images: Sequence[ImageSpan], mosaics: dict[int, Mosaic]) -> Tensor:
    """[tiles]: those to skip. Of an image that was drawn again, they are the ones that it has left."""
    if not mosaics:
        return skipped
    tiles = [(tile, mosaics.get(number)) for number, image in enumerate(images) for tile in image.tiles]
    pairs = zip(tiles, skipped.tolist(), strict=True)
    return torch.tensor([x if own is None else _is_vacated(tile.place, own) for (tile, own), x in pairs])


def as_drawn(image: ImageSpan, mosaic: Sequence[int]) -> ImageSpan:
    """With the place in the image that each token now shows. A vacated tile shows nothing."""
    rows, columns = mosaic
    tiles = (
        replace(x, area=(0.0, 0.0, 0.0, 0.0))
        if _is_vacated(x.place, (rows, columns))
        else replace(x, mosaic=x.mosaic if x.thumbnail else (rows, columns))
        for x in image.tiles
    )
    return replace(image, tiles=tuple(tiles))
