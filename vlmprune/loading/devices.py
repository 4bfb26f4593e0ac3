"""Choosing a device and a dtype."""

import torch

from vlmprune.errors import OptionError, first_line

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(f"device {name!r} cannot be used: {first_line(error)}") from None
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        if name not in DTYPES:
            raise OptionError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # most CPUs emulate 16 bits, several times slower
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float16
