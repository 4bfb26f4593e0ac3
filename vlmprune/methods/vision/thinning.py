"""Keeping an evenly spaced share of the blocks that could be dropped. Masks are [..., rows, columns]."""

from torch import Tensor

PARTS = 10**9  # shares are counted in whole numbers, so that every device agrees


def share_of(blocks: Tensor, share: float) -> Tensor:
    """[...]: that share of the blocks, rounded up."""
    return (blocks.sum(dim=(-2, -1)) * max(1, round(share * PARTS)) + PARTS - 1) // PARTS


def thinned(blocks: Tensor, spared: Tensor) -> Tensor:
    """The blocks, less `spared` of them that are evenly spaced in reading order."""
    numbers = blocks.flatten(-2).cumsum(dim=-1)
    total, spared = numbers[..., -1:].clamp(min=1), spared[..., None]
    return blocks & (numbers * spared // total == (numbers - 1) * spared // total).view_as(blocks)
