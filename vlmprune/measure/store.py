"""The store of answers: a JSON Lines file to which each answer is added as soon as it exists."""

import json
import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError

STORE_VERSION = 1
MAX_LINE_BYTES = 50_000_000
Record = dict[str, Any]


def as_line(record: Record) -> str:
    """Any script stays legible. What some readers take for a line break, or cannot encode, is escaped."""
    text = json.dumps(record, ensure_ascii=False) + "\n"
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


class AnswerStore(ABC):
    """A file of records that survives a kill. Subclasses say what a record holds, and how it is keyed."""

    line_start = b""  # how every line begins, which tells a line that was cut short from foreign text

    def __init__(self, path: Path) -> None:
        self.name, self.path = path, path.resolve()
        self.needs_rewrite = False  # set by reading a file whose last line a new one would run into

    @abstractmethod
    def is_valid(self, record: Record) -> bool:
        """Whether the record has the fields that this store needs."""

    @abstractmethod
    def on_invalid(self, path: Path, number: int) -> None:
        """Called with the number of a line that is no valid record. The line is skipped if this returns."""

    def read(self, path: Path | None = None) -> Iterator[Record]:
        """The records of this store's file, or of a file of the same kind that another process writes."""
        name, path = path or self.name, path.resolve() if path else self.path
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                is_unfinished = not raw.endswith(b"\n")
                if path == self.path and (is_unfinished or b"\0" in raw):
                    self.needs_rewrite = True
                if not (content := raw.strip(b" \t\r\n\0")):  # a crash of the machine can leave zeros
                    continue
                try:
                    record = json.loads(content)
                except (ValueError, RecursionError):
                    if is_unfinished and self.line_start.startswith(content[: len(self.line_start)]):
                        continue  # a kill cut the last line short
                    record = None
                if isinstance(record, dict) and (version := record.get("version")) not in (
                    None,
                    STORE_VERSION,
                ):
                    raise InputError(f"{name} has version {version}; this vlmprune reads {STORE_VERSION}")
                if isinstance(record, dict) and self.is_valid(record):
                    yield record
                else:
                    self.on_invalid(name, number)

    def append(self, records: Iterable[Record]) -> None:
        with self._explaining_failure():
            _write(self.path, "ab", records)

    def rewrite(self, records: Iterable[Record]) -> None:
        """Replace the file's records. A failure leaves the old file whole."""
        partial = self.path.with_name(f".{self.path.name}.partial")
        try:
            with self._explaining_failure():
                _write(partial, "wb", records)
                if self.path.exists():
                    shutil.copymode(self.path, partial)
                partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)
        self.needs_rewrite = False

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.name}: {error.strerror}; run again to resume") from None


def _write(path: Path, mode: str, records: Iterable[Record]) -> None:
    with path.open(mode) as file:
        file.writelines(as_line(record).encode() for record in records)
        file.flush()
        os.fsync(file.fileno())
