"""A picture with its dropped tokens dimmed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from vlmprune.errors import InputError
from vlmprune.report import ImageReport, Report

DROPPED, THUMBNAIL_ONLY, KEPT = 40, 110, 255  # brightness, of 255
GAP, PANELS_ACROSS = 8, 4
MAX_SHEET_HEIGHT = 1024


def overlay(
    pictures: Image.Image | Sequence[Image.Image], report: Report, processor: Any, row: int = 0
) -> Image.Image:
    """One row's pictures, side by side, lit where their tokens were kept.

    What was dropped or cropped away is dark, and what only a thumbnail token still covers is half lit.
    """
    pictures = [pictures] if isinstance(pictures, Image.Image) else list(pictures)
    if not 0 <= row < len(report.rows):
        raise InputError(f"there is no row {row} in a report of {len(report.rows)} rows")
    images = report.rows[row].images
    if not images or len(pictures) != len(images):
        raise InputError(
            f"row {row} of the report has {len(images)} images, but {len(pictures)} pictures were given"
        )
    panels = [_dimmed(picture, image, processor) for picture, image in zip(pictures, images, strict=True)]
    return panels[0] if len(panels) == 1 else _side_by_side(panels)


def _dimmed(picture: Image.Image, image: ImageReport, processor: Any) -> Image.Image:
    left, top, right, bottom = image._view(processor, *picture.size, image.frame is not None)
    kept = list(image.kept_indices)
    scale, origin = torch.tensor([right - left, bottom - top] * 2), torch.tensor([left, top] * 2)
    boxes = (image._span.boxes()[kept] * scale + origin).round().clamp(min=0).int().tolist()
    light = np.full((picture.height, picture.width), DROPPED, dtype=np.uint8)
    for (x0, y0, x1, y1), in_thumbnail in zip(boxes, image._span.in_thumbnail()[kept].tolist(), strict=True):
        patch = light[y0:y1, x0:x1]
        np.maximum(patch, THUMBNAIL_ONLY if in_thumbnail else KEPT, out=patch)
    return Image.composite(picture.convert("RGB"), Image.new("RGB", picture.size), Image.fromarray(light))


def _side_by_side(panels: list[Image.Image]) -> Image.Image:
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
