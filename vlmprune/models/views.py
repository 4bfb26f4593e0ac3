"""The part of an image that is left once a processor has padded, resized and cropped it."""

from typing import Any

from vlmprune.spans import Box


def cropped_view(processor: Any, width: int, height: int, is_frame: bool) -> Box:
    settings = getattr(processor, "video_processor" if is_frame else "image_processor", processor)
    left = top = 0.0
    if getattr(settings, "do_pad", False) and hasattr(settings, "pad_to_square"):
        side = max(width, height)
        left, top, width, height = -((side - width) // 2), -((side - height) // 2), side, side
    if not getattr(settings, "do_center_crop", False):
        return left, top, left + width, top + height
    resized = _resized(settings, width, height)
    crop = settings.crop_size["width"], settings.crop_size["height"]
    x_scale, y_scale = width / resized[0], height / resized[1]
    left += (resized[0] - crop[0]) // 2 * x_scale
    top += (resized[1] - crop[1]) // 2 * y_scale
    return left, top, left + crop[0] * x_scale, top + crop[1] * y_scale


def _resized(settings: Any, width: int, height: int) -> tuple[int, int]:
    if not settings.do_resize:
        return width, height
    size = settings.size
    if shortest := size.get("shortest_edge"):
        return int(shortest * width / min(width, height)), int(shortest * height / min(width, height))
    return size["width"], size["height"]
