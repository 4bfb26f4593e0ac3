"""Text files as editors and spreadsheets save them."""

import codecs
from contextlib import suppress


def decode_text(content: bytes) -> str:
    """UTF-16 or UTF-8, with or without a byte order mark, and else Windows' Western code page."""
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    with suppress(UnicodeDecodeError):
        return content.decode("utf-8-sig")
    return content.decode("cp1252", errors="replace")
