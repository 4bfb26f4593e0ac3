"""Text files as editors and spreadsheets save them."""

import codecs
import logging
import re
from dataclasses import dataclass

from vlmprune.errors import InputError, OptionError, warn

# Its note on bytes that it could not decode names no file, and our own messages do.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Decoded:
    text: str
    encoding: str
    is_guess: bool = False

    def warn_of_guess(self, name: str, remedy: str) -> None:
        """With a sample, by which the reader can tell at once whether the guess is right."""
        if self.is_guess and (sample := re.search(r"\w{0,12}[^\x00-\x7f][^\r\n]{0,24}", self.text)):
            message = f"{name} is not UTF-8, and was read as {self.encoding}, which gives {sample[0]!r}"
            warn(f"{message}; if that is wrong, {remedy}")


def decode_text(content: bytes) -> Decoded:
    """By its byte order mark, else as UTF-8, else by a guess. Bytes that fit nothing become U+FFFD."""
    from bs4 import UnicodeDammit

    found = UnicodeDammit(content, user_encodings=["utf-8"])
    encoding = found.original_encoding or "utf-8"
    is_guess = encoding not in ("utf-8", found.detector.sniffed_encoding)
    return Decoded(found.unicode_markup or "", encoding, is_guess)


def decode_as(content: bytes, encoding: str, name: str) -> Decoded:
    """In the encoding that the user has named for the file `name`."""
    from bs4.dammit import EncodingDetector

    codec = encoding_name(encoding)
    body, marked = EncodingDetector.strip_byte_order_mark(content)
    if marked and not encoding_name(marked).startswith(codec.removesuffix("-sig")):
        raise InputError(f"{name} is not {encoding} text: its byte order mark says {marked}")
    try:
        text = body.decode(marked or codec)
    except UnicodeDecodeError as error:
        line = body[: error.start].decode(marked or codec, "replace").count("\n") + 1
        raise InputError(
            f"{name} is not {encoding} text: line {line} has the byte 0x{body[error.start]:02x}; "
            "name another encoding, or none to have it guessed"
        ) from None
    # Most code pages take any bytes, so this mistake would raise no error.
    if not codec.startswith("utf") and not body.isascii() and "\ufffd" not in body.decode(errors="replace"):
        message = f"{name} looks like UTF-8, but is read as {encoding}, as was asked"
        warn(message)
    return Decoded(text, codec)


def encoding_name(encoding: str) -> str:
    """Python's own name for it."""
    try:
        "a".encode(encoding)  # The registry also holds codecs that are not for text, such as hex.
        return codecs.lookup(encoding).name
    except (LookupError, ValueError, TypeError):
        raise OptionError(
            f"unknown encoding {encoding!r}; name one such as utf-8, utf-16, cp1252, cp1251, gbk or shift_jis"
        ) from None
