"""What a file's name stands for in a request: an image, a video, or pages as in `report.pdf#page=2-3`."""

import os

from PIL import Image

from vlmprune.errors import InputError
from vlmprune.io.documents import open_document, page_numbers, resolution
from vlmprune.io.video import Video, is_video, open_video

MAX_IMAGES = 64
PAGES_MARK = "#page="


def split_pages(reference: str) -> tuple[str, str | None]:
    path, mark, pages = reference.rpartition(PAGES_MARK)
    return (path, pages) if mark and not os.path.exists(reference) else (reference, None)


def with_pages(path: str, pages: str | int | None) -> str:
    return path if pages is None else f"{path}{PAGES_MARK}{pages}"


def check_image_count(count: int, found: str, advice: str = "") -> None:
    """Refuse a request with too many images. `found` starts the message, and `advice` ends it."""
    if count > MAX_IMAGES:
        raise InputError(f"{found}, and the limit for one request is {MAX_IMAGES}{advice}")


def open_visuals(reference: str, frames: int, dpi: int | None = None) -> list[Image.Image | Video]:
    path, pages = split_pages(reference)
    if is_video(path):
        return [open_video(path, frames)]
    with open_document(path) as document:
        numbers, example = page_numbers(document, pages), with_pages(os.path.basename(path), "1-3")
        advice = f": choose some, as in {example}, or answer each with run --each"
        check_image_count(len(numbers), f"{path} gives {len(numbers)} pages", advice)
        return [document.page(number, resolution(dpi)) for number in numbers]
