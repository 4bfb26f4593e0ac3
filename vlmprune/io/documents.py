"""Files of one or more pages: PDFs, and images of any kind."""

import os
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Protocol

from PIL import Image

from vlmprune.errors import InputError, OptionError, warn
from vlmprune.io import limits
from vlmprune.io.images import ImagePages
from vlmprune.plan.options import whole_number

DEFAULT_DPI, LEAST_DPI, MOST_DPI = 200, 10, 1200
MAX_TEXT = 200_000  # the characters of one page that are read
PAGED_SUFFIXES = (".pdf", ".tif", ".tiff", ".heic", ".heif", ".hif")
SUFFIXES = (
    *PAGED_SUFFIXES,
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".jp2", ".j2k", ".ppm", ".pgm", ".pbm", ".pnm", ".ico"),
)
FilePath = str | os.PathLike[str]


class Document(Protocol):
    name: str

    @property
    def is_document(self) -> bool:
        """False for a lone image."""

    def __len__(self) -> int: ...

    def size(self, number: int, dpi: int | None = None) -> tuple[int, int]:
        """A page's width and height in pixels, read without decoding it. Too large a page is refused."""

    def page(self, number: int, dpi: int | None = None) -> Image.Image:
        """`number` is from 1."""

    def close(self) -> None: ...


def open_pages(
    path: FilePath, pages: str | int | None = None, dpi: int | None = None
) -> Iterator[Image.Image]:
    """Read the pages of a PDF, TIFF or HEIC file as images, one at a time.

    Args:
        path: The file. Any other image file gives its one image.
        pages: A page number, or ranges such as `"1-3,7,10-"`, counted from 1. `None` reads every page.
        dpi: The resolution at which a PDF is drawn, from 10 to 1200. `None` means 200, or less for a very
            large page.

    Yields:
        Each page as an RGB image.
    """
    dpi = resolution(dpi)
    with open_document(path) as document:
        for number in page_numbers(document, pages):
            yield document.page(number, dpi)


def open_picture(path: FilePath) -> Image.Image:
    """Read an image as a viewer shows it: upright, in 8-bit sRGB, and on white where it is transparent.

    Args:
        path: The file. If it has several pages, the first is read, with a warning.

    Returns:
        The RGB image.
    """
    with open_document(path) as document:
        if len(document) > 1:
            message = (
                f"{document.name} has {len(document)} pages, and this is the first: open_pages gives all"
            )
            warn(message)
        return document.page(1)


def text_layer(document: Document, number: int) -> str | None:
    """The text that a PDF holds for a page, or None. It serves as a prediction, so a fault in it is none."""
    with suppress(InputError):
        text: str = document.text(number) if hasattr(document, "text") else ""
        return text[:MAX_TEXT] if text.strip() else None
    return None


def is_document(path: FilePath) -> bool:
    """Whether it is a PDF, or holds several images."""
    with open_document(path) as document:
        return document.is_document


@contextmanager
def open_document(path: FilePath, enough: int | None = None) -> Iterator[Document]:
    """Counting a TIFF's pages takes time, so it stops once there are more than `enough`."""
    name = os.fspath(path)
    document: Document
    if _is_pdf(name):
        from vlmprune.io.pdf import PdfPages

        document = PdfPages(name, DEFAULT_DPI)
    else:
        document = ImagePages(name, enough or limits.MAX_PAGES)
    with closing(document):
        if len(document) > limits.MAX_PAGES:
            raise InputError(f"{name} is too long: the limit is {limits.MAX_PAGES:,} pages, so split it")
        yield document


def _is_pdf(name: str) -> bool:
    try:
        with open(os.path.expanduser(name), "rb") as file:
            if os.fstat(file.fileno()).st_size > limits.MAX_FILE_BYTES:
                raise InputError(f"{name} is too large: the limit is {limits.MAX_FILE_BYTES:,} bytes")
            head = file.read(1024)
    except OSError as error:
        raise InputError(f"cannot open {name}: {error.strerror}") from None
    # Viewers let a PDF start after a little junk, but an image's metadata may quote one.
    return head.startswith(b"%PDF-") or (b"%PDF-" in head and name.lower().endswith(".pdf"))


def resolution(dpi: object) -> int | None:
    if dpi is not None and not LEAST_DPI <= whole_number("dpi", dpi) <= MOST_DPI:
        raise OptionError(f"dpi must be from {LEAST_DPI} to {MOST_DPI}, not {dpi}")
    return None if dpi is None else whole_number("dpi", dpi)


def page_ranges(pages: str | int) -> list[range]:
    ranges = []
    for part in str(pages).split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:([-\u2013])\s*([0-9]{0,9})\s*)?", part)
        first, last = (int(match[1]), int(match[3] or 10**9 if match[2] else match[1])) if match else (0, 0)
        if not 1 <= first <= last:
            raise OptionError(f"pages count from 1, and are written as in 1-3,7,10- and not {pages!r}")
        ranges.append(range(first, last + 1))
    return ranges


def page_numbers(document: Document, pages: str | int | None) -> list[int]:
    """Those of the range that it has, in order. A range does not apply to a lone image."""
    every = range(1, len(document) + 1)
    ranges = [every] if pages is None else page_ranges(pages)
    if not document.is_document:
        return [1]
    if not (numbers := [number for number in every if any(number in part for part in ranges)]):
        raise InputError(f"{document.name} has {len(document)} page(s), and none is in the range {pages}")
    return numbers
