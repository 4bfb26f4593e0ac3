"""Gemma 4: one grid of any shape an image, within a budget of tokens. Its patches come padded, with places.

Audio tokens belong to no image, so they are kept, as text is.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import torch
from torch import Tensor

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import IMAGE, Family, Inputs
from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.towers import Tower
from vlmprune.plan.options import whole_number
from vlmprune.spans import Tile

BUDGETS = (70, 140, 280, 560, 1120)  # the only numbers of tokens that the processor allows an image
FRAME_COUNTS = "num_frames_per_video"


class Gemma4(Family):
    """Gemma 4.

    It has a variable-resolution encoder. `--longest-edge N` chooses the largest of the processor's token
    budgets, from 70 to 1,120, that fits in N² pixels. Audio tokens are always kept, and sliding windows work
    as in Gemma 3. Its values are normalised, so `mixkv` ignores their lengths.

    In some sizes, the last layers share the keys of earlier layers, which has these effects:

    - They have no cache budget of their own, and their attention does not add to a cache method's scores.
    - They do not see a token that a cut has dropped, even if the earlier layer holds it.
    - The stock model already runs them on the last token alone, so a cut saves time only in the layers before
      them, and methods with several cuts place them all there. A report's FLOPs count the shared layers in
      full, for the stock model too.
    - `positions="compact"` is refused if the cut lies between a layer and the keys that it shares.

    `auto` chooses `novel`. Videos are supported, with video tokens.
    """

    model_classes: ClassVar[tuple[str, ...]] = ("Gemma4ForConditionalGeneration",)
    projector_path = "model.embed_vision"
    image_inputs = ("pixel_values", "image_position_ids")
    video_inputs = ("pixel_values_videos", "video_position_ids", FRAME_COUNTS)
    resizable = overflows_float16 = True
    encodes_tiles = False
    two_way_layers = "sliding"

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        if self.config.text_config.use_bidirectional_attention == "all":
            raise UnsupportedError("use_bidirectional_attention='all' is not supported: text must be causal")
        if self.config.vision_config is None:
            raise UnsupportedError(f"this {type(model).__name__} has no vision_config, so it takes no images")

    @property
    def closing_token_id(self) -> int | None:
        return self.config.eoi_token_id

    @property
    def _places_per_token(self) -> int:
        """The patches along one side of a token."""
        return self.config.vision_config.pooling_kernel_size

    def _grids(self, places: Tensor) -> list[Tile]:
        """From [..., patches, 2]: each patch's x and y, or -1 for padding."""
        sizes = (places.flatten(0, -3).amax(dim=1) + 1) // self._places_per_token
        return [Tile(rows, columns) for columns, rows in sizes.tolist()]

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return [[tile] for tile in self._grids(self._required(inputs, "image_position_ids"))]

    def videos(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        frames = iter(self._grids(self._required(inputs, "video_position_ids")))
        return [list(islice(frames, count)) for count in self._frame_counts(inputs)]

    def _frame_counts(self, inputs: Inputs) -> list[int]:
        places = self._required(inputs, "video_position_ids")
        if places.ndim == 4:  # older releases stack videos of one length, and newer ones join their frames
            return [places.shape[1]] * len(places)
        return torch.as_tensor(self._required(inputs, FRAME_COUNTS)).tolist()

    def select(self, modality: str, inputs: Inputs, by_row: list[list[int]]) -> dict[str, Any]:
        if modality == IMAGE or inputs.get(FRAME_COUNTS) is None:
            return super().select(modality, inputs, by_row)
        counts, chosen = self._frame_counts(inputs), [number for row in by_row for number in row]
        videos = {x: inputs[x].split(counts) for x in self.video_inputs[:2] if inputs.get(x) is not None}
        frames = {name: torch.cat([own[number] for number in chosen]) for name, own in videos.items()}
        return {**frames, FRAME_COUNTS: torch.as_tensor(inputs[FRAME_COUNTS])[chosen]}

    def tower(self, modality: str) -> Tower:
        patch, merge = self.config.vision_config.patch_size, self._places_per_token
        layout = PatchLayout(patch=patch, merge=merge, order="raster", images="padded", pixels="interleaved")
        return replace(super().tower(modality), layout=layout)

    def images_are_bidirectional(self, inputs: Inputs) -> bool:
        is_asked = self.config.text_config.use_bidirectional_attention == "vision"
        return is_asked and inputs.get("mm_token_type_ids") is not None

    def for_base_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # The model takes a dict as ready-made masks, so it does not build two for the whole conversation.
        return {**inputs, "attention_mask": {}}

    @classmethod
    def set_longest_edge(cls, processor: Any, pixels: int) -> None:
        """Choose the largest budget whose area fits in a square of this edge."""
        images, videos = processor.image_processor, processor.video_processor
        edge = whole_number("longest_edge", pixels, least=_edge(images, BUDGETS[0]))
        images.max_soft_tokens = max(x for x in BUDGETS if _edge(images, x) <= edge)
        videos.max_soft_tokens = min(videos.max_soft_tokens, images.max_soft_tokens)

    def longest_edge_for(self, processor: Any, sizes: Sequence[tuple[int, int]], tokens: int) -> int | None:
        from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

        images = processor.image_processor
        patch, pool, current = images.patch_size, images.pooling_kernel_size, images.max_soft_tokens

        def miss(budget: int) -> int:
            shapes = [get_aspect_ratio_preserving_size(h, w, patch, budget * pool**2, pool) for w, h in sizes]
            return abs(sum(height * width for height, width in shapes) // (patch * pool) ** 2 - tokens)

        nearest = min([current, *(x for x in BUDGETS if x < current)], key=miss)
        return None if nearest == current else _edge(images, nearest)


class Gemma4Unified(Gemma4):
    """Gemma 4 without an encoder, in which each token is one large patch.

    It refuses vision methods, and token methods that read the encoder. While decoding, the stock model gives
    SDPA a mask that hides nothing and a pruned model gives none, so even `keep=1.0` rounds differently.
    Otherwise it is treated as Gemma 4 is.

    `auto` chooses `divprune`. Videos are supported, with video tokens.
    """

    name = "gemma4_unified"
    model_classes = ("Gemma4UnifiedForConditionalGeneration",)
    has_encoder = False
    two_way_layers, images_overrule_window = "all", True

    @property
    def _places_per_token(self) -> int:
        return 1


def _edge(images: Any, budget: int) -> int:
    """The side, in pixels, of the square that holds this many tokens."""
    return math.ceil(images.patch_size * images.pooling_kernel_size * math.sqrt(budget))
