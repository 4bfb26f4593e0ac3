"""Mistral 3 and LightOnOCR: one grid of any shape an image, from a Pixtral encoder.

Mistral ends each row with a break token and the image with an end token. They have ids of their own, so each
row is a `Tile`, and they are kept as text is.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import torch

from vlmprune.models.base import Family, Inputs
from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.towers import Tower
from vlmprune.plan.options import whole_number
from vlmprune.spans import ImageSpan, Tile


class Mistral3(Family):
    """Mistral 3.

    It has a variable-resolution encoder. The tokens that end each row and each image are always kept, as text
    is.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    model_classes: ClassVar[tuple[str, ...]] = ("Mistral3ForConditionalGeneration",)
    projector_path = "model.multi_modal_projector.linear_1"
    after_projector: ClassVar[tuple[str, ...]] = (
        "model.multi_modal_projector.act",
        "model.multi_modal_projector.linear_2",
    )
    image_inputs = ("pixel_values", "image_sizes")
    resizable = True
    encodes_tiles = False
    has_end_token: ClassVar[bool] = True  # the config does not name it

    def _grids(self, inputs: Inputs) -> list[list[int]]:
        cell = self.config.vision_config.patch_size * self.config.spatial_merge_size
        return (torch.as_tensor(self._required(inputs, "image_sizes")) // cell).tolist()

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return [
            [Tile(1, columns, place=(row, 0), mosaic=(rows, 1)) for row in range(rows)]
            for rows, columns in self._grids(inputs)
        ]

    def locate(self, rows: list[list[int]], inputs: Inputs) -> list[list[ImageSpan]]:
        return [
            [replace(x, end=min(x.end + self.has_end_token, len(ids))) for x in images]
            for ids, images in zip(rows, super().locate(rows, inputs), strict=True)
        ]

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        chosen = super().select(modality, inputs, by_row)
        if "pixel_values" in chosen:  # without the padding that other images brought, an image has one digest
            height, width = chosen["image_sizes"].amax(dim=0).tolist()
            chosen["pixel_values"] = chosen["pixel_values"][..., :height, :width]
        return chosen

    def tower(self, modality: str) -> Tower:
        patch, merge = self.config.vision_config.patch_size, self.config.spatial_merge_size
        layout = PatchLayout(patch=patch, merge=merge, order="raster", images="masked", pixels="whole")
        return replace(super().tower(modality), layout=layout)

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        images = processor.image_processor
        edge = whole_number("longest_edge", pixels, least=processor.patch_size * processor.spatial_merge_size)
        images.size = type(images.size)(longest_edge=edge)

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        cell = processor.patch_size * processor.spatial_merge_size
        current = processor.image_processor.size["longest_edge"]

        def count(edge: int, size: tuple[int, int]) -> int:
            ratio = max(1, max(size) / edge)
            return math.prod(math.ceil(math.floor(side / ratio) / cell) for side in size)

        def miss(edge: int) -> int:
            return abs(sum(count(edge, size) for size in sizes) - tokens)

        nearest = min([current, *range(cell, current, cell)], key=miss)
        return None if nearest == current else int(nearest)


class LightOnOcr(Mistral3):
    """LightOnOCR.

    This page reader has Mistral 3's encoder, with no tokens between the rows of an image.

    `auto` chooses `ink`. A video must be passed as images of its frames.
    """

    name = "lighton_ocr"
    model_classes = ("LightOnOcrForConditionalGeneration",)
    page_prompt = ""  # it takes the image alone
    tower_path, projector_path = "model.vision_encoder", "model.vision_projection.linear_1"
    after_projector = ("model.vision_projection.act", "model.vision_projection.linear_2")
    has_end_token = False
    auto_plan = "ink"
