"""LLaVA-NeXT, and LLaVA-NeXT-Video, which adds frames that are cropped and pooled."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from vlmprune.models.anyres import anyres_grid, on_host
from vlmprune.models.base import Inputs
from vlmprune.models.llava import Llava
from vlmprune.models.towers import Tower
from vlmprune.models.views import cropped_view
from vlmprune.spans import Box, Tile


class LlavaNext(Llava):
    """LLaVA-NeXT, with a Vicuna or Mistral decoder.

    An image becomes a thumbnail and a grid of tiles. The newline token after each row has the image token's
    id, so it counts towards `keep` and can be dropped. The files `configs/*-llava-next.yaml` run methods as
    their authors do on this model.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    name = "llava_next"
    tiled = True
    model_classes: ClassVar[tuple[str, ...]] = ("LlavaNextForConditionalGeneration",)
    image_inputs: ClassVar[tuple[str, ...]] = ("pixel_values", "image_sizes")

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        thumbnail = replace(self.square(inputs), thumbnail=True)
        return [[thumbnail, self.grid(size)] for size in on_host(self._required(inputs, "image_sizes"))]

    def tower(self, modality: str) -> Tower:
        return replace(super().tower(modality), host_arguments=self.image_inputs[1:])

    def grid(self, size: Sequence[int]) -> Tile:
        config = self.config
        return anyres_grid(size, config.image_grid_pinpoints, config.vision_config.image_size, self.side)

    @staticmethod
    def view(processor: Any, width: int, height: int, is_frame: bool) -> Box:
        return cropped_view(processor, width, height, is_frame) if is_frame else (0, 0, width, height)


class LlavaNextVideo(LlavaNext):
    """LLaVA-NeXT-Video.

    Images are treated as in LLaVA-NeXT. Each frame is cropped to one tile and pooled.

    `auto` chooses `novel`. Videos are supported, with video tokens.
    """

    name = "llava_next_video"
    model_classes = ("LlavaNextVideoForConditionalGeneration",)
    video_inputs = ("pixel_values_videos",)

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        stride = self.config.spatial_pool_stride
        side = self.side // stride
        covered = side * stride / self.side
        frame = Tile(side, side, area=(0, 0, covered, covered))
        return [[frame] * len(video) for video in self._required(inputs, "pixel_values_videos")]
