"""LLaVA-1.5 and LLaVA-Interleave: each image is cropped, padded or stretched to one square tile."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import Family, Inputs
from vlmprune.models.views import cropped_view
from vlmprune.spans import Tile

CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(Family):
    """LLaVA-1.5 and LLaVA-Interleave.

    Each image is cropped, padded or stretched to one square tile, and the encoder must be CLIP or SigLIP. Any
    decoder with a suitable structure works. Phi, Phi-3, Gemma, Granite, Cohere, Cohere 2, SmolLM3, OLMo 2 and
    Mixtral are also tested. Gemma 2 is refused, because its attention logits are soft-capped.

    The files `configs/*-llava.yaml` run methods as their authors do on LLaVA-1.5.

    `auto` chooses `novel`. A video must be passed as images of its frames.
    """

    model_classes: ClassVar[tuple[str, ...]] = ("LlavaForConditionalGeneration",)
    view = staticmethod(cropped_view)

    def __init__(self, model: Any, processor: Any = None) -> None:
        super().__init__(model, processor)
        vision = self.config.vision_config
        if vision.model_type not in CLASS_TOKENS:
            raise UnsupportedError(
                f"{type(model).__name__} with a {vision.model_type} vision tower is not supported; "
                "use CLIP or SigLIP"
            )
        self.side: int = vision.image_size // vision.patch_size
        self.class_tokens = CLASS_TOKENS[vision.model_type]

    def square(self, inputs: Inputs) -> Tile:
        strategy = inputs.get("vision_feature_select_strategy") or self.config.vision_feature_select_strategy
        return Tile(self.side, self.side, before=self.class_tokens - (strategy == "default"))

    def pictures(self, inputs: Inputs) -> Iterable[Sequence[Tile]]:
        return self._each_image(inputs, self.square(inputs))
