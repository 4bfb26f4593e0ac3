"""Choosing a device and a dtype."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from vlmprune import __version__
from vlmprune.errors import InputError, OptionError, first_line

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


@contextmanager
def _using(name: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(f"device {name!r} cannot be used: {first_line(error)}") from None


def device_named(name: str) -> torch.device:
    """It is not touched, so a GPU gets no context."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    with _using(name):
        return torch.device(name)


def pick_device(name: str = "auto") -> torch.device:
    device = device_named(name)
    with _using(str(device)):
        torch.zeros(1, device=device).item()
    return device


def pick_dtype(name: str, device: torch.device, saved: torch.dtype | None = None) -> torch.dtype:
    """For "auto", the type that the checkpoint was `saved` in, if the device is fast in that type."""
    if name != "auto":
        if name not in DTYPES:
            raise OptionError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # most CPUs emulate 16 bits, several times slower
    if device.type == "mps" and saved == torch.bfloat16 and torch.backends.mps.is_macos_or_newer(14, 0):
        return torch.bfloat16
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native and saved != torch.float16 else torch.float16


def describe_machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    hardware = (
        torch.cuda.get_device_name(device) if device.type == "cuda" else platform.processor() or device.type
    )
    with suppress(OSError, StopIteration):  # only Linux names its CPU there
        if device.type == "cpu":
            lines = Path("/proc/cpuinfo").read_text().splitlines()
            hardware = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return {
        "hardware": hardware,
        "dtype": str(dtype).removeprefix("torch."),
        "threads": torch.get_num_threads(),
        "vlmprune": __version__,
        **{package: version(package) for package in ("torch", "transformers")},
    }


def is_out_of_memory(error: BaseException) -> bool:
    """The CPU's and MPS's allocators, and some CUDA libraries, raise a plain RuntimeError."""
    signs = ("can't allocate memory", "out of memory", "ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(x in str(error) for x in signs)


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise InputError(f"this model and request do not fit in memory: {first_line(error)}") from None
