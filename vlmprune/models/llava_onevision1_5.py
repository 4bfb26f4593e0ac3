"""LLaVA-OneVision-1.5: Qwen's packed patches, before a decoder with one position a token."""

from dataclasses import replace
from typing import Any

from vlmprune.models.patch_layout import PatchLayout
from vlmprune.models.qwen_vl import QwenVL


class LlavaOnevision15(QwenVL):
    name = "llava_onevision1_5"
    model_classes = ("LlavaOnevision15ForConditionalGeneration",)
    spatial_positions = False

    def _layout(self, module: Any) -> PatchLayout:
        return replace(super()._layout(module), class_tokens=1)
