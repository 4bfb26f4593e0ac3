"""A LLaVA of real depth and token counts with random weights, and requests for it."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import AutoModelForImageTextToText, LlavaConfig

IMAGE_ID, VOCABULARY = 1, 1000
PIXELS, PATCH = 336, 14
TOKENS_PER_IMAGE = (PIXELS // PATCH) ** 2


@dataclass(frozen=True)
class Shape:
    width: int
    device: torch.device
    dtype: torch.dtype

    def model(self, layers: int) -> Any:
        """LLaVA-1.5's proportions. The encoder is token-sized, so that the decoder is what gets timed."""
        config = LlavaConfig(
            text_config={
                "model_type": "llama",
                "vocab_size": VOCABULARY,
                "hidden_size": self.width,
                "intermediate_size": self.width * 43 // 16,
                "num_attention_heads": min(32, max(1, self.width // 64)),
                "num_hidden_layers": layers,
                "max_position_embeddings": 2**16,
                "eos_token_id": None,
            },
            vision_config={
                "model_type": "clip_vision_model",
                "hidden_size": 32,
                "intermediate_size": 32,
                "num_attention_heads": 1,
                "num_hidden_layers": 1,
                "image_size": PIXELS,
                "patch_size": PATCH,
            },
            image_token_id=IMAGE_ID,
            vision_feature_layer=-1,
        )
        torch.manual_seed(0)
        with self.device:
            return AutoModelForImageTextToText.from_config(
                config, dtype=self.dtype, attn_implementation="sdpa"
            ).eval()

    def request(self, images: int, words: int) -> dict[str, Any]:
        """Pictures with half of the words on each side."""
        generator = torch.Generator().manual_seed(0)
        before, after = torch.randint(IMAGE_ID + 1, VOCABULARY, (words,), generator=generator).tensor_split(2)
        ids = torch.cat([before, torch.full((images * TOKENS_PER_IMAGE,), IMAGE_ID), after])[None].to(
            self.device
        )
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if images:
            pixels = torch.randn(images, 3, PIXELS, PIXELS, generator=generator)
            inputs["pixel_values"] = pixels.to(self.device, self.dtype)
        return inputs
