"""What pixels say of an image. Contrasts are shares of the image's own range, so faint print counts."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, interpolate, unfold

CELL = 32  # pixels
MARKED, CONTRASTY = 0.07, 0.25
# Photographs reach about 0.4 and 0.05; pages and charts 0.85 and 0.1.
LEAST_ONE_SIDEDNESS, LEAST_SHARP_INK = 0.58, 0.085
SHARPEST_CELLS = 4


def brightness(pixels: Tensor) -> Tensor:
    """[tiles, 1, height, width] for the tiles of one image."""
    grey = pixels.float().mean(dim=1, keepdim=True)
    return grey / (grey.max() - grey.min()).clamp(min=1e-6)


def _cells(planes: Tensor, size: int) -> Tensor:
    """[tiles, cells, values], covering the edges too."""
    size = min(size, *planes.shape[2:])
    edges = (0, -planes.shape[3] % size, 0, -planes.shape[2] % size)
    whole = torch.nn.functional.pad(planes, edges, mode="replicate")
    return unfold(whole, size, stride=size).mT


def is_marked(pixels: Tensor) -> Tensor:
    """[tiles]: whether anything stands out from grain and shading, in any colour."""
    soft = avg_pool2d(pixels.float(), 2)
    cells = _cells(soft.flatten(0, 1)[:, None], CELL // 2)
    contrast = (cells.amax(dim=2) - cells.amin(dim=2)).view(len(pixels), -1).amax(dim=1)
    return contrast > MARKED * (soft.amax(dim=(0, 2, 3)) - soft.amin(dim=(0, 2, 3))).max()


def fine_detail(grey: Tensor) -> Tensor:
    """[tiles, cells]: the root mean square of what halving the resolution would lose."""
    coarse = interpolate(avg_pool2d(grey, 2), grey.shape[2:], mode="bilinear")
    return _cells((grey - coarse).square(), CELL).mean(dim=2).sqrt()


def holds_print(grey: Tensor) -> bool:
    """Whether these tiles show marks on a plain ground, as text, drawings and charts are.

    In print, a contrasty cell is mostly ground, so its median lies at one end of its range, however soft the
    scan. A label within a photograph is too small to sway that mean, and is found by its sharpness instead.
    """
    cells = _cells(grey, CELL).flatten(0, 1)
    (low, high), median = cells.aminmax(dim=1), cells.median(dim=1).values
    contrast = (high - low).clamp(min=1e-6)
    one_sidedness = ((median - low) / contrast * 2 - 1).abs()[contrast > CONTRASTY]
    ground = ((cells - median[:, None]).abs() < 0.1 * contrast[:, None]).float().mean(dim=1)
    ink = fine_detail(grey).flatten() * ((ground - 0.4) / 0.3).clamp(0, 1)
    sharpest = ink.topk(min(SHARPEST_CELLS, len(ink))).values.mean()
    return bool(one_sidedness.mean() > LEAST_ONE_SIDEDNESS) or bool(sharpest > LEAST_SHARP_INK)


def unevenness(pixels: Tensor, side: int) -> Tensor:
    """[tiles, side, side]: each patch's standard deviation, once grain is averaged out."""
    size = pixels.shape[2] // side
    soft = pixels[..., : side * size, : side * size].float()
    soft, size = (soft, size) if size % 2 else (avg_pool2d(soft, 2), size // 2)
    variance = avg_pool2d(soft * soft, size) - avg_pool2d(soft, size).square()
    return variance.mean(dim=1).clamp(min=0).sqrt()
