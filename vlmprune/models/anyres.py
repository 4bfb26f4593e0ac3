"""LLaVA's any-resolution layout: a thumbnail, then one grid, cut free of its padding, with newlines."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from vlmprune.spans import Box, Tile


def on_host(numbers: Any) -> Any:
    """Sizes or counts in one read, where taking them one by one would wait for the device each time."""
    return numbers.tolist() if isinstance(numbers, Tensor) else numbers


def anyres_grid(
    size: Sequence[int],
    pinpoints: Sequence[Sequence[int]],
    tile_pixels: int,
    side: int,
    rounded: Callable[[float], float] = lambda length: round(length, 7),
) -> Tile:
    """`size` and `pinpoints` are height by width."""
    from transformers.image_processing_utils import select_best_resolution  # slow, so not for `--help`

    height, width = (int(length) for length in size)
    canvas = select_best_resolution((height, width), pinpoints)
    rows, columns = (length // tile_pixels * side for length in canvas)
    if width / height > columns / rows:
        rows -= (rows - int(rounded(height * (columns / width)))) // 2 * 2
    else:
        columns -= (columns - int(rounded(width * (rows / height)))) // 2 * 2
    scale = min(canvas[0] / height, canvas[1] / width)
    shown = [min(length, math.ceil(own * scale)) for length, own in zip(canvas, (height, width), strict=True)]
    cell = tile_pixels / side
    area = centred(columns * cell / shown[1], rows * cell / shown[0])
    source = canvas[0] // tile_pixels, canvas[1] // tile_pixels, rows, columns
    return Tile(rows, columns, row_end=1, area=area, source=source)


def centred(width: float, height: float) -> Box:
    return (1 - width) / 2, (1 - height) / 2, (1 + width) / 2, (1 + height) / 2
