"""A user's file of images, questions and answers, checked row by row."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.tasks.cells import Number, RegionalDate, Unreadable, cell_texts, split_cell
from vlmprune.apps.evaluate.tasks.columns import COLUMNS, column_name
from vlmprune.apps.evaluate.tasks.metrics import DEFAULT_METRIC, METRICS
from vlmprune.apps.evaluate.tasks.records import read_records
from vlmprune.errors import InputError, OptionError, suggestion, warn
from vlmprune.io.documents import LEAST_DPI, is_document, page_ranges
from vlmprune.io.video import is_video
from vlmprune.io.visuals import VisualFile, split_pages, with_pages, within_limits

LEAST_VQA_ANSWERS = 4  # it leaves one out, and needs three of the rest to agree
YES_OR_NO = {"true": "yes", "y": "yes", "1": "yes", "false": "no", "n": "no", "0": "no"}

Cells = list[tuple[str, Any]]


@dataclass(frozen=True)
class Row:
    id: str
    images: list[str]  # A document's may end in its pages, as in report.pdf#page=2-3.
    question: str
    answers: list[str]
    metric: str


def read_rows(
    path: Path,
    metric: str | None = None,
    limit: int | None = None,
    needs_answers: bool = True,
    encoding: str | None = None,
) -> list[Row]:
    """All rows are checked, and the first `limit` have their images opened. `metric` overrides theirs."""
    if metric is not None and metric not in METRICS:
        raise OptionError(f"unknown metric {metric!r} for {path}; {suggestion(metric, METRICS)}")
    table = read_records(path, encoding)
    has_pages = cache(lambda file: not is_video(file) and is_document(file))
    rows: list[Row] = []
    opened: set[str] = set()
    dated = ""
    for line, cells in table.records:
        try:
            images = _images(cells, table.has_cells, path.parent, has_pages)
            question = _question(cells)
            own_metric = metric or column_name(_single(cells, "metric")) or DEFAULT_METRIC
            given = _column(cells, "answers", table.has_cells, is_needed=needs_answers)
            if needs_answers and not given:
                raise InputError("there is no answer")
            answers = _answers(given, own_metric, table.has_cells)
            if rows and METRICS[own_metric].aggregate is not METRICS[rows[0].metric].aggregate:
                raise InputError("captions are scored as a set, so they need a file of their own")
            if limit is None or len(rows) < limit:
                # The resolution is chosen later, and the lowest is enough to find a fault in a page.
                files = within_limits(VisualFile(image, 1, LEAST_DPI) for image in images)
                for image, file in zip(images, files, strict=True):
                    if image not in opened:
                        file.decode()
                        opened.add(image)
            rows.append(Row(_single(cells, "id") or str(line), images, question, answers, own_metric))
        except (InputError, OptionError) as error:
            raise InputError(f"{table.place} {line}: {error}") from None
        if not dated and (date := next((x for x in given if isinstance(x, RegionalDate)), None)):
            dated = f"{table.place} {line}: a date in the computer's regional format is read as {date}"
    if not rows:
        raise InputError(f"{path} holds no rows")
    if dated:
        message = f"{dated}; for another form, give such cells a custom format, or type them as text"
        warn(message)
    return rows


def _values(cells: Cells, name: str, splits: bool, is_needed: bool = True) -> list[object]:
    found = [(key, value) for key, value in cells if COLUMNS[name].fullmatch(key)]
    if not found and is_needed:
        raise InputError(f"there is no {name} among {', '.join(key for key, _ in cells) or 'its columns'}")
    if name == "answers":  # a label is the answer only where there is no other
        found = [pair for pair in found if pair[0].startswith("answer")] or found
    return [split_cell(key, value) if splits else value for key, value in found]


def _column(cells: Cells, name: str, splits: bool, is_needed: bool = True) -> list[str]:
    return [text for value in _values(cells, name, splits, is_needed) for text in cell_texts(name, value)]


def _single(cells: Cells, name: str) -> str:
    value = dict(cells).get(name) or ""
    if isinstance(value, Unreadable):
        raise InputError(value.problem)
    return str(value).strip()


def _question(cells: Cells) -> str:
    if len(questions := _column(cells, "question", splits=False)) != 1:
        raise InputError("the question is empty" if not questions else "there is more than one question")
    return str(questions[0])


def _answers(given: list[str], metric: str, has_cells: bool) -> list[str]:
    """In the form that the metric compares."""
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; {suggestion(metric, METRICS)}")
    if metric == "vqa" and 0 < len(given) < LEAST_VQA_ANSWERS:
        raise InputError(f"the vqa metric needs {LEAST_VQA_ANSWERS} or more people's answers; use exact")
    answers = []
    for answer in given:
        if metric == "yes_no":
            answer = YES_OR_NO.get(answer.lower().rstrip("."), answer)
            if answer.lower().rstrip(".") not in ("yes", "no"):
                raise InputError(f"the yes_no metric needs the answer yes or no, not {answer!r}")
        if metric == "relaxed" and isinstance(answer, Number) and re.fullmatch(r"-?[\d.,]+%?", answer):
            answer = answer.replace(",", "")
        if metric == "relaxed" and has_cells and re.fullmatch(r"-?[\d.,]*\d,\d+%?", answer):
            raise InputError(f"the comma in {answer!r} is ambiguous: write numbers as 1234.5")
        answers.append(re.sub("[\xa0\u202f]", " ", str(answer)))  # A model types plain spaces.
    return answers


def _images(cells: Cells, has_cells: bool, folder: Path, has_pages: Callable[[str], bool]) -> list[str]:
    names = _column(cells, "image", has_cells)
    if not names and [] not in _values(cells, "image", has_cells):
        raise InputError("the image is empty: name a file, or write [] for a question with no image")
    located = [_locate(name, folder) for name in names]
    for file, pages in located:
        if pages is not None and not any(1 in part for part in page_ranges(pages)) and not has_pages(file):
            raise InputError(f"{file} is not a document of several pages, so it has no page {pages}")
    # Data sets of page images often note the page that each came from, which chooses nothing.
    column = [(key, value) for key, value in cells if key in ("page", "pages") and value not in (None, "")]
    own = [pages for file, pages in located if column and has_pages(file)]
    chosen = _pages(column, has_cells) if own else None
    if chosen and None not in own and chosen not in own:
        raise InputError(f"the pages are given twice, as {own[0]} after the file's name and as {chosen}")
    return [
        with_pages(file, pages or (chosen if chosen and has_pages(file) else None)) for file, pages in located
    ]


def _pages(column: Cells, has_cells: bool) -> str | None:
    values = [split_cell(key, value) if has_cells else value for key, value in column]
    # pandas writes 2 as 2.0 in a column that has gaps.
    pages = ",".join(text.removesuffix(".0") for value in values for text in cell_texts("page", value))
    if pages:
        page_ranges(pages)
    return pages or None


def _locate(image: str, folder: Path) -> tuple[str, str | None]:
    """The file, and the pages that follow its name."""
    if "://" in image:
        raise InputError(f"images are not downloaded: replace {image} with a file's path")
    for name, pages in dict.fromkeys([(image, None), split_pages(image)]):
        for spelling in (name, name.replace("\\", "/")):
            for form in (spelling, *(unicodedata.normalize(x, spelling) for x in ("NFC", "NFD"))):
                with suppress(OSError, RuntimeError):
                    if (path := folder / Path(form).expanduser()).is_file():
                        return str(path.resolve()), pages
    raise InputError(f"image {image} was not found from {folder}")
