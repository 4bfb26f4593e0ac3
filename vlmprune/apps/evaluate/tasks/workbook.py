"""The sheet of an xlsx workbook that holds the questions, with its cells as they are shown."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from datetime import date, time, timedelta
from itertools import islice
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.tasks.cells import Number, RegionalDate, Unreadable
from vlmprune.apps.evaluate.tasks.columns import MOST_TITLE_ROWS, Record, Table, column_name, header_rank
from vlmprune.apps.evaluate.tasks.number_formats import show_date, show_number
from vlmprune.errors import InputError, first_line

MAX_UNPACKED_BYTES = 50_000_000  # Pasted images are never unpacked, so they do not count.
MAX_ROWS, MAX_COLUMNS = 200_000, 256
LAST_ROW = 1_048_576  # Excel has no more.
ZIP, OLE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
# The computer that opens a workbook decides how these formats look, so they are read in ISO form.
REGIONAL_FORMATS = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}
# openpyxl's table of Excel's own formats leaves the separators out of these two.
CORRECTED_FORMATS = {
    r'_("$"* #,##0.00_)_("$"* \(#,##0.00\)_("$"* "-"??_)_(@_)': '"$"#,##0.00;"$"(#,##0.00);"$-"',
    "mmss.0": "mm:ss.0",
}


def read_workbook(path: Path, content: bytes) -> Table:
    """Read a file whose `content` starts with `ZIP` or `OLE`."""
    from openpyxl import load_workbook

    if content.startswith(OLE):  # Excel uses this container for old workbooks and for encrypted ones.
        raise InputError(
            f"{path} is locked, or is an Excel 97-2003 workbook: save a copy as xlsx, with no password"
        )
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive, warnings.catch_warnings():
            _check_archive(path, archive)
            # openpyxl warns of what it would lose on saving, such as drop-down lists, but we save nothing.
            warnings.filterwarnings("ignore", module="openpyxl")
            # It gives either formulas or their stored values, so the workbook is opened once for each.
            values, formulas = (
                load_workbook(io.BytesIO(content), read_only=True, data_only=data_only, keep_links=False)
                for data_only in (True, False)
            )
            sheet, header_row, header = _find_questions(path, values)
            xml = archive.read(sheet._worksheet_path)
            if len(re.findall(rb"<(?:\w+:)?row[ >]", xml)) > MAX_ROWS:
                raise InputError(f"{path} is too long: the limit is {MAX_ROWS:,} rows")
            rows = _rows(sheet, formulas[sheet.title], header_row + 1, len(header))
            records = list(_records(rows, header, _merged_ranges(xml)))
    except InputError:
        raise
    except Exception as error:  # Damage surfaces as any error of zipfile, zlib, an XML parser or openpyxl.
        raise InputError(f"{path} is damaged, or is not an xlsx workbook ({first_line(error)})") from None
    return Table(records, f"{path}, sheet {sheet.title!r}, row", has_cells=True)


def _check_archive(path: Path, archive: zipfile.ZipFile) -> None:
    parts = [part for part in archive.infolist() if not part.filename.startswith("xl/media/")]
    if not any(part.filename.startswith("xl/") for part in parts):
        raise InputError(f"{path} is a zip archive with no xlsx workbook in it: save it as xlsx or CSV")
    if sum(part.file_size for part in parts) > MAX_UNPACKED_BYTES:
        raise InputError(f"{path} is too large: the limit is {MAX_UNPACKED_BYTES:,} bytes once unpacked")
    for part in parts:  # Read in pieces, a part that understates its size fails its checksum early.
        with archive.open(part) as file:
            while file.read(2**20):
                pass


def _find_questions(path: Path, book: Any) -> tuple[Any, int, list[str]]:
    """Return the sheet whose header names the most known columns, the header's row, and its names."""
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
    """Yield the rows that are not empty, with their numbers."""
    formulas.reset_dimensions()
    sources = formulas.iter_rows(min_row=first, max_col=width, values_only=True)
    rows, previous = zip(sheet.iter_rows(min_row=first, max_col=width), sources, strict=False), None
    for number, (cells, written) in enumerate(islice(rows, LAST_ROW), first):
        if cells is not previous:  # openpyxl repeats one empty row for every row of a gap.
            values = [_shown(cell, source is not None) for cell, source in zip(cells, written, strict=True)]
            if any(not isinstance(value, str) or value.strip() for value in values):
                yield number, values
        previous = cells


def _merged_ranges(xml: bytes) -> dict[tuple[int, int], int]:
    """Map each merged range's first cell to its last row. openpyxl omits these in read-only mode."""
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
    code = CORRECTED_FORMATS.get(cell.number_format, cell.number_format)
    if isinstance(value, int | float):
        return Number(show_number(value, code))
    if isinstance(value, date | time | timedelta):
        if code in REGIONAL_FORMATS or code == "General":
            return RegionalDate(show_date(value, REGIONAL_FORMATS.get(code, "yyyy-mm-dd")))
        return show_date(value, code)
    return re.sub(r"(_x000D_|\r)\n?", "\n", value)
