"""The sheet of an xlsx workbook that holds the questions, with its cells as they are shown."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, time, timedelta
from itertools import islice, repeat
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.tasks.cells import Number, RegionalDate, Unreadable
from vlmprune.apps.evaluate.tasks.columns import MOST_TITLE_ROWS, Record, Table, column_name, header_rank
from vlmprune.apps.evaluate.tasks.number_formats import show_date, show_number
from vlmprune.errors import InputError, first_line
from vlmprune.io.formats import unsupported

MAX_UNPACKED_BYTES = 50_000_000  # Pasted images are never unpacked, so they do not count.
MAX_ROWS, MAX_COLUMNS = 200_000, 256
LAST_ROW = 1_048_576  # Excel has no more.
ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
OTHER_FORMATS = {
    ".xls": "an Excel 97-2003 workbook",
    ".xlsb": "a binary Excel workbook",
    ".ods": "an OpenDocument spreadsheet",
    ".numbers": "an Apple Numbers spreadsheet",
    ".parquet": "a Parquet table",
}
# The file does not say how these look: that is up to the computer that opens it.
REGIONAL_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
# openpyxl's table of Excel's own formats leaves the separators out of these two.
MENDED_FORMATS = {
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': '"$"#,##0.00;"$"(#,##0.00);"$-"',
    "mmss.0": "mm:ss.0",
}


def other_format(path: Path, suffix: str) -> InputError:
    return InputError(
        f"{path} is {OTHER_FORMATS[suffix]} ({suffix}), which is not read: save it as xlsx or CSV"
    )


def read_workbook(path: Path, content: bytes) -> Table:
    """`content` starts with `ZIP` or `OLE`. It is known by what is in it, whatever its name."""
    import openpyxl

    if content.startswith(OLE):
        if "EncryptedPackage".encode("utf-16-le") in content:
            raise InputError(f"{path} is a locked workbook: save a copy with no password")
        if path.suffix.lower() == ".xls" or "Workbook".encode("utf-16-le") in content:
            raise other_format(path, ".xls")
        raise unsupported(path, "an xlsx workbook")
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            _check_archive(path, archive)
            # It warns of what it would lose on saving, such as drop-down lists, and we save nothing.
            warnings.filterwarnings("ignore", module="openpyxl")
            book = openpyxl.load_workbook(
                io.BytesIO(content), read_only=True, data_only=True, keep_links=False
            )
            sheet, header_row, header = _find_questions(path, book)
            xml, formulas = archive.read(sheet._worksheet_path), None
            if len(re.findall(rb"<(?:\w+:)?row[ >]", xml)) > MAX_ROWS:
                raise InputError(f"{path} is too long: the limit is {MAX_ROWS:,} rows")
            if re.search(rb"<(?:\w+:)?f[ >]", xml):  # openpyxl gives formulas or their values, never both.
                formulas = openpyxl.load_workbook(io.BytesIO(content), read_only=True, keep_links=False)
            rows = _rows(sheet, formulas and formulas[sheet.title], header_row + 1, len(header))
            records = list(_records(rows, header, _merged_down(xml)))
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as any error of zipfile, zlib, an XML parser or openpyxl.
        raise InputError(f"{path} is damaged, or is not an xlsx workbook ({first_line(error)})") from None
    return Table(records, f"{path}, sheet {sheet.title!r}, row", has_cells=True)


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
    names = {part.filename for part in parts}
    if "xl/workbook.bin" in names:
        raise other_format(path, ".xlsb")
    if {"mimetype", "content.xml"} <= names and b"spreadsheet" in archive.open("mimetype").read(100):
        raise other_format(path, ".ods")
    if any(name.endswith((".iwa", "Index.zip")) for name in names):
        raise other_format(path, ".numbers")
    if not any(name.startswith("xl/") for name in names):
        if path.suffix.lower() in OTHER_FORMATS:
            raise other_format(path, path.suffix.lower())
        raise InputError(f"{path} is a zip archive with no workbook in it")
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is too large: the limit is {MAX_UNPACKED_BYTES:,} bytes once unpacked")
    for part in parts:  # In pieces, so that a part that understates its size fails its checksum early.
        with archive.open(part) as file:
            while file.read(2**20):
                pass


def _find_questions(path: Path, book: Any) -> tuple[Any, int, list[str]]:
    """The sheet, its header's row and its columns. A sheet of notes may say question too."""
    found = []
    for sheet in book.worksheets:
        sheet.reset_dimensions()  # Some programs state them wrongly.
        top = sheet.iter_rows(max_row=5 * MOST_TITLE_ROWS, max_col=MAX_COLUMNS + 1, values_only=True)
        rows = [["" if x is None else column_name(x) for x in row] for row in top]
        if rows and header_rank(header := max(rows, key=header_rank)):
            rank = header_rank(header), sheet.sheet_state == "visible"
            found.append((rank, sheet, rows.index(header) + 1, header))
    if not found:
        raise InputError(
            f"{path}: no header row was found; it should name the columns image, question and answers"
        )
    best = [x[1:] for x in found if x[0] == max(other[0] for other in found)]
    if len(best) > 1:
        titles = ", ".join(repr(sheet.title) for sheet, _, _ in best)
        raise InputError(f"{path} has questions on several sheets ({titles}): hide or delete all but one")
    sheet, number, header = best[0]
    if header[MAX_COLUMNS]:
        raise InputError(f"{path} is too wide: the limit is {MAX_COLUMNS} columns")
    return sheet, number, header[: max(i for i, name in enumerate(header) if name) + 1]


