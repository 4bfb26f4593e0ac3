"""What a file's name stands for in a request: an image, a video, or pages as in `report.pdf#page=2-3`."""

import os
from collections.abc import Iterable, Sequence

from PIL import Image

from vlmprune.io import limits
from vlmprune.io.documents import open_document, page_numbers, resolution, text_layer
from vlmprune.io.limits import Extent
from vlmprune.io.video import Video, VideoFile, is_video

PAGES_MARK = "#page="


def split_pages(reference: str) -> tuple[str, str | None]:
    path, mark, pages = reference.rpartition(PAGES_MARK)
    return (path, pages) if mark and not os.path.exists(reference) else (reference, None)


def with_pages(path: str, pages: str | int | None) -> str:
    return path if pages is None else f"{path}{PAGES_MARK}{pages}"


def extent_of(visual: Image.Image | Video) -> Extent:
    if isinstance(visual, Video):
        return Extent(*visual.frames[0].size, len(visual.frames))
    return Extent(*visual.size)


class VisualFile:
    """A file whose headers have been read, and whose pixels have not. It is not held open."""

    def __init__(
        self, reference: str, frames: int, dpi: int | None = None, advice: str | None = None
    ) -> None:
        """`advice` ends the message about a limit. The default suits a command line."""
        self.path, pages = split_pages(reference)
        self.advice, self._dpi = advice or limits.SEND_LESS, resolution(dpi)
        self._video = VideoFile(self.path, frames) if is_video(self.path) else None
        self._numbers: list[int] = []
        if self._video is not None:
            self.extents = [self._video.extent]
            return
        with open_document(self.path, limits.MAX_IMAGES if pages is None else None) as document:
            self._numbers, is_page = page_numbers(document, pages), document.is_document
            if is_page and advice is None:
                example = with_pages(os.path.basename(self.path), "1-3")
                self.advice = f"choose some pages, as in {example}, or answer each with run --each"
            count = len(self._numbers)
            limits.check_image_count(count, f"{self.path} gives at least {count} pages", self.advice)
            self.extents = [Extent(*document.size(x, self._dpi), is_page=is_page) for x in self._numbers]

    def decode(self) -> list[Image.Image | Video]:
        if self._video is not None:
            return [self._video.decode()]
        with open_document(self.path, self._numbers[-1]) as document:
            return [document.page(number, self._dpi) for number in self._numbers]

    def text(self) -> str:
        """The text layers of its pages, if it is a PDF."""
        if not self.extents[0].is_page:
            return ""
        with open_document(self.path, self._numbers[-1]) as document:
            return "\n".join(filter(None, (text_layer(document, number) for number in self._numbers)))


def within_limits(files: Iterable[VisualFile]) -> list[VisualFile]:
    """The files of one request. None is taken from `files` after the one that passes a limit."""
    taken = []
    for file in files:
        taken.append(file)
        limits.check_totals(extents_of(taken), file.advice)
    return taken


def extents_of(files: Sequence[VisualFile]) -> list[Extent]:
    return [extent for file in files for extent in file.extents]


def open_request(references: Iterable[str], frames: int, dpi: int | None = None) -> list[Image.Image | Video]:
    """The images, pages and videos of one request. Nothing is decoded unless all are within the limits."""
    files = within_limits(VisualFile(reference, frames, dpi) for reference in references)
    return [visual for file in files for visual in file.decode()]


def open_visuals(reference: str, frames: int, dpi: int | None = None) -> list[Image.Image | Video]:
    return open_request([reference], frames, dpi)
