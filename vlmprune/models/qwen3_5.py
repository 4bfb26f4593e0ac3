"""Qwen3.5 and the Qwen3-VL with experts. Their images are Qwen3-VL's, and only their decoders differ."""

from vlmprune.models.qwen_vl import Qwen3VL


class Qwen35(Qwen3VL):
    name = "qwen3_5"
    model_classes = ("Qwen3_5ForConditionalGeneration", "Qwen3_5MoeForConditionalGeneration")


class Qwen3VLMoe(Qwen3VL):
    name = "qwen3_vl_moe"
    model_classes = ("Qwen3VLMoeForConditionalGeneration",)
