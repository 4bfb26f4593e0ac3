"""LLaVA-OneVision-1.5: Qwen's packed patches, before a decoder with one position a token."""

from vlmprune.models.qwen_vl import QwenVL


class LlavaOnevision15(QwenVL):
    name = "llava_onevision1_5"
    model_classes = ("LlavaOnevision15ForConditionalGeneration",)
    decoders = ()
    spatial_positions = False
