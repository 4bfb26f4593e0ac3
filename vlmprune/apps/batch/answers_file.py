"""The file of answers: one JSON line for each page, which is also all that a resumed run needs."""

import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmprune.apps.batch.pages import Page, path_from
from vlmprune.apps.batch.resumption import Resumption
from vlmprune.errors import InputError, warn

ANSWERS_VERSION = 1
MAX_LINE_BYTES = 50_000_000
LINE_START = b'{"file": '
NOT_COMPARED = ("model",)  # a name may change, and `weights` says whether the model has
Line = dict[str, Any]


def line_for(page: Page, **fields: Any) -> Line:
    return {"file": page.file, "page": page.number, **fields, "version": ANSWERS_VERSION}


def as_text(lines: Sequence[Line]) -> str:
    """Any script stays legible. What some readers take for a line break, or cannot encode, is escaped."""
    text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    return re.sub("[\x7f-\x9f\u2028\u2029\ud800-\udfff]", lambda match: f"\\u{ord(match[0]):04x}", text)


class AnswersFile:
    def __init__(self, path: Path) -> None:
        self.name, self.path = path, path.resolve()

    @contextmanager
    def claimed(self) -> Iterator[None]:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists() and not self.path.is_file():
                raise InputError(f"--out must name a file, and {self.name} is not one")
            with FileLock(self.path.with_name(f".{self.path.name}.lock"), timeout=0):
                yield
        except Timeout:
            raise InputError(f"another run is writing to {self.name}") from None

    def check(self, settings: Mapping[str, Any]) -> None:
        """Refuse a file that holds anything but answers made with these settings."""
        for _, line in self._lines():
            for name, wanted in settings.items() if "answer" in line else ():
                if name not in NOT_COMPARED and (found := line["settings"].get(name)) != wanted:
                    raise InputError(
                        f"{self.name} holds answers made with {_difference(name, found, wanted, line)}: "
                        "choose another --out, or go back to those settings"
                    )

    def resume(self, pages: Sequence[Page]) -> list[Page]:
        """The pages that lack an answer. The lines that new ones will replace are taken out."""
        resumption = Resumption(pages, (line for _, line in self._lines()), self.path.parent)
        partial, has_changed = self.path.with_name(f".{self.path.name}.partial"), False
        with self._writing(), partial.open("wb") as kept:
            for raw, line in self._lines():
                if (own := resumption.carried_over(line)) is not None:
                    kept.write(raw if own == line else as_text([own]).encode())
                has_changed = has_changed or own != line
            kept.flush()
            os.fsync(kept.fileno())
            if not self.path.exists() or (not has_changed and kept.tell() == self.path.stat().st_size):
                self.path.touch()
            else:
                shutil.copymode(self.path, partial)
                partial.replace(self.path)
        partial.unlink(missing_ok=True)
        if changed := resumption.changed:
            message = f"{len(changed)} file(s) changed since they were answered, and are answered again, as"
            warn(f"{message} is {min(changed)}")
        return resumption.unanswered()

    def add(self, lines: Sequence[Line]) -> None:
        with self._writing(), self.path.open("ab") as file:
            file.write(
                as_text([{**x, "path": path_from(self.path.parent, x["file"])} for x in lines]).encode()
            )
            file.flush()
            os.fsync(file.fileno())

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InputError(f"cannot write {self.name}: {error.strerror}; run again to resume") from None

    def _lines(self) -> Iterator[tuple[bytes, Line]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, raw in enumerate(iter(lambda: file.readline(MAX_LINE_BYTES), b""), 1):
                if not (content := raw.strip(b" \t\r\n\0")):  # a crash of the machine can leave zeros
                    continue
                try:
                    line = json.loads(content)
                except (ValueError, RecursionError):
                    if not raw.endswith(b"\n") and LINE_START.startswith(content[: len(LINE_START)]):
                        continue  # a kill cut the last line short
                    line = None
                self._check_line(line, number)
                yield raw if raw.endswith(b"\n") else content + b"\n", line

    def _check_line(self, line: Any, number: int) -> None:
        kinds: dict[str, type] = {"file": str, "page": int, "path": str}
        if isinstance(line, dict) and "answer" in line:
            kinds |= {"settings": dict, "sha256": str}
        if isinstance(line, dict) and (version := line.get("version", ANSWERS_VERSION)) != ANSWERS_VERSION:
            raise InputError(f"{self.name} has version {version}; this vlmprune reads {ANSWERS_VERSION}")
        if not isinstance(line, dict) or not all(isinstance(line.get(x), kind) for x, kind in kinds.items()):
            remedy = "choose another --out" if number == 1 else "delete that line, or choose another --out"
            raise InputError(f"{self.name}, line {number} is not an answer of vlmprune run --each: {remedy}")


def _difference(name: str, found: object, wanted: object, line: Line) -> str:
    if name == "weights":
        return f"another model ({line['settings'].get('model')}, as it was then)"
    return f"another {name} ({json.dumps(found)[:200]}, and not {json.dumps(wanted)[:200]})"
