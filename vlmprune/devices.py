"""Copying tensors between devices."""

import torch
from torch import Tensor


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a tensor to `device`, without waiting for the device's queue where that is safe.

    Only a copy from the host to CUDA is non-blocking. MPS could read the source after it has been freed, and
    the host could read the result of a download before it has arrived.
    """
    return tensor.to(device=device, dtype=dtype, non_blocking=tensor.is_cpu and device.type == "cuda")
