"""LLaVA-OneVision-1.5: Qwen's packed patches, before a decoder with one position a token."""

from dataclasses import replace
from typing import Any

from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.qwen_vl import QwenVL


class LlavaOnevision15(QwenVL):
    """LLaVA-OneVision-1.5.

    It has a variable-resolution encoder, and its image sizes are set as Qwen2-VL's are. Unlike Qwen2-VL, it
    has ordinary positions, so it accepts `positions="compact"`.

    `auto` chooses `novel`. Videos are supported, with video tokens.
    """

    name = "llava_onevision1_5"
    model_classes = ("LlavaOnevision15ForConditionalGeneration",)
    spatial_positions = False

    def _layout(self, module: Any) -> PatchLayout:
        return replace(super()._layout(module), class_tokens=1)
