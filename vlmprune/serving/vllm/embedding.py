"""Encoding a batch of vLLM's images and choosing their tokens. It imports nothing from vLLM."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from vlmprune.errors import UnsupportedError
from vlmprune.measure.single_image import SingleImagePruner, survivors
from vlmprune.methods.tokens.greedy import GreedyMethod
from vlmprune.methods.tokens.loops import launcher
from vlmprune.models import Family
from vlmprune.plan.plan import Plan
from vlmprune.serving.vllm.encoder import grid_arguments
from vlmprune.serving.vllm.image_plan import FIELD, ImagePlan, batch_of_one
from vlmprune.serving.vllm.positions import with_offsets


@dataclass(frozen=True)
class ImageEmbedder:
    family: Family  # it has the encoder's weights if the server's plan needs them
    servers_plan: Plan
    most_tokens: int  # of the images that are encoded together, before pruning

    def __call__(self, inputs: Mapping[str, Any], vllms_encoder: Callable[..., Any]) -> list[Tensor]:
        """For each image, the features of its surviving tokens, with their position offsets appended."""
        if FIELD not in inputs:
            raise UnsupportedError("these images did not pass through vlmprune's processor")
        image_plans = [ImagePlan.unpacked(x) for x in inputs[FIELD]]
        inputs, embeddings = {name: x for name, x in inputs.items() if name != FIELD}, []
        for group in self._groups(image_plans):
            images = [self._image(inputs, image_plans, number) for number in group]
            if self.servers_plan.encoder is None:
                features = list(vllms_encoder(**_part(inputs, image_plans, group)))
            else:
                features = self._encoded(images)
            for image, (kept, rows) in zip(images, survivors(images, features), strict=True):
                offsets = image.positions()[:, torch.tensor(image.span.positions())[kept]]
                embeddings.append(with_offsets(rows, offsets * (not image.plan.renumbers)))
            if image_plans[group.start].is_dummy:
                self._rehearse(images, features)
            del images, features  # or they would be held while the next group is encoded
        return embeddings

    def _groups(self, image_plans: Sequence[ImagePlan]) -> Iterator[range]:
        """The scheduler counts pruned tokens, so it may send more images than the encoder was profiled on."""
        first = tokens = 0
        for number, image_plan in enumerate(image_plans):
            if number and (
                tokens + len(image_plan.ids) > self.most_tokens or image_plan.plan != image_plans[first].plan
            ):
                yield range(first, number)
                first, tokens = number, 0
            tokens += len(image_plan.ids)
        yield range(first, len(image_plans))

    def _image(
        self, inputs: Mapping[str, Any], image_plans: Sequence[ImagePlan], number: int
    ) -> SingleImagePruner:
        image_plan, own = image_plans[number], _part(inputs, image_plans, range(number, number + 1))
        item = {name: x[0] if image_plan.rows[name] is None else x for name, x in own.items()}
        arguments = batch_of_one(self.family, item)
        return SingleImagePruner(self.family, image_plan.plan, image_plan.ids, arguments, image_plan.decided)

    def _encoded(self, images: Sequence[SingleImagePruner]) -> list[Tensor]:
        return [image.encode(**grid_arguments(self.family, image.inputs)) for image in images]

    def _rehearse(self, dummies: Sequence[SingleImagePruner], features: Sequence[Tensor]) -> None:
        """Run the server's plan on its worst case, so that vLLM's profile counts the plan's peak memory."""
        images = [self._worst_case(dummy) for dummy in dummies]
        if self.servers_plan.encoder is not None:
            features = self._encoded(images)
        list(survivors(images, features))
        _compile_kernels(images[0], features[0])

    def _worst_case(self, dummy: SingleImagePruner) -> SingleImagePruner:
        """vLLM's dummy images are blank, which would leave a vision method almost nothing to encode."""
        inputs = dict(dummy.inputs)
        if self.servers_plan.vision is not None:
            inputs["pixel_values"] = torch.rand_like(inputs["pixel_values"])
        image = SingleImagePruner(self.family, self.servers_plan, dummy.ids, inputs)
        if image.decided is not None:
            image.decided = torch.zeros_like(image.decided)
        return image


def _compile_kernels(image: SingleImagePruner, features: Tensor) -> None:
    """Triton compiles a greedy method's kernels once for each power of two of the tokens compared."""
    method = image.plan.tokens
    if not isinstance(method, GreedyMethod) or not image.pools or not launcher.uses_triton(features):
        return
    pool = max(image.pools, key=lambda x: len(x.candidates))
    size = min(len(pool.candidates), method.group or len(pool.candidates))
    while size > 1:
        image.pools = [replace(pool, candidates=pool.candidates[:size], count=min(pool.count, size - 1))]
        list(survivors([image], [features]))
        size = (size + 1) // 2


def _part(inputs: Mapping[str, Any], image_plans: Sequence[ImagePlan], images: range) -> dict[str, Any]:
    """A batch of inputs, cut down to these images."""

    def start(name: str, number: int) -> int:
        return sum(image_plan.rows[name] or 1 for image_plan in image_plans[:number])

    return {name: x[start(name, images.start) : start(name, images.stop)] for name, x in inputs.items()}
