"""What differs between transformers releases."""

from collections.abc import Mapping
from inspect import signature
from typing import Any

from transformers.models.llama.modeling_llama import LlamaModel

# Renamed from past_key_values in 5.24; callers may still use either.
CACHE_KEYWORD = "cache" if "cache" in signature(LlamaModel.forward).parameters else "past_key_values"


def given_cache(inputs: Mapping[str, Any]) -> Any:
    cache = inputs.get("cache")
    return inputs.get("past_key_values") if cache is None else cache


def carries_images(inputs: Mapping[str, Any]) -> bool:
    """Whether a forward call has pixels, or the features that `generate` encodes ahead from 5.18."""
    encoded = inputs.get("mm_encoder_outputs")
    if isinstance(encoded, Mapping):
        encoded = encoded.get("image")
    return any(
        x is not None for x in (encoded, inputs.get("pixel_values"), inputs.get("image_hidden_states"))
    )


def tokens_to_crop(argument: int, seen: int) -> int:
    """`Cache.crop` takes minus the tokens to remove, and up to 5.17 also the length to keep."""
    return min(seen, -argument) if argument <= 0 else max(0, seen - argument)
