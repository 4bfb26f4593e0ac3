"""Images, documents and folders as questions: one prompt, asked of each image or page."""

import os
from collections.abc import Sequence

from vlmprune.evaluate.tasks.metrics import DEFAULT_METRIC
from vlmprune.evaluate.tasks.rows import Row
from vlmprune.io.documents import open_document, page_numbers
from vlmprune.io.folders import list_files
from vlmprune.io.video import is_video
from vlmprune.io.visuals import split_pages, with_pages


def page_rows(names: Sequence[str], prompt: str, pages: str | int | None = None) -> list[Row]:
    references: list[str] = []
    for name in list_files(names):
        file, own = split_pages(name)
        path = os.path.realpath(file)
        if is_video(file):
            references.append(path)
            continue
        with open_document(file) as document:
            numbers = page_numbers(document, own or pages) if document.is_document else [None]
        references += [with_pages(path, number) for number in numbers]
    return [
        Row(reference, [reference], prompt, [], DEFAULT_METRIC) for reference in dict.fromkeys(references)
    ]
