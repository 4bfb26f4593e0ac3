"""Finding the fewest tiles on which an image's text stays legible, with no read from the device."""

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d, pad

from vlmprune.methods.vision.content import CONTRASTY, brightness, fine_detail, holds_print

STRIP = 64  # pixels of a row in which strokes are counted
NEAR = 9  # rows above and below that give a row its contrast
GRAIN = 0.03  # a step between pixels below this share of the contrast is no edge
LINE_STROKES, LINE_ROWS = 2.5, 4  # the minimum of each in a line of text; fewer rows are a dotted rule
DENSEST_ROWS = 24  # this many rows decide the pitch, so that one stray pattern cannot
SMALL_PRINT = 0.2  # the quantile of the rows' line heights that must stay legible
# The height is clamped to these multiples of the pitch, because large text distorts its measurement.
HEIGHT_TO_PITCH = 0.6, 1.5
LEGIBLE = 5.0, 7.0  # the height and the pitch, in pixels, that must be left


def joined(tiles: Tensor) -> Tensor:
    """[images, channels, height, width] from [images, rows, columns, channels, height, width]."""
    return tiles.permute(0, 3, 1, 4, 2, 5).flatten(4, 5).flatten(2, 3)


def legible_mosaics(tiles: Tensor) -> Tensor:
    """[images, 2]: the fewest tiles down and across that leave the print legible. A photograph keeps all."""
    grey, sizes = brightness(tiles.flatten(1, 2)), print_size(joined(tiles))
    given = torch.stack([torch.full_like(sizes[:, 0], x) for x in tiles.shape[1:3]], dim=1)
    needed = (
        torch.stack([x / size for x, size in zip(LEGIBLE, sizes.T, strict=True)], dim=1).clamp(max=1) * given
    )
    # One tile would only repeat the thumbnail, so the side that is shorter of space gets two.
    is_taller = (needed * (given > 1)).diff(dim=1) <= 0
    least = 1 + torch.cat([is_taller, ~is_taller], dim=1) * (needed <= 1).all(dim=1, keepdim=True)
    fewest = needed.ceil().maximum(least)
    return torch.where(holds_print(grey, fine_detail(grey))[:, None], fewest, given).long()


def print_size(pictures: Tensor) -> Tensor:
    """[images, 2] from [images, channels, height, width]: the height of small print, and its strokes' pitch.

    Both are in pixels, and tend to be too low. Text that is too large to measure gets the largest size.
    """
    grey = brightness(pictures[:, None])[:, 0]
    strips = pad(grey, (0, -grey.shape[2] % STRIP), mode="replicate").unflatten(2, (-1, STRIP))
    contrast = _greatest_near(strips.amax(dim=3)) + _greatest_near(-strips.amin(dim=3))
    edges = (strips.diff(dim=3).abs() - GRAIN * contrast[..., None]).clamp_(min=0).sum(dim=3)
    strokes = edges / (2 * contrast.clamp(min=CONTRASTY)) * (contrast > CONTRASTY)
    in_line = (strokes >= LINE_STROKES) & (strokes >= _greatest_near(strokes) / 2)
    heights = _run_lengths(in_line).float()
    is_print = heights >= LINE_ROWS
    height = heights.masked_fill(~is_print, torch.nan).flatten(1).nanquantile(SMALL_PRINT, dim=1)
    densest = (strokes * is_print).flatten(1).topk(min(DENSEST_ROWS, strokes[0].numel())).values[:, -1]
    pitch = STRIP / densest.clamp(min=LINE_STROKES)
    return torch.stack([height.nan_to_num(0).clamp(*(x * pitch for x in HEIGHT_TO_PITCH)), pitch], dim=1)


def _greatest_near(values: Tensor) -> Tensor:
    return max_pool2d(values, (2 * NEAR + 1, 1), stride=1, padding=(NEAR, 0))


def _run_lengths(marks: Tensor) -> Tensor:
    """For each mark of [images, rows, strips]: the length of its run down the strip."""
    rows = torch.arange(marks.shape[1], device=marks.device)[:, None]
    before = torch.where(marks, -1, rows).cummax(dim=1).values
    after = torch.where(marks, len(rows), rows).flip(1).cummin(dim=1).values.flip(1)
    return (after - before - 1).clamp_(min=0)
