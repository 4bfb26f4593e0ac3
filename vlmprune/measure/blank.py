"""Recognising a page with nothing on it, on which a model tends to invent text."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter

SIDE = 1200  # pixels; shrinking a page to this averages a scanner's noise away
MARGIN = 0.02  # the share of each edge in which a scan may have a shadow
CONTRAST = 24  # of 255: how far ink differs from the paper around it, even in faint print
WINDOW, LEAST_INK = (
    17,
    14,
)  # a character has at least this many pixels of ink in such a square; dust has fewer


def is_blank(image: Image.Image) -> bool:
    page = image.convert("RGB")
    page.thumbnail((SIDE, SIDE), Image.Resampling.BOX)
    x, y = (int(MARGIN * side) for side in page.size)
    page = page.crop((x, y, page.width - x, page.height - y))
    contrast = ImageChops.difference(page, page.filter(ImageFilter.BoxBlur(WINDOW))).split()
    strongest = ImageChops.lighter(contrast[0], ImageChops.lighter(*contrast[1:]))
    ink = strongest.point(lambda value: 255 * (value > CONTRAST))
    density = np.asarray(ink.filter(ImageFilter.BoxBlur(WINDOW // 2)))
    return bool(density.max() / 255 * WINDOW**2 < LEAST_INK)
