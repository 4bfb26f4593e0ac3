"""Finding blank areas and printed text. Contrast is relative to the image's range, so faint text counts.

Pixels are [images, tiles, channels, height, width], and nothing here reads a value back from their device.
"""

from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, pad

CELL = 32  # pixels
MARKED, CONTRASTY = 0.07, 0.25
# Photographs reach about 0.4 and 0.05; pages and charts 0.85 and 0.1.
LEAST_ONE_SIDEDNESS, LEAST_SHARP_INK = 0.58, 0.085
SHARPEST_CELLS = 4


def value_range(values: Tensor) -> Tensor:
    """[images]: from each image's least value to its greatest."""
    flat = values.flatten(1)
    return flat.amax(dim=1) - flat.amin(dim=1)


def brightness(pixels: Tensor) -> Tensor:
    """[images, tiles, height, width]"""
    grey = pixels.float().mean(dim=2)
    return grey / value_range(grey).clamp(min=1e-6)[:, None, None, None]


def _cells(planes: Tensor, size: int) -> Tensor:
    """[images, planes, cells, values] from [images, planes, height, width], covering the edges too."""
    size = min(size, *planes.shape[2:])
    edges = (0, -planes.shape[3] % size, 0, -planes.shape[2] % size)
    whole = pad(planes, edges, mode="replicate") if any(edges) else planes
    return whole.unfold(2, size, size).unfold(3, size, size).reshape(*planes.shape[:2], -1, size * size)


def is_marked(pixels: Tensor) -> Tensor:
    """[images, tiles]: whether anything stands out from grain and shading, in any colour."""
    soft = avg_pool2d(pixels.flatten(0, 1).float(), 2)
    cells = _cells(soft, CELL // 2).unflatten(0, pixels.shape[:2])
    low, high = cells.amin(dim=4), cells.amax(dim=4)
    widest = (high.amax(dim=(1, 3)) - low.amin(dim=(1, 3))).amax(dim=1, keepdim=True)
    return (high - low).amax(dim=(2, 3)) > MARKED * widest


def fine_detail(grey: Tensor) -> Tensor:
    """[images, tiles, cells]: the root mean square of what halving the resolution would lose."""
    planes = grey.flatten(0, 1)[:, None]
    coarse = interpolate(avg_pool2d(planes, 2), planes.shape[2:], mode="bilinear")
    return _cells((planes - coarse).square().view_as(grey), CELL).mean(dim=3).sqrt()


def print_evidence(
    low: Tensor, median: Tensor, contrast: Tensor, least_contrast: Tensor | float, threshold: float
) -> Tensor:
    """[images] from statistics of [images, cells]: positive for printed text, and negative for a photograph.

    In printed text, a high-contrast cell is mostly background, so its median lies at one end of its range,
    however soft the scan. That one-sidedness runs from 0 to 1, and `threshold` depends on the cell size.
    """
    one_sidedness = ((median - low) / contrast * 2 - 1).abs()
    return ((one_sidedness - threshold) * (contrast > least_contrast)).sum(dim=1)


def holds_print(grey: Tensor, detail: Tensor) -> Tensor:
    """[images]: whether an image shows text, drawings or charts on a plain background.

    A label within a photograph is too small to affect `print_evidence`, so it is found by its sharpness.
    """
    cells = _cells(grey, CELL).flatten(1, 2)
    low, high, median = cells.amin(dim=2), cells.amax(dim=2), cells.median(dim=2).values
    contrast = (high - low).clamp(min=1e-6)
    is_printed = print_evidence(low, median, contrast, CONTRASTY, LEAST_ONE_SIDEDNESS) > 0
    ground = ((cells - median[..., None]).abs() < 0.1 * contrast[..., None]).float().mean(dim=2)
    ink = detail.flatten(1) * ((ground - 0.4) / 0.3).clamp(0, 1)
    sharpest = ink.topk(min(SHARPEST_CELLS, ink.shape[1])).values.mean(dim=1)
    return is_printed | (sharpest > LEAST_SHARP_INK)


def unevenness(pixels: Tensor, side: int) -> Tensor:
    """[images, tiles, side, side]: each patch's standard deviation, once grain is averaged out."""
    size = pixels.shape[3] // side
    soft = pixels.flatten(0, 1)[..., : side * size, : side * size].float()
    soft, size = (soft, size) if size % 2 else (avg_pool2d(soft, 2), size // 2)
    variance = avg_pool2d(soft * soft, size) - avg_pool2d(soft, size).square()
    return variance.mean(dim=1).clamp(min=0).sqrt().unflatten(0, pixels.shape[:2])
