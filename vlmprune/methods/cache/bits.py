"""Packing small integers into bytes. torch's own kernels lack 3 bits, and run on few devices."""

import torch
from torch import Tensor

# A number is stored in parts, each of a width that divides a byte.
WIDTHS = {2: (2,), 3: (2, 1), 4: (4,), 8: (8,)}


def _shifts(width: int, like: Tensor) -> Tensor:
    return torch.arange(0, 8, width, dtype=torch.uint8, device=like.device)[:, None, None]


def pack_bits(codes: Tensor, bits: int) -> Tensor:
    """From uint8 [..., rows, columns] to [..., rows * bits / 8, columns]."""
    parts = []
    for width in WIDTHS[bits]:
        own = (codes & (2**width - 1)).unflatten(-2, (8 // width, -1))
        parts.append((own << _shifts(width, codes)).sum(dim=-3, dtype=torch.uint8))
        codes = codes >> width
    return torch.cat(parts, dim=-2)


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    widths, rows = WIDTHS[bits], packed.shape[-2] // bits
    low, *high = (
        (part.unsqueeze(-3) >> _shifts(width, packed)).bitwise_and_(2**width - 1).flatten(-3, -2)
        for part, width in zip(packed.split([rows * x for x in widths], dim=-2), widths, strict=True)
    )
    return low.add_(high[0], alpha=2 ** widths[0]) if high else low
