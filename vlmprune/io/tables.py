"""Writing CSV that a spreadsheet shows as it is."""

import csv
import io
import re
from collections.abc import Iterable

# The byte order mark keeps Excel from misreading anything but ASCII.
CSV_ENCODING = "utf-8-sig"


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    csv.writer(text).writerows(map(_cell, row) for row in rows)
    return text.getvalue()


def _cell(value: object) -> object:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if not isinstance(value, str) or re.fullmatch(r"[+-]?\d+(\.\d+)?", value):
        return value
    return f"'{value}" if re.match(r"[\t\r]|\s*[=+\-@\uff1d\uff0b\uff0d\uff20]", value) else value
