"""InternVL: a mosaic of tiles and then a thumbnail, in one run of tokens. Frames are images of one tile."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from vlmprune.devices import average_pool
from vlmprune.models.base import Family, Inputs
from vlmprune.spans import ImageSpan, Tile


class InternVL(Family):
    """InternVL, in the checkpoints whose names end in `-hf`.

    An image becomes a grid of tiles and a thumbnail. A request does not say how the tiles were arranged, so
    the arrangement is found by matching them to the thumbnail. For a blank image, the squarest one is
    assumed.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    model_classes = ("InternVLForConditionalGeneration",)
    tiled = True

    def _tile(self) -> Tile:
        vision = self.config.vision_config
        side = int(vision.image_size[0] // vision.patch_size[0] * self.config.downsample_ratio)
        return Tile(side, side)

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return self._each_image(inputs, self._tile())

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        tile, pixels = self._tile(), inputs.get("pixel_values")
        runs = [list(self._runs(ids, tile)) if self.modalities(inputs) else [] for ids in rows]
        mosaics = iter(_mosaics([len(starts) - 1 for row in runs for starts in row], pixels))

        def span(starts: range, mosaic: tuple[int, int]) -> ImageSpan:
            *parts, whole = starts
            tiles = [
                replace(tile, start=start, place=divmod(i, mosaic[1]), mosaic=mosaic)
                for i, start in enumerate(parts)
            ]
            return ImageSpan((*tiles, replace(tile, start=whole, thumbnail=bool(parts))), starts.stop)

        return [[span(starts, next(mosaics)) for starts in row] for row in runs]


def _mosaics(counts: list[int], pixels: Tensor | None) -> list[tuple[int, int]]:
    """A request does not say how an image's tiles lie, so take the way that looks most like its thumbnail."""
    choices, end = [_shapes(count) for count in counts], 0
    unlikeness: dict[tuple[int, tuple[int, int]], Tensor] = {}
    for number, (count, shapes) in enumerate(zip(counts, choices, strict=True)):
        end += count + 1
        if pixels is not None and len(shapes) > 1 and end <= len(pixels):
            own = pixels[end - count - 1 : end].detach().float()
            unlikeness |= {(number, shape): _unlikeness(own, shape) for shape in shapes}
    # One read serves every image.
    values = torch.stack(list(unlikeness.values())).tolist() if unlikeness else []
    found = dict(zip(unlikeness, values, strict=True))
    return [min(shapes, key=lambda x: found.get((number, x), 0.0)) for number, shapes in enumerate(choices)]


def _shapes(count: int) -> list[tuple[int, int]]:
    """The ways that so many tiles can lie, the squarest first."""
    shapes = [(rows, count // rows) for rows in range(1, count + 1) if count % rows == 0] or [(1, 1)]
    return sorted(shapes, key=lambda shape: abs(shape[0] - shape[1]))


def _unlikeness(pixels: Tensor, shape: tuple[int, int]) -> Tensor:
    whole = pixels[:-1].unflatten(0, shape).permute(2, 0, 3, 1, 4).flatten(1, 2).flatten(2)
    return (average_pool(whole, *pixels.shape[-2:]) - pixels[-1]).square().mean()
