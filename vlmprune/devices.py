"""Tensor operations that need care on some devices."""

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move a tensor to `device`, without waiting for the device's queue where that is safe.

    Only a copy from the host to CUDA is non-blocking. MPS could read the source after it has been freed, and
    the host could read the result of a download before it has arrived.
    """
    return tensor.to(device=device, dtype=dtype, non_blocking=tensor.is_cpu and device.type == "cuda")


def average_pool(planes: Tensor, rows: int, columns: int) -> Tensor:
    """`adaptive_avg_pool2d` for any device, since MPS refuses it unless the new sizes divide the old ones."""
    if planes.is_cuda or not (planes.shape[-2] % rows or planes.shape[-1] % columns):
        return adaptive_avg_pool2d(planes, (rows, columns))
    return _average_rows(_average_rows(planes.float(), rows).mT, columns).mT.contiguous().to(planes.dtype)


def _average_rows(planes: Tensor, rows: int) -> Tensor:
    """Each new row is the mean of the old rows that it overlaps."""
    edges = torch.arange(rows + 1)[:, None] * planes.shape[-2]
    starts, ends = edges[:-1] // rows, (edges[1:] + rows - 1) // rows
    windows = starts + torch.arange(int((ends - starts).max()))
    weights = upload((windows < ends) / (ends - starts), planes.device)
    taken = planes.index_select(-2, upload(windows.minimum(ends - 1).flatten(), planes.device))
    return taken.unflatten(-2, windows.shape).mul_(weights[..., None]).sum(dim=-2)
