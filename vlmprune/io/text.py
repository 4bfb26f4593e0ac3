"""Decoding text files as editors and spreadsheets save them."""

import logging
import re
from dataclasses import dataclass

from vlmprune.errors import InputError, OptionError, warn

# UnicodeDammit logs bytes that it cannot decode without naming the file. Our own messages name it.
logging.getLogger("bs4.dammit").addHandler(logging.NullHandler())


@dataclass(frozen=True)
class Decoded:
    text: str
    encoding: str
    is_guess: bool = False

    def warn_of_guess(self, name: str, remedy: str) -> None:
        """The warning quotes a sample, from which the user can tell whether the guess is right."""
        if self.is_guess and (sample := re.search(r"\w{0,12}[^\x00-\x7f][^\r\n]{0,24}", self.text)):
            message = f"{name} is not UTF-8, and was read as {self.encoding}, which gives {sample[0]!r}"
            warn(f"{message}; if that is wrong, {remedy}")


def decode_text(content: bytes) -> Decoded:
    """Decode by the byte order mark, as UTF-8, or by a guess. Undecodable bytes become U+FFFD."""
    from bs4 import UnicodeDammit

    found = UnicodeDammit(content, user_encodings=["utf-8"])
    encoding = found.original_encoding or "utf-8"
    is_guess = encoding not in ("utf-8", found.detector.sniffed_encoding)
    return Decoded(found.unicode_markup or "", encoding, is_guess)


def decode_as(content: bytes, encoding: str, name: str) -> Decoded:
    """Decode the file `name` in the encoding that the user has given."""
    try:
        return Decoded(content.decode(encoding).removeprefix("\ufeff"), encoding)
    except LookupError:
        raise OptionError(
            f"unknown encoding {encoding!r}; name one such as utf-8, utf-16, cp1252, cp1251, gbk or shift_jis"
        ) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(
            f"{name} is not {encoding} text: line {line} has the byte 0x{error.object[error.start]:02x}; "
            "name another encoding, or none to have it guessed"
        ) from None
