"""GLM-4V and GLM-OCR: Qwen's packed patches and positions. A video's frames carry the image's token id."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from vlmprune.errors import InputError
from vlmprune.models.base import IMAGE, VIDEO, Inputs
from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.qwen_vl import QwenVL
from vlmprune.spans import ImageSpan


class Glm4v(QwenVL):
    """GLM-4V, both dense and with a mixture of experts.

    Image sizes and positions work as in Qwen2-VL. A call takes images or videos, but not both. With beam
    search and several images in one prompt, transformers 5.27 puts the features in the wrong order; under a
    plan, the order is correct.

    `auto` chooses `novel`. Videos are supported, with image tokens for the frames.
    """

    name = "glm4v"
    model_classes: ClassVar[tuple[str, ...]] = (
        "Glm4vForConditionalGeneration",
        "Glm4vMoeForConditionalGeneration",
        "Glm46VForConditionalGeneration",
    )
    video_inputs = ("pixel_values_videos", "video_grid_thw")
    misorders_repeated_images = True

    @property
    def closing_token_id(self) -> int | None:
        return self.config.image_end_token_id

    def _token_ids(self) -> dict[str, int]:
        return dict.fromkeys((IMAGE, VIDEO), self.config.image_token_id)

    def is_token_of(self, modality: str, ids: Tensor) -> Tensor:
        opened, closed = (ids == self.config.video_start_token_id), (ids == self.config.video_end_token_id)
        in_video = opened.cumsum(dim=-1) > closed.cumsum(dim=-1)
        return super().is_token_of(modality, ids) & (in_video == (modality == VIDEO))

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        if len(self.modalities(inputs)) > 1:  # nor can the stock model tell their tokens apart
            raise InputError(
                f"{self.name} models take images or videos in one call, not both: give the frames as images"
            )
        return super().locate(rows, inputs)

    def _layout(self, module: Any) -> PatchLayout:
        return replace(super()._layout(module), mergers=[module.downsample, module.merger])

    @classmethod
    def set_pixel_bounds(cls, processor: Any, least: int | None, most: int | None) -> None:
        images, by_area = processor.image_processor, _by_area(processor)
        super().set_pixel_bounds(by_area, least, most)
        images.size = _scaled(by_area.image_processor.size, images.temporal_patch_size)

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        return super().longest_edge_for(_by_area(processor), sizes, tokens)


class GlmOcr(Glm4v):
    """GLM-OCR.

    This page reader is treated as GLM-4V is.

    `auto` chooses `ink`. Videos are supported, with image tokens for the frames.
    """

    name = "glm_ocr"
    model_classes = ("GlmOcrForConditionalGeneration",)
    page_prompt = "Text Recognition:"
    auto_plan = "ink"


def _by_area(processor: Any) -> Any:
    """A copy whose bounds are on an image's area. Its own count an image as a pair of frames."""
    processor = copy.copy(processor)
    images = processor.image_processor = copy.copy(processor.image_processor)
    images.size = _scaled(images.size, 1 / images.temporal_patch_size)
    return processor


def _scaled(size: Any, factor: float) -> Any:
    return type(size)(**{name: round(size[name] * factor) for name in ("shortest_edge", "longest_edge")})
