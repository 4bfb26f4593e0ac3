"""Rendering the pages of a PDF."""

import math
import os
import threading
from contextlib import closing

import pypdfium2 as pdfium
from PIL import Image

from vlmprune.errors import InputError
from vlmprune.io.images import check_size

POINTS_PER_INCH = 72
# Scanning apps often make a page one point for each pixel, and so metres wide.
MOST_DEFAULT_PIXELS = 25_000_000
_PDFIUM = threading.Lock()  # it may not be called from two threads, even on different files


class PdfPages:
    is_document = True

    def __init__(self, name: str, default_dpi: int) -> None:
        self.name, self.default_dpi = name, default_dpi
        with _PDFIUM:
            try:
                self._file = pdfium.PdfDocument(os.path.expanduser(name))
                self._file.init_forms()  # or what was typed into a form would not show
            except pdfium.PdfiumError as error:
                if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                    raise InputError(f"{name} is locked with a password: save an unlocked copy") from None
                raise InputError(f"{name} is a damaged PDF, or has no pages") from None
            self._count = len(self._file)

    def __len__(self) -> int:
        return self._count

    def page(self, number: int, dpi: int | None = None) -> Image.Image:
        name = f"{self.name}, page {number}"
        try:
            with _PDFIUM, closing(self._file[number - 1]) as page:
                width, height = page.get_size()
                scale = (dpi or self.default_dpi) / POINTS_PER_INCH
                if dpi is None:
                    scale = min(scale, math.sqrt(MOST_DEFAULT_PIXELS / max(1, width * height)))
                resolution = f"{name} at {scale * POINTS_PER_INCH:.0f} dpi"
                check_size(resolution, math.ceil(width * scale), math.ceil(height * scale))
                with closing(page.render(scale=scale)) as bitmap:
                    image: Image.Image = bitmap.to_pil().convert("RGB")  # a copy, which outlives the bitmap
        except pdfium.PdfiumError:
            raise InputError(f"{name} is damaged") from None
        return image

    def text(self, number: int) -> str:
        """The page's text layer. A word that a hyphen breaks at the end of a line is joined."""
        try:
            with _PDFIUM, closing(self._file[number - 1]) as page, closing(page.get_textpage()) as layer:
                text: str = layer.get_text_range()
        except pdfium.PdfiumError:
            raise InputError(f"{self.name}, page {number} is damaged") from None
        return text.replace("\ufffe", "").replace("\x02", "")

    def close(self) -> None:
        with _PDFIUM:
            self._file.close()
