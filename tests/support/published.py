"""Configs with the sizes of published checkpoints, and no name."""

import torch
from transformers import AutoConfig, AutoModelForImageTextToText

CHECKPOINTS = {
    "smolvlm": ("idefics3", {"vocab_size": 49280, "use_bfloat16": False}),
    "smoldocling": ("idefics3", {"vocab_size": 49280}),
    "granite-docling": ("idefics3", {"vocab_size": 100352}),
    "smolvlm2": ("smolvlm", {"vocab_size": 49280}),
}


def config_of(checkpoint):
    kind, own = CHECKPOINTS[checkpoint]
    text = {"model_type": "llama", "num_hidden_layers": 30, "hidden_size": 576, "num_attention_heads": 9}
    vision = {"hidden_size": 768, "num_attention_heads": 12, "image_size": 512, "patch_size": 16}
    return AutoConfig.for_model(kind, text_config=text | own, vision_config=vision, scale_factor=4)


def weightless(checkpoint):
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(config_of(checkpoint))
