"""JSON lines, JSON lists and delimited text, as records that know their line."""

import csv
import io
import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError
from vlmprune.io.text import decode_text

MAX_FILE_BYTES = 200_000_000
MOST_TITLE_ROWS = 20
DELIMITERS = ",;\t|"

Record = tuple[int, list[tuple[str, Any]]]
"""A line number, and names with their values. A name may recur."""


class LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line}: {problem}")


def column_name(header: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(header).strip().lower())


def read_records(path: Path, marker_columns: set[str]) -> tuple[list[Record], str | None]:
    """The records, and the delimiter if there is one. The header is the first row with a marker column."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large: the limit is {MAX_FILE_BYTES:,} bytes")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith(b"PK\x03\x04"):
        raise InputError(f"{path} is a spreadsheet or an archive: save it as CSV")
    text = re.sub(r"\r\n?", "\n", decode_text(content)).rstrip("\x1a\x00")
    if not text.strip():
        return [], None
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        return list(_json_records(text)), None
    delimiter, header_row = _find_header(text, marker_columns)
    return list(_table_records(text, delimiter, header_row)), delimiter


def _json_records(text: str) -> Iterator[Record]:
    """Objects one after another, whether one to a line, spread over several, or inside a list."""
    # Numbers stay as written: an answer of 1.50 is not 1.5.
    decoder = json.JSONDecoder(parse_float=str, parse_int=str)
    between = re.compile(r"[\s,\[\]\ufeff]*")
    at, line = 0, 1
    while (start := between.match(text, at).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        try:
            value, at = decoder.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise LineError(line, f"not valid JSON: {getattr(error, 'msg', 'nested too deeply')}") from None
        if not isinstance(value, dict):
            raise LineError(line, "expected a JSON object with image, question and answers")
        yield line, [(column_name(key), item) for key, item in value.items()]
        line += text.count("\n", start, at)


def _find_header(text: str, marker_columns: set[str]) -> tuple[str, int]:
    for number, line in enumerate(islice(io.StringIO(text), MOST_TITLE_ROWS + 1)):
        for delimiter in DELIMITERS:
            cells = [column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if len(cells) > 1 and marker_columns & set(cells):
                return delimiter, number
    raise LineError(1, "no header row was found; it should name the columns image, question and answers")


def _table_records(text: str, delimiter: str, header_row: int) -> Iterator[Record]:
    lines = (line.rstrip(" \n") + "\n" for line in islice(io.StringIO(text), header_row, None))
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_row + 1
    try:
        header = [column_name(cell) for cell in next(reader)]
        line = header_row + reader.line_num + 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise LineError(
                    line, f"there are more cells than columns; put text with {delimiter!r} in quotes"
                )
            if any(cell.strip() for cell in cells) and [column_name(cell) for cell in cells] != header:
                yield line, list(zip(header, cells, strict=False))
            line = header_row + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"not valid CSV ({error}); check its quotes") from None
