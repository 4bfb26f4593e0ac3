"""Images, shaded by a value for each of their tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from vlmprune.errors import InputError
from vlmprune.report import ImageReport, Report

Images = Image.Image | Sequence[Image.Image]
DARKEST, THUMBNAIL_WEIGHT = 40, 0.33
HEAT = {"black": "#140b34", "mid": "#d1434f", "white": "#fcf3a0"}
HOTTEST = 0.98  # as a quantile: one or two tokens often take most of the attention
GAP, PANELS_ACROSS = 8, 4
MAX_SHEET_HEIGHT = 1024


def overlay(pictures: Images, report: Report, processor: Any, row: int = 0) -> Image.Image:
    """Draw which parts of a request's images were kept.

    Areas that were dropped or cropped away are dark, and areas that only a thumbnail token still covers are
    half lit. Where the encoder merged patches, the brightness is the share of its work that they got.

    Args:
        pictures: The row's image or images, as they were given to the processor.
        report: The request's report.
        processor: The model's processor.
        row: Which row of the batch to draw.

    Returns:
        The shaded images, side by side.

    Example:
        ```python
        overlay(image, last_report(model), processor).save("kept.png")
        ```
    """
    if not 0 <= row < len(report.rows):
        raise InputError(f"there is no row {row} in a report of {len(report.rows)} rows")
    images = report.rows[row].images
    kept = torch.zeros(images[-1].positions()[-1] + 1 if images else 0)
    kept[[position for image in images for position in image.kept_positions]] = 1
    for image in images:
        kept[image.positions()] *= torch.tensor(image.effort())
    return dimmed(pictures, images, processor, kept)


def dimmed(images: Images, reports: Sequence[ImageReport], processor: Any, light: Tensor) -> Image.Image:
    """`light` is from 0 to 1, by position."""
    panels = []
    for image, report in _paired(images, reports):
        weights = torch.where(report.in_thumbnail(), THUMBNAIL_WEIGHT, 1.0)
        painted = _painted(image, report, processor, light[report.positions()] * weights, np.maximum)
        mask = Image.fromarray((DARKEST + (255 - DARKEST) * painted).round().astype(np.uint8))
        panels.append(Image.composite(image.convert("RGB"), Image.new("RGB", image.size), mask))
    return side_by_side(panels)


def heat_map(images: Images, reports: Sequence[ImageReport], processor: Any, values: Tensor) -> Image.Image:
    """`values` are by position. Each is spread over its token's patch, and the images share one scale."""
    pairs, densities = _paired(images, reports), []
    for image, report in pairs:
        boxes = report.boxes()
        areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1).clamp(min=1e-9)
        densities.append(_painted(image, report, processor, values[report.positions()] / areas, np.add))
    top = max(1e-30, *(float(np.quantile(density, HOTTEST)) for density in densities))
    panels = []
    for (image, _), density in zip(pairs, densities, strict=True):
        painted = (density / top).clip(max=1)
        colours = ImageOps.colorize(Image.fromarray((255 * painted).round().astype(np.uint8)), **HEAT)  # type: ignore[arg-type]
        panels.append(Image.blend(image.convert("L").convert("RGB"), colours, 0.65))
    return side_by_side(panels)


def _paired(images: Images, reports: Sequence[ImageReport]) -> list[tuple[Image.Image, ImageReport]]:
    images = [images] if isinstance(images, Image.Image) else list(images)
    if not reports or len(images) != len(reports):
        raise InputError(f"the request has {len(reports)} images, but {len(images)} were given")
    return list(zip(images, reports, strict=True))


def _painted(
    image: Image.Image, report: ImageReport, processor: Any, values: Tensor, combine: np.ufunc
) -> np.ndarray:
    """For each pixel, the values of the tokens that cover it, combined."""
    left, top, right, bottom = report.view(processor, *image.size)
    scale, origin = torch.tensor([right - left, bottom - top] * 2), torch.tensor([left, top] * 2)
    boxes = (report.boxes() * scale + origin).round().clamp(min=0).int().tolist()
    painted = np.zeros((image.height, image.width), dtype=np.float32)
    for (x0, y0, x1, y1), value in zip(boxes, values.tolist(), strict=True):
        if value:
            patch = painted[y0:y1, x0:x1]
            combine(patch, value, out=patch)
    return painted


def side_by_side(panels: list[Image.Image]) -> Image.Image:
    if len(panels) == 1:
        return panels[0]
    height = min(MAX_SHEET_HEIGHT, max(panel.height for panel in panels))
    for panel in panels:
        panel.thumbnail((panel.width, height))
    lines = [panels[i : i + PANELS_ACROSS] for i in range(0, len(panels), PANELS_ACROSS)]
    width = max(sum(panel.width + GAP for panel in line) for line in lines)
    sheet = Image.new("RGB", (width - GAP, len(lines) * (height + GAP) - GAP), "white")
    for number, line in enumerate(lines):
        left = 0
        for panel in line:
            sheet.paste(panel, (left, number * (height + GAP) + (height - panel.height) // 2))
            left += panel.width + GAP
    return sheet
