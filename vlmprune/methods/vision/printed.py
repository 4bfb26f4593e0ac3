"""Measuring how much of an image is printed text, from one downscaled copy of it."""

from torch import Tensor

from vlmprune.devices import average_pool
from vlmprune.methods.vision.content import brightness, fine_detail, holds_print

SIDE = 384  # pixels. Every view is brought to this, so that one set of constants serves all families
CELL, INK = 12, 0.1  # a cell holds text if its pixels span this share of the image's range
FULL_OF_PRINT = 0.12  # the least share of such cells in a page or a receipt
FOR_PRINT = 'kivi, ink, or novel with keep="auto"'  # the plans that keep printed text


def printed_share(pixels: Tensor) -> Tensor:
    """[images] from [images, planes, height, width]: the share of cells with print; 0 for a photograph."""
    grey = brightness(average_pool(pixels.float(), SIDE, SIDE)[:, None])
    cells = grey[:, 0].unflatten(1, (-1, CELL)).unflatten(3, (-1, CELL))
    is_inked = cells.amax(dim=(2, 4)) - cells.amin(dim=(2, 4)) > INK
    return is_inked.float().mean(dim=(1, 2)) * holds_print(grey, fine_detail(grey))