def _rows(sheet: Any, formulas: Any, first: int, width: int) -> Iterator[tuple[int, list[object]]]:
    """Those that are not empty, with their numbers."""
    sources: Any = repeat([None] * width)
    if formulas is not None:
        formulas.reset_dimensions()
        sources = formulas.iter_rows(min_row=first, max_col=width, values_only=True)
    rows, previous = zip(sheet.iter_rows(min_row=first, max_col=width), sources, strict=False), None
    for number, (cells, written) in enumerate(islice(rows, LAST_ROW), first):
        if cells is not previous:  # One empty row stands for all that a gap leaves out.
            values = [_shown(cell, source is not None) for cell, source in zip(cells, written, strict=True)]
            if any(not isinstance(value, str) or value.strip() for value in values):
                yield number, values
        previous = cells


def _merged_down(xml: bytes) -> dict[tuple[int, int], int]:
    """The last row of each merged range, by the row and column of its first cell."""
    from openpyxl.utils import range_boundaries

    ranges = re.findall(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""", xml)
    corners: list[Any] = [range_boundaries(x.decode()) for x in ranges]
    return {(top, left - 1): bottom for left, top, _, bottom in corners}


def _records(
    rows: Iterator[tuple[int, list[object]]], header: list[str], merged: dict[tuple[int, int], int]
) -> Iterator[Record]:
    held: dict[int, tuple[int, object]] = {}  # By column: a merged cell's last row, and its value.
    for number, values in rows:
        for column, value in enumerate(values):
            if (number, column) in merged:
                held[column] = merged[number, column], value
            elif column in held and number <= held[column][0]:
                values[column] = held[column][1]
        if [column_name(value) for value in values] != header:
            yield number, [(name, value) for name, value in zip(header, values, strict=True) if name]


def _shown(cell: Any, is_written: bool) -> object:
    value = cell.value
    if value is None:
        if is_written and cell.data_type == "n":  # A formula whose result is empty text has another type.
            return Unreadable(
                f"the formula in {cell.coordinate} has no stored value: open the workbook and save it again"
            )
        return ""
    if cell.data_type == "e":
        return Unreadable(f"cell {cell.coordinate} holds the error {value}")
    if isinstance(value, bool):
        return str(value).upper()
    code = MENDED_FORMATS.get(cell.number_format, cell.number_format)
    if isinstance(value, int | float):
        return Number(show_number(value, code))
    if isinstance(value, date | time | timedelta):
        if code in REGIONAL_FORMATS or code == "General":
            return RegionalDate(show_date(value, REGIONAL_FORMATS.get(code, "yyyy-mm-dd")))
        return show_date(value, code)
    return re.sub(r"(_x000D_|\r)\n?", "\n", value)
