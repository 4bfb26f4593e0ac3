"""Images, documents and folders as questions: one prompt, asked of each image or page."""

import os
from collections.abc import Sequence

from vlmprune.apps.evaluate.tasks.metrics import DEFAULT_METRIC, TRANSCRIPT
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.errors import InputError, OptionError
from vlmprune.io.documents import Document, open_document, page_numbers
from vlmprune.io.folders import list_files
from vlmprune.io.video import is_video
from vlmprune.io.visuals import split_pages, with_pages


def page_rows(
    names: Sequence[str], prompt: str, pages: str | int | None = None, metric: str | None = None
) -> list[Row]:
    """Under the `transcript` metric, each page's own text is its answer."""
    if metric not in (None, TRANSCRIPT):
        raise OptionError(f"pages have no answers for the metric {metric}: they take only {TRANSCRIPT}")
    answers: dict[str, list[str]] = {}
    for name in list_files(names):
        file, own = split_pages(name)
        path = os.path.realpath(file)
        if is_video(file) and not metric:
            answers[path] = []
            continue
        with open_document(file) as document:
            numbers = page_numbers(document, own or pages) if document.is_document else [None]
            answers |= {with_pages(path, x): [_own_text(document, x)] if metric else [] for x in numbers}
    return [Row(x, [x], prompt, own, metric or DEFAULT_METRIC) for x, own in answers.items()]


def _own_text(document: Document, number: int | None) -> str:
    text: str = document.text(number) if hasattr(document, "text") else ""
    if not text.strip():
        place = document.name + (f", page {number}" if number else "")
        raise InputError(
            f"{place} has no text layer to score against: leave it out, "
            "or give its transcript as the answer in a file of questions"
        )
    return text
