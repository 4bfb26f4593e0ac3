"""Turning load options into the arguments of `from_pretrained`."""

import re
from importlib.util import find_spec
from typing import Any

import torch

from vlmprune.errors import OptionError, UnsupportedError
from vlmprune.io.load_options import LoadOptions
from vlmprune.models import Family


def pretrained_arguments(
    options: LoadOptions, family: type[Family], device: torch.device, dtype: torch.dtype
) -> dict[str, Any]:
    """What cannot work here is refused now, before any weights are fetched."""
    arguments: dict[str, Any] = {"dtype": dtype, "device_map": device}
    if (backend := options.attn_implementation) is not None:
        if "flash" in backend:
            _check_flash(backend, device, dtype)
        arguments["attn_implementation"] = backend
    if options.bits is not None:
        arguments["quantization_config"] = _quantisation(options, family, dtype)
    return arguments


def _check_flash(backend: str, device: torch.device, dtype: torch.dtype) -> None:
    if device.type == "cpu" or dtype == torch.float32:
        raise OptionError(
            f"attn_implementation={backend} needs a GPU and float16 or bfloat16, and this is "
            f"{device} in {str(dtype).removeprefix('torch.')}: use sdpa"
        )
    # With the kernels package, transformers fetches a build from the Hub instead.
    if backend == "flash_attention_2" and not (find_spec("flash_attn") or find_spec("kernels")):
        raise UnsupportedError(
            f"attn_implementation={backend} needs FlashAttention: run pip install flash-attn, or use sdpa"
        )


def _quantisation(options: LoadOptions, family: type[Family], dtype: torch.dtype) -> Any:
    if find_spec("bitsandbytes") is None:
        raise UnsupportedError(
            f"load_in_{options.bits}bit needs bitsandbytes: "
            'in the checkout, run pip install ".[bitsandbytes]"'
        )
    from transformers import BitsAndBytesConfig

    # The decoder has nearly all the weights, and methods choose tokens by the encoder's features.
    all_but_decoder = [rf"(?!{re.escape(family.decoder_path)}\.).+"]
    if options.load_in_8bit:
        return BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=all_but_decoder)
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=dtype,
        llm_int8_skip_modules=all_but_decoder,
    )
