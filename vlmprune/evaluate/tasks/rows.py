"""A user's file of images, questions and answers, checked row by row."""

import ast
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError, OptionError, suggestion
from vlmprune.evaluate.tasks.metrics import DEFAULT_METRIC, METRICS
from vlmprune.evaluate.tasks.records import LineError, column_name, read_records
from vlmprune.io.images import open_picture
from vlmprune.io.video import is_video, open_video

COLUMNS = {
    "image": re.compile(r"(images?|pictures?|videos?|image_(path|file)s?|file_?name)(_?\d+)?"),
    "question": re.compile(r"question|prompt|query"),
    "answers": re.compile(r"(answers?|labels?)(_?\d+)?"),
}
LEAST_VQA_ANSWERS = 4  # it leaves one out, and needs three of the rest to agree


@dataclass(frozen=True)
class Row:
    id: str
    images: list[str]
    question: str
    answers: list[str]
    metric: str


def read_rows(
    path: Path, metric: str | None = None, limit: int | None = None, needs_answers: bool = True
) -> list[Row]:
    """All rows are checked, and the first `limit` have their images opened. `metric` overrides theirs."""
    if metric is not None and metric not in METRICS:
        raise OptionError(f"unknown metric {metric!r} for {path}; {suggestion(metric, METRICS)}")
    rows: list[Row] = []
    opened: set[str] = set()
    try:
        records, delimiter = read_records(path, {"question", "prompt", "query"})
        for line, cells in records:
            try:
                row = _row(cells, line, path.parent, metric, delimiter, needs_answers)
                if rows and METRICS[row.metric].aggregate is not METRICS[rows[0].metric].aggregate:
                    raise InputError("captions are scored as a set, so they need a file of their own")
                for image in [
                    x for x in row.images if x not in opened and (limit is None or len(rows) < limit)
                ]:
                    open_video(image, 1) if is_video(image) else open_picture(image)
                    opened.add(image)
            except InputError as error:
                raise LineError(line, str(error)) from None
            rows.append(row)
    except LineError as error:
        raise InputError(f"{path}, {error}") from None
    if not rows:
        raise InputError(f"{path} holds no rows")
    return rows


def _row(
    cells: list[tuple[str, Any]],
    line: int,
    folder: Path,
    metric: str | None,
    delimiter: str | None,
    needs_answers: bool,
) -> Row:
    def column(name: str) -> list[str]:
        found = [(key, value) for key, value in cells if COLUMNS[name].fullmatch(key)]
        if not found and (needs_answers or name != "answers"):
            raise InputError(
                f"there is no {name} among {', '.join(key for key, _ in cells) or 'its columns'}"
            )
        if name == "answers":  # a label is the answer only where there is no other
            found = [pair for pair in found if pair[0].startswith("answer")] or found
        splits = delimiter is not None and name != "question"
        return [
            text for key, value in found for text in _texts(name, _split(key, value) if splits else value)
        ]

    images, questions, answers = column("image"), column("question"), column("answers")
    if len(questions) != 1:
        raise InputError("the question is empty" if not questions else "there is more than one question")
    if needs_answers and not answers:
        raise InputError("there is no answer")
    named = dict(cells)
    metric = metric or column_name(named.get("metric") or "") or DEFAULT_METRIC
    _check_answers(answers, metric, delimiter)
    identity = str(named.get("id") or "").strip() or str(line)
    return Row(identity, [_locate(image, folder) for image in images], questions[0], answers, metric)


def _split(header: str, cell: str) -> object:
    """A cell holds several values as a list of quoted strings, or, under a plural header, between bars."""
    if re.match(r"\s*\[\s*['\"]", cell):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return ast.literal_eval(cell.strip())
        raise InputError(f"{cell[:60]!r} starts as a list, but is not a valid one")
    return cell.split("|") if header.endswith("s") else cell


def _texts(name: str, value: object) -> list[str]:
    texts = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and name == "answers" and "answer" in item:  # as VQA's own files have them
            item = item["answer"]
        if isinstance(item, dict | list | tuple):
            raise InputError(f"{name} must be text or a list of texts")
        if item is not None and (
            text := ("yes" if item else "no") if isinstance(item, bool) else str(item).strip()
        ):
            if re.search("[\ud800-\udfff\ufffd\x00]", text):
                raise InputError(f"{name} has a character that could not be read: save the file as UTF-8")
            texts.append(text if name == "image" else unicodedata.normalize("NFC", text))
    return texts


def _check_answers(answers: list[str], metric: str, delimiter: str | None) -> None:
    if metric not in METRICS:
        raise InputError(f"unknown metric {metric!r}; {suggestion(metric, METRICS)}")
    if metric == "vqa" and 0 < len(answers) < LEAST_VQA_ANSWERS:
        raise InputError(f"the vqa metric needs {LEAST_VQA_ANSWERS} or more people's answers; use exact")
    for answer in answers:
        if metric == "yes_no" and answer.lower().rstrip(".") not in ("yes", "no"):
            raise InputError(f"the yes_no metric needs the answer yes or no, not {answer!r}")
        if metric == "relaxed" and re.fullmatch(r"-?[\d.,]*\d,\d+%?", answer) and delimiter is not None:
            raise InputError(f"the comma in {answer!r} is ambiguous: write numbers as 1234.5")


def _locate(image: str, folder: Path) -> str:
    if "://" in image:
        raise InputError(f"images are not downloaded: replace {image} with a file's path")
    for spelling in (image, image.replace("\\", "/")):
        for form in (spelling, *(unicodedata.normalize(name, spelling) for name in ("NFC", "NFD"))):
            with suppress(OSError, RuntimeError):
                if (path := folder / Path(form).expanduser()).is_file():
                    return str(path.resolve())
    raise InputError(f"image {image} was not found from {folder}")
