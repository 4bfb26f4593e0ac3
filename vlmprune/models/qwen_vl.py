"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: one grid of any shape an image, and positions on three axes."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.errors import OptionError, UnsupportedError
from vlmprune.models.base import IMAGE, VIDEO, Family, Inputs
from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.towers import Tower
from vlmprune.plan.options import whole_number
from vlmprune.spans import Tile


class QwenVL(Family):
    """Qwen2-VL and Qwen2.5-VL.

    They have a variable-resolution encoder. `--longest-edge N` limits the area of an image or frame to N²
    pixels, and `--max-pixels` and `--min-pixels` set the area directly.

    Positions have three axes (M-RoPE), so `positions="compact"` is refused. Under a plan, the position offset
    is stored with the cache and not on the model, so other requests cannot disturb a conversation. If a call
    has `inputs_embeds` and no `input_ids`, image tokens are numbered as text, as in the stock model.

    MMTok's authors use `text_temperature=0.01` for Qwen.

    `auto` chooses `novel`. Videos are supported, with video tokens. Two frames count as one image in a
    report.
    """

    name = "qwen_vl"
    model_classes: ClassVar[tuple[str, ...]] = (
        "Qwen2VLForConditionalGeneration",
        "Qwen2_5_VLForConditionalGeneration",
    )
    image_inputs = ("pixel_values", "image_grid_thw")
    video_inputs: ClassVar[tuple[str, ...]] = ("pixel_values_videos", "video_grid_thw", "second_per_grid_ts")
    tower_path = "model.visual"
    resizable = True
    encodes_tiles = False
    spatial_positions = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        deepstack = getattr(self.config.vision_config, "deepstack_visual_indexes", ())
        if len(deepstack) >= self.config.text_config.num_hidden_layers:
            raise UnsupportedError(
                "deepstack features that follow the decoder's last layer are not supported"
            )

    @property
    def closing_token_id(self) -> int | None:
        return self.config.vision_end_token_id

    def _grids(self, inputs: Inputs, name: str) -> list[list[Tile]]:
        merge = self.config.vision_config.spatial_merge_size
        grids = torch.as_tensor(self._required(inputs, name)).tolist()
        return [[Tile(height // merge, width // merge)] * frames for frames, height, width in grids]

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return self._grids(inputs, "image_grid_thw")

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return self._grids(inputs, "video_grid_thw")

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        pixels, grid, *_ = self.input_names(modality, inputs)
        if inputs.get(pixels) is None:
            return super().select(modality, inputs, by_row)
        patches = inputs[pixels].split(inputs[grid].prod(dim=1).tolist())  # they come flattened
        chosen = torch.cat([patches[number] for row in by_row for number in row])
        return {pixels: chosen, **super().select(modality, {**inputs, pixels: None}, by_row)}

    def tower(self, modality: str) -> Tower:
        module, entry = self._part(self.tower_path), (self.model.base_model, f"get_{modality}_features")
        merger, layers = module.merger, list(module.blocks)
        projector = next(getattr(merger, x) for x in ("mlp", "linear_fc1", "proj") if hasattr(merger, x))
        return Tower(entry, module, layers, [x.attn for x in layers], projector, layout=self._layout(module))

    def project(self, features: Tensor) -> Tensor:
        merger = self._part(self.tower_path).merger
        if hasattr(merger, "linear_fc1"):
            features = merger.linear_fc2(merger.act_fn(merger.linear_fc1(features)))
        else:
            features = getattr(merger, "mlp", merger)(features)
        return features

    def _layout(self, module: Any) -> PatchLayout:
        vision = self.config.vision_config
        return PatchLayout(
            patch=vision.patch_size,
            merge=vision.spatial_merge_size,
            token_order=self._window_order if hasattr(vision, "window_size") else None,
            embedders=[module.patch_embed],
            mergers=[module.merger, *getattr(module, "deepstack_merger_list", ())],
        )

    def _window_order(self, arguments: Inputs) -> Tensor:
        from transformers.vision_utils import get_vision_window_index

        vision, grids = self.config.vision_config, arguments["grid_thw"].cpu()
        sizes = {name: getattr(vision, name) for name in ("spatial_merge_size", "window_size", "patch_size")}
        order: Tensor = get_vision_window_index(grids, **sizes)[0].argsort()
        return order

    def rope_positions(self, ids: Tensor, real: Tensor, inputs: Inputs) -> Tensor:
        # The stock function reads its arguments several times for each image, so it gets them on the host.
        device, ids, real = ids.device, ids.cpu(), real.cpu()
        kinds = torch.zeros_like(ids)
        for modality in self.modalities(inputs):
            kinds[ids == self.token_ids[modality]] = {IMAGE: 1, VIDEO: 2}[modality]
        shapes = {x: inputs[x] for x in (*self.image_inputs[1:], *self.video_inputs[1:]) if x in inputs}
        shapes = {name: x.cpu() if isinstance(x, Tensor) else x for name, x in shapes.items()}
        mask = real | ~real.any(dim=1, keepdim=True)  # it fails on an empty row
        positions: Tensor = self.model.base_model.get_rope_index(
            ids, mm_token_type_ids=kinds * real, attention_mask=mask, **shapes
        )[0]
        return upload(positions, device)

    def take_deepstack_features(self, decoder_inputs: dict[str, Any]) -> Sequence[Tensor]:
        return decoder_inputs.pop("deepstack_visual_embeds", None) or ()

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        """These models bound an image's area, so it is held to that of a square of this edge."""
        images = processor.image_processor
        area = whole_number("longest_edge", pixels, least=images.patch_size * images.merge_size) ** 2
        cls.set_pixel_bounds(processor, None, area)

    @classmethod
    def set_pixel_bounds(cls, processor: Any, least: int | None, most: int | None) -> None:
        images = processor.image_processor
        area = images.size["longest_edge"]
        if most is not None:
            area = whole_number("max_pixels", most, least=(images.patch_size * images.merge_size) ** 2)
        if (least := least or min(area, images.size["shortest_edge"])) > area:
            raise OptionError(f"min_pixels={least} is more than max_pixels, which is {area}")
        images.size = type(images.size)(shortest_edge=least, longest_edge=area)
        if (videos := getattr(processor, "video_processor", None)) is not None:
            # Its own bound is on a frame in some releases and on the whole video in others.
            videos.most_frame_pixels = area
            videos.size = type(images.size)(shortest_edge=least, longest_edge=videos.size["longest_edge"])

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        images = processor.image_processor
        cell, least = images.patch_size * images.merge_size, images.size["shortest_edge"]
        current = math.isqrt(images.size["longest_edge"])

        def miss(edge: int) -> int:
            shapes = [smart_resize(h, w, cell, min(least, edge**2), edge**2) for w, h in sizes]
            return abs(sum(height * width for height, width in shapes) // cell**2 - tokens)

        nearest = min([current, *range(cell, current, cell // 2)], key=miss)
        return None if nearest == current else nearest


class Qwen3VL(QwenVL):
    """Qwen3-VL.

    What is said of Qwen2-VL applies here too. PixelPrune was published for this encoder.

    `auto` chooses `pixelprune+novel`. Videos are supported, with video tokens.
    """

    name = "qwen_vl"
    model_classes: ClassVar[tuple[str, ...]] = ("Qwen3VLForConditionalGeneration",)
    auto_plan = "pixelprune+tokens"
