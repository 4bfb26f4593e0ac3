"""SDPA for decoding steps, whose number of keys differs at each step and from layer to layer.

On an H100, SDPA prefers cuDNN, which builds a plan for each new shape. `sdpa_kernel` could turn cuDNN off,
but it does so for every thread. So where SDPA would choose cuDNN, we call one of its other kernels directly.
"""

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad, scaled_dot_product_attention

MASK_ALIGNMENT = 16  # the memory-efficient kernel needs each row of a mask to start at a multiple of this


def attend_at_any_length(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float
) -> Tensor:
    """As SDPA, for as many query heads as key heads."""
    output: Tensor
    if _would_use_cudnn(query, key, value, mask) and not query.shape[3] % 8:  # SDPA pads other head sizes
        params = cuda.SDPAParams(query, key, value, mask, 0.0, False, False)
        if mask is None and cuda.can_use_flash_attention(params):
            output = torch.ops.aten._scaled_dot_product_flash_attention(query, key, value, scale=scale)[0]
            return output
        if cuda.can_use_efficient_attention(params):
            bias = None if mask is None else _as_bias(mask, query)
            efficient = torch.ops.aten._scaled_dot_product_efficient_attention
            output = efficient(query, key, value, bias, False, scale=scale)[0]
            return output
    return scaled_dot_product_attention(query, key, value, mask, scale=scale)


def _would_use_cudnn(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """A compiled step has one shape, and a step that is trained on needs SDPA's own bookkeeping."""
    if not query.is_cuda or torch.compiler.is_compiling() or torch.is_grad_enabled():
        return False
    return bool(torch._fused_sdp_choice(query, key, value, mask) == SDPBackend.CUDNN_ATTENTION.value)


def _as_bias(mask: Tensor, query: Tensor) -> Tensor:
    """The mask as SDPA hands it to the memory-efficient kernel: additive, aligned, and for every head."""
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    mask, keys = mask.to(query.dtype), mask.shape[3]
    if mask.stride(3) != 1 or any(x % MASK_ALIGNMENT for x in (*mask.stride()[:3], mask.storage_offset())):
        mask = pad(mask, (0, MASK_ALIGNMENT - keys % MASK_ALIGNMENT)).contiguous()[..., :keys]
    return mask.expand(*query.shape[:3], keys)
