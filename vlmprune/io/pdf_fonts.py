"""Finding the text of a PDF page that pdfium leaves blank because it has no font for it."""

import sys
import unicodedata
from contextlib import closing
from ctypes import addressof, byref, c_uint
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from vlmprune.errors import InputError, warn

FIRST_BEYOND_LATIN_1 = 0x100  # pdfium's built-in fonts have every character below this


def check_fonts(name: str, page: pdfium.PdfPage, index: int) -> None:
    """Refuse a page that loses letters or digits, and warn of one that loses only symbols.

    This alters the page's objects in memory, so the page must be drawn first.
    """
    if annotation_types(page) <= {raw.FPDF_ANNOT_LINK}:
        _check(name, page)
        return
    # The text of form fields and comments can be examined only once it is flattened into a copy of the page.
    with closing(pdfium.PdfDocument.new()) as copy:
        if not raw.FPDF_ImportPages(copy, page.pdf, str(index + 1).encode(), 0):
            _check(name, page)
            return
        with closing(copy[0]) as layered:
            raw.FPDFPage_Flatten(layered, raw.FLAT_NORMALDISPLAY)
        with closing(copy[0]) as flat:
            _check(name, flat)


def annotation_types(page: pdfium.PdfPage) -> set[int]:
    types = set()
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        types.add(raw.FPDFAnnot_GetSubtype(annotation))
        raw.FPDFPage_CloseAnnot(annotation)
    return types


def _check(name: str, page: pdfium.PdfPage) -> None:
    for font, codes, unmapped in _substituted_text(page):
        own = font.get_base_name(errors="replace")
        lost = [
            chr(x)
            for x in codes
            if x >= FIRST_BEYOND_LATIN_1
            and _is_visible(chr(x))
            and not raw.FPDFFont_GetGlyphPath(font, x, 12)
        ]
        cause = f"the font {own!r} is not embedded in the file, and no installed font can replace it"
        if any(x.isalnum() for x in lost) or len(unmapped) > len(codes):
            raise InputError(
                f"{name} has text that cannot be drawn: {cause}. "
                "Install that font or one for its script, or export the PDF again with its fonts embedded"
            )
        # pdfium draws Latin letters in place of Wingdings and Webdings.
        is_garbled = "dings" in own.lower() and "dings" not in font.get_family_name(errors="replace").lower()
        if lost or unmapped or is_garbled:
            warn(f"{name} has symbols that are missing or drawn wrongly: {cause}")


def _is_visible(character: str) -> bool:
    return character.isprintable() or unicodedata.category(character) == "Co"  # private use, as for bullets


def _substituted_text(page: pdfium.PdfPage) -> list[tuple[pdfium.PdfFont, set[int], set[int]]]:
    """Each font that is not embedded, with the characters it shows: code points, and codes that have none."""
    fonts: dict[int, Any] = {}  # by the address of the text object
    for text in page.get_objects([raw.FPDF_PAGEOBJ_TEXT]):
        font = raw.FPDFTextObj_GetFont(text)
        if not raw.FPDFFont_GetIsEmbedded(font) and _is_painted(text):
            fonts[addressof(text.raw.contents)] = font
            # The text layer omits objects of no width, such as one missing glyph. An outline gives it width.
            raw.FPDFTextObj_SetTextRenderMode(text, raw.FPDF_TEXTRENDERMODE_STROKE)
            raw.FPDFPageObj_SetStrokeWidth(text, 1)
            raw.FPDFPageObj_Transform(text, 1, 0, 0, 1, 0, 0)
    if not fonts:
        return []
    found: dict[int, tuple[pdfium.PdfFont, set[int], set[int]]] = {}
    with closing(page.get_textpage()) as layer:
        for i in range(layer.count_chars()):
            owner = raw.FPDFText_GetTextObject(layer.raw, i)
            font = owner and fonts.get(addressof(owner.contents))
            if font and ord(" ") < (code := raw.FPDFText_GetUnicode(layer.raw, i)) <= sys.maxunicode:
                if (key := addressof(font.contents)) not in found:
                    found[key] = pdfium.PdfFont(font), set(), set()
                _, codes, unmapped = found[key]
                (unmapped if raw.FPDFText_HasUnicodeMapError(layer.raw, i) else codes).add(code)
    return list(found.values())


def _is_painted(text: pdfium.PdfObject) -> bool:
    """False for the invisible text that OCR lays over a scan."""
    mode, (*colour, alpha) = raw.FPDFTextObj_GetTextRenderMode(text), [c_uint(255) for _ in range(4)]
    if mode == raw.FPDF_TEXTRENDERMODE_FILL:
        raw.FPDFPageObj_GetFillColor(text, *map(byref, colour), byref(alpha))
    return bool(mode != raw.FPDF_TEXTRENDERMODE_INVISIBLE and alpha.value)
