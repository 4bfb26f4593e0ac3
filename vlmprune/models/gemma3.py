"""Gemma 3: one pooled tile an image, whose tokens see one another. Sliding layers rotate differently."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import Family, Inputs
from vlmprune.spans import Tile


class Gemma3(Family):
    """Gemma 3.

    Each image becomes one tile, whose tokens attend to one another in both directions. Pan-and-scan crops
    count as separate images. A prefill chunk is extended to the end of an image that it would split.

    As in any decoder with a sliding window, a sliding layer stores at most its window, whatever the budget.
    The window is measured in original positions, and entries that have left it are evicted first. If a window
    or an image needs a mask that FlashAttention cannot take, that call uses SDPA.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    model_classes = ("Gemma3ForConditionalGeneration",)
    decoders = ("gemma3_text",)
    projector_path = "model.multi_modal_projector.mm_soft_emb_norm"
    overflows_float16 = True

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        if self.config.text_config.use_bidirectional_attention:
            raise UnsupportedError("use_bidirectional_attention is not supported: text must be causal")

    @property
    def closing_token_id(self) -> int | None:
        return self.config.eoi_token_id

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        side = math.isqrt(self.config.mm_tokens_per_image)
        return self._each_image(inputs, Tile(side, side))

    def project(self, features: Tensor) -> Tensor:
        return (
            super().project(features) @ self._part("model.multi_modal_projector").mm_input_projection_weight
        )

    def images_are_bidirectional(self, inputs: Inputs) -> bool:
        return inputs.get("token_type_ids") is not None

    def for_base_model(self, inputs: dict[str, Any]) -> dict[str, Any]:
        # The model takes a dict as ready-made masks, so it does not build two for the whole conversation.
        return {**inputs, "attention_mask": {}}
