"""InternVL: a mosaic of tiles and then a thumbnail, in one run of tokens. Frames are images of one tile."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from vlmprune.models.base import Family, Inputs
from vlmprune.spans import ImageSpan, Tile


class InternVL(Family):
    model_classes = ("InternVLForConditionalGeneration",)
    tiled = True

    def _tile(self) -> Tile:
        vision = self.config.vision_config
        side = int(vision.image_size[0] // vision.patch_size[0] * self.config.downsample_ratio)
        return Tile(side, side)

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return self._each_image(inputs, self._tile())

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        tile, pixels, used = self._tile(), inputs.get("pixel_values"), 0
        located: list[list[ImageSpan]] = [[] for _ in rows]
        for ids, spans in zip(rows, located, strict=True):
            for starts in self._runs(ids, tile) if self.modalities(inputs) else ():
                *parts, whole = starts
                mosaic = _mosaic(len(parts), None if pixels is None else pixels[used : used + len(starts)])
                tiles = [
                    replace(tile, start=start, place=divmod(i, mosaic[1]), mosaic=mosaic)
                    for i, start in enumerate(parts)
                ]
                spans.append(
                    ImageSpan((*tiles, replace(tile, start=whole, thumbnail=bool(parts))), starts.stop)
                )
                used += len(starts)
        return located


def _mosaic(count: int, pixels: Tensor | None) -> tuple[int, int]:
    """A request does not say how its tiles lie, so take the way that looks most like the thumbnail."""
    shapes = [(rows, count // rows) for rows in range(1, count + 1) if count % rows == 0] or [(1, 1)]
    shapes.sort(key=lambda shape: abs(shape[0] - shape[1]))
    if pixels is None or len(shapes) == 1 or len(pixels) != count + 1:
        return shapes[0]
    return min(shapes, key=partial(_unlikeness, pixels.detach().float()))


def _unlikeness(pixels: Tensor, shape: tuple[int, int]) -> float:
    whole = pixels[:-1].unflatten(0, shape).permute(2, 0, 3, 1, 4).flatten(1, 2).flatten(2)
    return float((adaptive_avg_pool2d(whole, pixels.shape[-1]) - pixels[-1]).square().mean())
