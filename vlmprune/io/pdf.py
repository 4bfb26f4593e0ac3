"""Rendering the pages of a PDF."""

import math
import os
import re
import threading
from contextlib import closing
from ctypes import byref, c_ulong, create_string_buffer

import pypdfium2 as pdfium
from PIL import Image
from pypdfium2 import raw

from vlmprune.errors import InputError
from vlmprune.io.limits import check_size
from vlmprune.io.pdf_fonts import annotation_types, check_fonts

POINTS_PER_INCH = 72
# Scanning apps often make a page one point for each pixel, and so metres wide.
MOST_DEFAULT_PIXELS = 25_000_000
_PDFIUM = threading.Lock()  # it may not be called from two threads, even on different files
# pdfium reveals a portfolio only through a callback, while the file is being opened.
_UNSUPPORTED: set[int] = set()
if pdfium.PdfUnspHandler.SINGLETON is None:
    pdfium.PdfUnspHandler().setup(add_default=False)
pdfium.PdfUnspHandler.SINGLETON.handlers[__name__] = _UNSUPPORTED.add


class PdfPages:
    is_document = True

    def __init__(self, name: str, default_dpi: int) -> None:
        self.name, self.default_dpi = name, default_dpi
        with _PDFIUM:
            _UNSUPPORTED.clear()
            try:
                self._file = pdfium.PdfDocument(os.path.expanduser(name))
                if reason := _why_placeholder(self._file):
                    self._file.close()
                    raise InputError(f"{name} is {reason}")
                self._file.init_forms()  # or what was typed into a form would not show
            except pdfium.PdfiumError as error:
                if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
                    raise InputError(f"{name} is locked with a password: save an unlocked copy") from None
                raise InputError(f"{name} is a damaged PDF, or has no pages") from None
            self._count = len(self._file)

    def __len__(self) -> int:
        return self._count

    def size(self, number: int, dpi: int | None = None) -> tuple[int, int]:
        return self._layout(number, dpi)[1]

    def _layout(self, number: int, dpi: int | None) -> tuple[float, tuple[int, int]]:
        """The scale at which a page is drawn, and its size in pixels. Its content is not parsed."""
        name = f"{self.name}, page {number}"
        try:
            with _PDFIUM:
                width, height = self._file.get_page_size(number - 1)
        except pdfium.PdfiumError:
            raise InputError(f"{name} is damaged") from None
        scale = (dpi or self.default_dpi) / POINTS_PER_INCH
        if dpi is None:
            scale = min(scale, math.sqrt(MOST_DEFAULT_PIXELS / max(1, width * height)))
        size = math.ceil(width * scale), math.ceil(height * scale)
        check_size(f"{name} at {scale * POINTS_PER_INCH:.0f} dpi", *size)
        return scale, size

    def page(self, number: int, dpi: int | None = None) -> Image.Image:
        name, (scale, _) = f"{self.name}, page {number}", self._layout(number, dpi)
        try:
            with _PDFIUM, closing(self._with_fields(number - 1)) as page:
                with closing(page.render(scale=scale)) as bitmap:
                    image: Image.Image = bitmap.to_pil().convert("RGB")  # a copy, which outlives the bitmap
                check_fonts(name, page, number - 1)
        except pdfium.PdfiumError:
            raise InputError(f"{name} is damaged") from None
        return image

    def _with_fields(self, index: int) -> pdfium.PdfPage:
        """Merged PDFs often have fields but no form, and pdfium draws those only once flattened."""
        page = self._file[index]
        if self._file.formenv or raw.FPDF_ANNOT_WIDGET not in annotation_types(page):
            return page
        with closing(page):
            raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)
        return self._file[index]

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


def _why_placeholder(file: pdfium.PdfDocument) -> str | None:
    """What a file that has just been opened is, if its pages only stand in for its real content."""
    if raw.FPDF_UNSP_DOC_PORTABLECOLLECTION in _UNSUPPORTED:
        return "a PDF portfolio, whose pages are only a cover: extract the files in it, and pass those"
    kind = file.get_formtype()
    if kind == raw.FORMTYPE_XFA_FULL or (kind == raw.FORMTYPE_XFA_FOREGROUND and _is_dynamic(file)):
        return "a dynamic XFA form, which cannot be drawn: print it to a new PDF from Adobe Reader"
    return None


def _is_dynamic(file: pdfium.PdfDocument) -> bool:
    """Whether an XFA form is dynamic though its catalog does not say so. A static one has fields on pages."""
    if len(file) > 1:
        return False
    with closing(file[0]) as page:
        if raw.FPDFPage_GetAnnotCount(page):
            return False
    for index in range(raw.FPDF_GetXFAPacketCount(file)):
        size = c_ulong()
        raw.FPDF_GetXFAPacketContent(file, index, None, 0, byref(size))
        packet = create_string_buffer(size.value)
        raw.FPDF_GetXFAPacketContent(file, index, packet, size, byref(size))
        if re.search(rb"<dynamicRender\s*>\s*required", packet.raw):
            return True
    return False
