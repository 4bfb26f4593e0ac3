"""What the readers of question files share: the columns, and records that know their line."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

MOST_TITLE_ROWS = 20
COLUMNS = {
    "image": re.compile(r"(images?|pictures?|videos?|image_(path|file)s?|file_?name)(_?\d+)?"),
    "question": re.compile(r"question|prompt|query"),
    "answers": re.compile(r"(answers?|labels?)(_?\d+)?"),
}

Record = tuple[int, list[tuple[str, Any]]]
"""A line number, and names with their values. A name may recur."""


@dataclass(frozen=True)
class Table:
    records: list[Record]
    place: str  # A message puts the line's number after it, as in "a.csv, line".
    has_cells: bool  # If so, a list has to be written as text, which JSON has no need of.


class LineError(Exception):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(problem)
        self.line = line


def column_name(header: object) -> str:
    return re.sub(r"[\s_-]+", "_", str(header).strip().lower())


def header_rank(names: Iterable[str]) -> int:
    """How many kinds of column a row names, or 0 if the question is not among them."""
    kinds = {kind for name in names for kind, pattern in COLUMNS.items() if pattern.fullmatch(name)}
    return len(kinds) if "question" in kinds else 0
