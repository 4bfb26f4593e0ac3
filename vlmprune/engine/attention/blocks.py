"""Attention probabilities in blocks of queries, so that memory stays linear, and products in float32."""

from collections.abc import Iterator

import torch
from torch import Tensor

# On a CPU a block should stay near the cache, with queries enough for a quick product. An accelerator is
# bound by its launches, so there it is about as large, for each row, as a 7B model's MLP needs anyway.
CPU_LOGITS, DEVICE_LOGITS = 2**21, 2**25
LEAST_QUERIES, MOST_CPU_QUERIES = 16, 128
LONG_PROMPT = 6000  # keys; past these no block fits a CPU's cache, and a larger one rereads them less often
MASKED = torch.finfo(torch.float32).min  # finite, as a padding query may see no key at all
HAS_WIDENING_PRODUCT = "dtype" in torch.ops.aten.bmm.overloads()


def cpu_limits(keys: int) -> tuple[int, int]:
    """The most logits and queries in a block."""
    return (4 * CPU_LOGITS, 2 * MOST_CPU_QUERIES) if keys > LONG_PROMPT else (CPU_LOGITS, MOST_CPU_QUERIES)


def query_blocks(
    first: int, end: int, before: int, rows: int, heads: int, is_cpu: bool
) -> Iterator[tuple[int, int]]:
    """The queries from `first` to `end`, of which number i sees `before + i + 1` keys in each of `heads`."""
    while first < end:
        if is_cpu:
            logits, most = cpu_limits(before + end)
            size = min(logits // (rows * heads * (before + end)), most)
        else:  # early queries see few keys, so more of them fit: size * (seen + size) * heads is the limit
            seen = before + first
            size = int(((seen**2 + 4 * DEVICE_LOGITS / heads) ** 0.5 - seen) / 2)
        yield first, (first := min(first + max(size, LEAST_QUERIES), end))


def widens(states: Tensor) -> bool:
    """Whether tensor cores can multiply these as they are, and give float32."""
    return HAS_WIDENING_PRODUCT and states.is_cuda and states.dtype in (torch.float16, torch.bfloat16)


def product(left: Tensor, right: Tensor) -> Tensor:
    """In float32, where it cannot overflow, even under autocast. In 16 bits, both have four axes."""
    if torch.is_autocast_enabled(kind := left.device.type):
        with torch.autocast(kind, enabled=False):
            return product(left, right)
    if widens(left) and left.dtype == right.dtype:
        flat = torch.bmm(left.flatten(0, 1), right.flatten(0, 1), out_dtype=torch.float32)
        return flat.unflatten(0, left.shape[:2])
    return left.float() @ right.float()
