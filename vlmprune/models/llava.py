"""LLaVA-1.5: each picture is cropped or padded to one square tile."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import Family
from vlmprune.spans import Box, ImageSpan, Tile

CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(Family):
    name = "llava"
    model_classes = ("LlavaForConditionalGeneration",)
    decoder_path = "model.language_model"
    pixel_inputs = ("pixel_values", "image_sizes")

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        tower = self.config.vision_config.model_type
        if tower not in CLASS_TOKENS:
            raise UnsupportedError(
                f"{type(model).__name__} with a {tower} vision tower is not supported; use CLIP or SigLIP"
            )

    def tile_tokens(self, inputs: Mapping[str, Any]) -> int:
        vision = self.config.vision_config
        strategy = inputs.get("vision_feature_select_strategy") or self.config.vision_feature_select_strategy
        patches: int = (vision.image_size // vision.patch_size) ** 2
        return patches + CLASS_TOKENS[vision.model_type] - (strategy == "default")

    def locate(self, ids: list[int], first_position: int, tile_tokens: int) -> tuple[ImageSpan, ...]:
        side = round(math.sqrt(tile_tokens))
        starts = [first_position + start for start in self.tile_starts(ids, tile_tokens)]
        return tuple(ImageSpan((Tile(start, tile_tokens, side),), start + tile_tokens) for start in starts)

    def without_seen(self, inputs: Mapping[str, Any], seen: list[int], total: list[int]) -> dict[str, Any]:
        pixels = inputs["pixel_values"]  # [pictures of all rows, channels, height, width]
        if len(pixels) != sum(total):
            return {"pixel_values": pixels}
        new = torch.cat([row[count:] for row, count in zip(pixels.split(total), seen, strict=True)])
        return {"pixel_values": new} if len(new) else {}

    def tile_inputs(self, inputs: Mapping[str, Any], tiles: slice) -> dict[str, Any]:
        return {"pixel_values": inputs["pixel_values"][tiles]}

    @staticmethod
    def view(image_processor: Any, width: int, height: int) -> Box:
        left = top = 0.0
        if getattr(image_processor, "do_pad", False) and hasattr(image_processor, "pad_to_square"):
            side = max(width, height)
            left, top, width, height = -((side - width) // 2), -((side - height) // 2), side, side
        if not getattr(image_processor, "do_center_crop", False):
            return left, top, left + width, top + height
        resized = _resized(image_processor, width, height)
        crop = image_processor.crop_size["width"], image_processor.crop_size["height"]
        x_scale, y_scale = width / resized[0], height / resized[1]
        left += (resized[0] - crop[0]) // 2 * x_scale
        top += (resized[1] - crop[1]) // 2 * y_scale
        return left, top, left + crop[0] * x_scale, top + crop[1] * y_scale


def _resized(image_processor: Any, width: int, height: int) -> tuple[int, int]:
    if not image_processor.do_resize:
        return width, height
    size = image_processor.size
    if shortest := size.get("shortest_edge"):
        return int(shortest * width / min(width, height)), int(shortest * height / min(width, height))
    return size["width"], size["height"]
