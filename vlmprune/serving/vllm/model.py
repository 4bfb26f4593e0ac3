"""The model half: handing the decoder each image's surviving tokens at their positions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vlmprune.serving.vllm.embedding import ImageEmbedder
from vlmprune.serving.vllm.encoder import loaded_family, weightless_family
from vlmprune.serving.vllm.image_plan import FIELD, ImagePlan
from vlmprune.serving.vllm.plans import served
from vlmprune.serving.vllm.positions import Offsets, prompt_positions
from vlmprune.serving.vllm.startup import ROTARY_ROWS, stored_plan


class PrunedModel:
    """Goes before one of vLLM's model classes."""

    supports_mrope = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        self._stock().__init__(vllm_config=vllm_config, prefix=prefix)
        config, device = vllm_config.model_config, torch.empty(0).device
        self._family = weightless_family(config)
        plan = served(stored_plan(config), self._family)
        if plan.encoder is not None:
            self._family = loaded_family(config, device)
        most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._embedder = ImageEmbedder(self._family, plan, most_tokens)
        self._offsets = Offsets(most_tokens, getattr(config.hf_config, ROTARY_ROWS), device)

    def _stock(self) -> Any:
        return super()

    def embed_multimodal(self, **inputs: Any) -> list[Tensor]:
        # Ranks that round in different ways would choose different tokens.
        return [get_tp_group().broadcast(x) for x in self._embedder(inputs, self._stock().embed_multimodal)]

    def embed_input_ids(
        self, input_ids: Tensor, multimodal_embeddings: Any = None, *, is_multimodal: Tensor | None = None
    ) -> Any:
        given = () if multimodal_embeddings is None else multimodal_embeddings
        embeddings = self._offsets.take(given, is_multimodal)
        return self._stock().embed_input_ids(input_ids, embeddings, is_multimodal=is_multimodal)

    def get_mrope_input_positions(
        self, input_tokens: list[int], mm_features: Sequence[Any]
    ) -> tuple[Tensor, int]:
        images = [
            (x.mm_position.offset, ImagePlan.unpacked(x.data[FIELD].data).positions) for x in mm_features
        ]
        return prompt_positions(len(input_tokens), sorted(images, key=lambda image: image[0]))

    def forward(self, input_ids: Tensor | None, positions: Tensor, *args: Any, **kwargs: Any) -> Any:
        positions = self._offsets.applied(positions)
        own = positions if self._family.spatial_positions else positions[0]
        return self._stock().forward(input_ids, own, *args, **kwargs)
