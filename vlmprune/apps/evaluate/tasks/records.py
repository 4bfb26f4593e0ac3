"""Question files as records that know their line: JSON lines, JSON lists, delimited text and workbooks."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from vlmprune.apps.evaluate.tasks.columns import (
    MOST_TITLE_ROWS,
    LineError,
    Record,
    Table,
    column_name,
    header_rank,
)
from vlmprune.apps.evaluate.tasks.workbook import OLE, ZIP, read_workbook
from vlmprune.errors import InputError, warn
from vlmprune.io.formats import unsupported
from vlmprune.io.text import decode_as, decode_text

MAX_FILE_BYTES = 200_000_000
DELIMITERS = ",;\t|"
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
OTHER_FORMATS = {
    ".xls": "an Excel 97-2003 workbook",
    ".xlsb": "a binary Excel workbook",
    ".ods": "an OpenDocument spreadsheet",
    ".numbers": "an Apple Numbers spreadsheet",
    ".parquet": "a Parquet table",
}
FILE_SUFFIXES = (*JSON_SUFFIXES, ".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES, *OTHER_FORMATS)
"""The suffixes that mark a question file, including those of formats that are refused by name."""
NAME_THE_ENCODING = "name its encoding with --encoding, or with the task's encoding setting"


def read_records(path: Path, encoding: str | None = None) -> Table:
    """Without an `encoding`, the encoding of a file that is not Unicode is guessed, with a warning."""
    suffix = path.suffix.lower()
    # Some programs export an xlsx workbook under the old suffix.
    if suffix in OTHER_FORMATS and not (suffix == ".xls" and zipfile.is_zipfile(path)):
        raise InputError(
            f"{path} is {OTHER_FORMATS[suffix]} ({suffix}), which is not read: save it as xlsx or CSV"
        )
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is too large: the limit is {MAX_FILE_BYTES:,} bytes")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if content.startswith((ZIP, OLE)):
        if encoding is not None:
            warn(f"the encoding {encoding} is not used for {path}: a workbook states its own")
        return read_workbook(path, content)
    if suffix in WORKBOOK_SUFFIXES:
        raise unsupported(path, "an xlsx workbook")
    return _read_text(path, content, encoding)


def _read_text(path: Path, content: bytes, encoding: str | None) -> Table:
    decoded = decode_text(content) if encoding is None else decode_as(content, encoding, str(path))
    text = re.sub(r"\r\n?", "\n", decoded.text).rstrip("\x1a\x00")
    if "\x00" in text[:4]:
        raise InputError(f"{path} is not {decoded.encoding} text: if it is UTF-16, {NAME_THE_ENCODING}")
    place = f"{path}, line" if decoded.encoding == "utf-8" else f"{path} (read as {decoded.encoding}), line"
    has_cells = path.suffix.lower() not in JSON_SUFFIXES
    records: list[Record] = []
    try:
        if text.strip():
            records += _table_records(text, *_find_header(text)) if has_cells else _json_records(text)
    except LineError as error:
        raise InputError(f"{place} {error.line}: {error}") from None
    decoded.warn_of_guess(str(path), NAME_THE_ENCODING)
    return Table(records, place, has_cells)


def _json_records(text: str) -> Iterator[Record]:
    """Read JSON objects that stand one to a line, spread over several lines, or inside a list."""
    # Numbers stay as written: an answer of 1.50 is not 1.5. NaN is how pandas says that there is none.
    decoder = json.JSONDecoder(
        parse_float=str, parse_int=str, parse_constant=lambda name: None if name == "NaN" else name
    )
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


def _find_header(text: str) -> tuple[str, int]:
    for number, line in enumerate(islice(io.StringIO(text), MOST_TITLE_ROWS + 1)):
        for delimiter in DELIMITERS:
            cells = [column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if len(cells) > 1 and header_rank(cells):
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
