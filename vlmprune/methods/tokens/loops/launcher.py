"""Deciding whether to use Triton, and launching its kernels. No other path imports Triton."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor

from vlmprune.errors import warn

KERNELS = "vlmprune.methods.tokens.loops.kernels"
OLDEST_GPU = (8, 0)  # that Triton supports


def uses_triton(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_available() and _runs_on(tensor.device)


def launch(
    name: str, grid: tuple[int, ...], first: Tensor, /, *others: Tensor | int, **constants: float
) -> None:
    """Run the kernel of this name, on the device of its first argument."""
    with torch.cuda.device_of(first):
        getattr(import_module(KERNELS), name)[grid](first, *others, **constants)


@cache
def _runs_on(device: torch.device) -> bool:
    if torch.version.hip or not find_spec("triton") or torch.cuda.get_device_capability(device) < OLDEST_GPU:
        return False
    try:
        # This builds Triton's driver, which needs a C compiler that slim images lack.
        import_module("triton.runtime").driver.active.get_current_target()
    except Exception as error:
        message = f"Triton cannot start, so image tokens are chosen more slowly, without it: {error}"
        warn(message)
        return False
    return True
