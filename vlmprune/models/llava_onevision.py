"""LLaVA-OneVision: any resolution for a lone image, one padded tile for each of several, pooled frames."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

import torch

from vlmprune.errors import UnsupportedError
from vlmprune.models.anyres import centred, on_host
from vlmprune.models.base import IMAGE, Inputs
from vlmprune.models.llava_next import LlavaNext
from vlmprune.spans import Tile


class LlavaOnevision(LlavaNext):
    """LLaVA-OneVision.

    A single image is treated as in LLaVA-NeXT, so its newline tokens count towards `keep` and can be dropped.
    If a prompt has several images, each becomes one padded tile. `pixelprune` does not change video frames or
    the largest images, because their tokens are resampled.

    `auto` chooses `novel`. Videos are supported, with video tokens.
    """

    name = "llava_onevision"
    model_classes = ("LlavaOnevisionForConditionalGeneration",)
    image_inputs = ("pixel_values", "image_sizes", "batch_num_images")
    video_inputs = ("pixel_values_videos",)

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        square, sizes = self.square(inputs), on_host(self._required(inputs, "image_sizes"))
        for size, is_alone in zip(sizes, _alone(inputs), strict=False):
            if is_alone:
                yield [replace(square, thumbnail=True), self._capped(self.grid(size))]
            else:
                height, width = map(int, size)
                side = max(height, width)
                yield [replace(square, after=1, area=centred(side / width, side / height))]

    def _capped(self, grid: Tile) -> Tile:
        most_tiles = int(self.config.vision_aspect_ratio.removeprefix("anyres_max_"))
        ratio = math.sqrt(grid.rows * grid.columns / (most_tiles * self.side**2))
        if ratio <= 1.1:
            return grid
        return replace(grid, rows=int(grid.rows // ratio), columns=int(grid.columns // ratio))

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        side = math.ceil(self.side / 2)
        for video in self._required(inputs, "pixel_values_videos"):
            yield [Tile(side, side)] * (len(video) - 1) + [Tile(side, side, after=1)]

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        selected = super().select(modality, {**inputs, "batch_num_images": None}, by_row)
        if modality != IMAGE:
            return selected
        # The model tiles just the images in groups of one, and lets the last group claim too many.
        alone = _alone(inputs)
        wanted = [alone[number] for row in by_row for number in row]
        groups: list[int] = []
        for is_alone, run in groupby(wanted):
            count = len(list(run))
            groups += [1] * count if is_alone else [max(2, count)]
        if _alone({"batch_num_images": groups})[: len(wanted)] != wanted:
            raise UnsupportedError("these rows' new images cannot be batched: run the rows one by one")
        return {**selected, "batch_num_images": torch.tensor(groups)}


def _alone(inputs: Inputs) -> list[bool]:
    counts = on_host(inputs.get("batch_num_images"))
    if counts is None:
        return [True] * len(inputs["image_sizes"])
    return [int(count) == 1 for count in counts for _ in range(count)]
