"""Finding the blocks of an image that have content, as opposed to paper with grain, dust and shading.

Contrast is relative to the image's own range, and nothing here reads a value back from its device.
"""

from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, pad

from vlmprune.methods.vision.content import CONTRASTY, print_evidence

CELL = 4  # pixels along a side that are averaged, so that grain fades
# A block has content if several cells differ faintly from its mean, or one strongly. Dust does neither.
FAINT, LEAST_CELLS, BOLD = 0.04, 4, 0.25
ABOVE_GRAIN = 6  # on noisy paper a faint cell must also be this many times the typical step between cells
FLAT = 0.002  # half a level in 255: a photograph loses only what varies less
LEAST_RANGE = 0.01  # otherwise rounding errors in a plain image would count as content
LEAST_ONE_SIDEDNESS = 0.65  # photographs are mostly below 0.6, and charts and pages above 0.75


def marked_blocks(pixels: Tensor, size: int) -> Tensor:
    """[images, rows, columns] from [images, planes, height, width], for blocks of `size` by `size` pixels."""
    step = gcd(size, CELL)
    # Each block overlaps the next by one cell, so that an edge between two blocks is not missed.
    cells, side = pad(avg_pool2d(pixels.float(), step), (0, 1, 0, 1), mode="replicate"), size // step
    blocks = cells.unfold(2, side + 1, side).unfold(3, side + 1, side).flatten(4)
    widest = (
        (cells.amax(dim=(2, 3)) - cells.amin(dim=(2, 3))).amax(dim=1).clamp(min=LEAST_RANGE)[:, None, None]
    )
    departures = (blocks - blocks.mean(dim=4, keepdim=True)).abs_().amax(dim=1)
    greatest = departures.amax(dim=3)
    faint = (ABOVE_GRAIN * _grain(cells)).clamp(FAINT * widest, BOLD / 2 * widest)
    is_spread = (departures > faint[..., None]).sum(dim=3) >= min(LEAST_CELLS, side + 1)
    on_paper = is_spread | (greatest > BOLD * widest)
    grey = blocks.mean(dim=1).flatten(1, 2)
    low, high, median = grey.amin(dim=2), grey.amax(dim=2), grey.median(dim=2).values
    contrast = (high - low).clamp(min=1e-6)
    evidence = print_evidence(low, median, contrast, CONTRASTY * widest[:, 0], LEAST_ONE_SIDEDNESS)
    is_photograph = evidence[:, None, None] < 0
    return torch.where(is_photograph, greatest > FLAT * widest, on_paper)


def _grain(cells: Tensor) -> Tensor:
    """[images, 1, 1]: the paper's noise. The smaller of the steps across and down ignores most strokes."""
    own = cells[..., :-1:3, :-1:3]
    steps = (cells[..., :-1:3, 1::3] - own).abs().minimum((cells[..., 1::3, :-1:3] - own).abs())
    return steps.flatten(1).median(dim=1).values[:, None, None]
