"""The model half: encoding each image, and handing the decoder its survivors at their positions."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from vllm.distributed import get_tp_group

from vlmprune.errors import UnsupportedError
from vlmprune.measure.single_image import SingleImagePruner, survivors
from vlmprune.serving.vllm.encoder import loaded_family, weightless_family
from vlmprune.serving.vllm.image_plan import FIELD, ImagePlan, batch_of_one
from vlmprune.serving.vllm.plans import served
from vlmprune.serving.vllm.positions import Offsets, prompt_positions, with_offsets
from vlmprune.serving.vllm.startup import stored_plan


class PrunedModel:
    """Goes before one of vLLM's model classes."""

    supports_mrope = True

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        self._stock().__init__(vllm_config=vllm_config, prefix=prefix)
        config, device = vllm_config.model_config, torch.empty(0).device
        self._family = weightless_family(config)
        self._has_own_encoder = served(stored_plan(config), self._family).encoder is not None
        if self._has_own_encoder:
            self._family = loaded_family(config, device)
        self._most_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._offsets = Offsets(self._most_tokens, device)

    def _stock(self) -> Any:
        return super()

    def embed_multimodal(self, **inputs: Any) -> list[Tensor]:
        if FIELD not in inputs:
            raise UnsupportedError("these images did not pass through vlmprune's processor")
        image_plans = [ImagePlan.unpacked(x) for x in inputs.pop(FIELD)]
        return [x for group in self._groups(image_plans) for x in self._embedded(inputs, image_plans, group)]

    def _groups(self, image_plans: Sequence[ImagePlan]) -> Iterator[range]:
        """The scheduler counts pruned tokens, so it may send more images than the encoder was profiled on."""
        first = tokens = 0
        for number, image_plan in enumerate(image_plans):
            if number and (
                tokens + len(image_plan.ids) > self._most_tokens or image_plan.plan != image_plans[first].plan
            ):
                yield range(first, number)
                first, tokens = number, 0
            tokens += len(image_plan.ids)
        yield range(first, len(image_plans))

    def _embedded(
        self, inputs: Mapping[str, Any], image_plans: Sequence[ImagePlan], group: range
    ) -> Iterator[Tensor]:
        images = []
        for number in group:
            image_plan, own = image_plans[number], _part(inputs, image_plans, range(number, number + 1))
            item = {name: x[0] if image_plan.rows[name] is None else x for name, x in own.items()}
            arguments = batch_of_one(self._family, item)
            images.append(
                SingleImagePruner(
                    self._family, image_plan.plan, image_plan.ids, arguments, image_plan.decided
                )
            )
        if self._has_own_encoder:
            features = [image.encode() for image in images]
        else:
            features = list(self._stock().embed_multimodal(**_part(inputs, image_plans, group)))
        for image, (kept, rows) in zip(images, survivors(images, features), strict=True):
            offsets = image.positions()[:, torch.tensor(image.span.positions())[kept]]
            # Ranks that round in different ways would choose different tokens.
            yield get_tp_group().broadcast(with_offsets(rows, offsets * (not image.plan.renumbers)))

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


def _part(inputs: Mapping[str, Any], image_plans: Sequence[ImagePlan], images: range) -> dict[str, Any]:
    """A batch of inputs, cut down to these images."""

    def start(name: str, number: int) -> int:
        return sum(image_plan.rows[name] or 1 for image_plan in image_plans[:number])

    return {name: x[start(name, images.start) : start(name, images.stop)] for name, x in inputs.items()}
