"""LLaVA-1.5 and LLaVA-Interleave: each image is cropped, padded or stretched to one square tile."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from vlmprune.errors import UnsupportedError
from vlmprune.models.base import Family, Inputs
from vlmprune.models.views import cropped_view
from vlmprune.spans import Tile

CLASS_TOKENS = {"clip_vision_model": 1, "siglip_vision_model": 0}


class Llava(Family):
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
