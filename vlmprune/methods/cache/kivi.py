"""KIVI (arXiv:2402.02750), for image entries."""

from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from numbers import Integral
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from vlmprune.errors import OptionError, warn
from vlmprune.methods.cache.bits import WIDTHS, pack_bits, unpack_bits
from vlmprune.methods.cache.quantising import BLOCK, Blocks, Quantiser
from vlmprune.plan.options import amount

CHANNELS = 32  # channels of a value that share one scale and zero point
ONE_CHANNEL_IN = 4  # one key channel in this many is read to rank the blocks


def _ranking_channels(width: int) -> int:
    return max(1, width // ONE_CHANNEL_IN)


@cache
def _cpu_kernel() -> ModuleType | None:
    if not find_spec("numba"):
        return None
    try:
        return import_module("vlmprune.methods.cache.kivi_cpu")
    except ImportError as error:  # Numba refuses a NumPy that is newer than itself
        message = f"Numba cannot start, so kivi decodes more slowly, without it: {error}"
        warn(message)
        return None


@dataclass(frozen=True, kw_only=True)
class KIVI(Quantiser):
    """Evict nothing, and store the image entries of the cache in a few bits.

    Paper: [KIVI, arXiv:2402.02750](https://arxiv.org/abs/2402.02750).

    Image entries are quantised in blocks of 32. Text, answers, the image entries that do not fill a block,
    and layers with a sliding window stay at full precision. A prompt attends to its own entries before they
    are quantised. It works after any vision or token method, and with batches, beams and later turns. It
    follows the paper, and has not been compared with the authors' code.

    Keys have a scale and a zero point for each channel of a block, and values have them for every 32 channels
    of an entry. These add one bit to each number, so 4 bits take 5/16 of the bytes of bfloat16.

    By default it saves memory but no time. With `read=0.1`, each KV head reads only a tenth of the blocks,
    chosen again at every step. Blocks are ranked from the quarter of the key channels that affect the queries
    most, as in [SparQ](https://arxiv.org/abs/2312.04985). When gradients are on, every block is read.

    On a CPU, the `numba` extra adds a kernel that attends to the quantised blocks directly. It takes some
    seconds to compile, once in each process. At `read=1.0` it is used only by `generate` under SDPA.
    Elsewhere, each step dequantises the blocks in plain torch, one layer at a time, which launches more
    kernels than the stock model does. It has not been timed on a GPU.

    Args:
        bits: The bits for each number in an image's keys and values. It may be 2, 3, 4 or 8.

    Example:
        ```python
        prune(model, "kivi", bits=4, read=0.1)
        ```
    """

    sized_by = "bits"

    bits: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.bits, Integral) or self.bits not in WIDTHS:
            raise OptionError(f"bits must be 2, 3, 4 or 8, not {self.bits!r}")
        self._normalise(bits=int(self.bits))
        super().__post_init__()

    def size_for(self, budget: Any) -> Any:
        """The bit width that is nearest to this share of 16 bits, counting one bit for the scales."""
        if isinstance(wanted := amount("budget", budget), int):
            return wanted
        return min(WIDTHS, key=lambda bits: abs(bits + 1 - 16 * wanted))

    def pack(self, keys: Tensor, values: Tensor) -> Blocks:
        """Outliers in keys occur in a few channels, so each key channel of a block has its own scale."""
        width = values.shape[4]
        key_codes, key_ranges = self._rounded(keys, dim=3)
        groups = values.unflatten(4, (-1, width if width % CHANNELS else CHANNELS))
        value_codes, value_ranges = self._rounded(groups, dim=5)
        codes = pack_bits(torch.stack([key_codes, value_codes.flatten(4)], dim=3), self.bits)
        return [codes, *key_ranges, *value_ranges]

    def _rounded(self, numbers: Tensor, dim: int) -> tuple[Tensor, list[Tensor]]:
        """The quantised codes, and each group's zero point and scale in 16 bits."""
        half = torch.bfloat16 if numbers.dtype == torch.bfloat16 else torch.float16
        levels, most = 2**self.bits - 1, torch.finfo(half).max
        numbers = numbers.float().clamp(-most, most)
        low, high = numbers.aminmax(dim=dim, keepdim=True)
        low, step = low.to(half), ((high - low) / levels).to(half)
        codes = (numbers - low).div_(step.float().clamp(min=1e-30)).round_().clamp_(0, levels)
        return codes.byte(), [low, step]

    def unpack(self, blocks: Blocks, like: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = unpack_bits(blocks[0], self.bits).to(like.dtype).unbind(dim=3)
        key_low, key_step, value_low, value_step = (x.to(like.dtype) for x in blocks[1:])
        values = value_low.addcmul(values.unflatten(4, (value_low.shape[4], -1)), value_step).flatten(4)
        return key_low.addcmul(keys, key_step).flatten(2, 3), values.flatten(2, 3)

    def attend_fused(
        self,
        blocks: Blocks,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor | None,
        scale: float,
    ) -> Tensor | None:
        if not queries.is_cpu or queries.dtype == torch.float64 or not (kernel := _cpu_kernel()):
            return None
        sizes = {"bits": self.bits, "read": self.read, "channels": _ranking_channels(queries.shape[3])}
        return kernel.attend(blocks, queries, keys, values, visible, scale, **sizes)

    def highest_logits(self, blocks: Blocks, queries: Tensor, present: Tensor | None) -> Tensor:
        """Estimate them from the channels that affect them most, as SparQ does (arXiv:2312.04985).

        The other channels count as the middle of their range. Ranking by the ranges alone, as Quest does
        (arXiv:2406.10774), makes a model lose its place in a transcription.
        """
        low, step = (x[:, :, :, 0].float() for x in blocks[1:3])
        queries, squares = queries.float(), step.square()
        spread = (squares if present is None else squares * present[:, None, :, None]).sum(
            dim=2, keepdim=True
        )
        sway = spread * queries.square().sum(dim=2, keepdim=True)
        channels = sway.topk(_ranking_channels(sway.shape[3])).indices

        def chosen(x: Tensor) -> Tensor:
            return x.gather(3, channels.expand(-1, -1, x.shape[2], -1))

        packed = chosen(blocks[0][:, :, :, 0].flatten(2, 3)).unflatten(2, (low.shape[2], -1))
        codes = unpack_bits(packed, self.bits).float().mul_(chosen(step)[:, :, :, None]).flatten(2, 3)
        peaks = (chosen(queries) @ codes.mT).unflatten(3, (-1, BLOCK)).amax(dim=4)
        middles = torch.full_like(sway, (2**self.bits - 1) / 2).scatter_(3, channels, 0)
        return peaks + queries @ low.addcmul(step, middles).mT
