"""The store behind `--out`: one line for each page, keyed by the file's content, the page and the prompt."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmprune.apps.batch.pages import Page, content_digest, path_from
from vlmprune.errors import InputError, warn
from vlmprune.measure.store import STORE_VERSION, AnswerStore, Record

NOT_COMPARED = ("model",)  # a name may change, and `weights` says whether the model has


def line_for(page: Page, **fields: Any) -> Record:
    return {"file": page.file, "page": page.number, **fields, "version": STORE_VERSION}


def answer_key(line: Record) -> tuple[str, int, str]:
    return line["sha256"], line["page"], line["settings"].get("prompt")


def _place(line: Record) -> tuple[str, int, str | None]:
    return line["path"], line["page"], line.get("settings", {}).get("prompt")


@dataclass
class InputFile:
    """A file of this run."""

    name: str
    path: str  # from the folder of the answers
    last_page: int
    sha256: str | None = None  # None if it cannot be read
    pages: set[int] = field(default_factory=set)  # those that this run asks for

    def replaces(self, line: Record) -> bool:
        """Whether this run does away with a line that is about this file."""
        is_in_scope = line["page"] in self.pages or line["page"] > self.last_page
        if "answer" in line:
            return is_in_scope and self.sha256 not in (None, line["sha256"])
        return is_in_scope or "sha256" not in line  # an error without a digest is about the whole file


class AnswersFile(AnswerStore):
    line_start = b'{"file": '

    def is_valid(self, record: Record) -> bool:
        kinds: dict[str, type] = {"file": str, "page": int, "path": str}
        if "answer" in record:
            kinds |= {"settings": dict, "sha256": str}
        return all(isinstance(record.get(name), kind) for name, kind in kinds.items())

    def on_invalid(self, path: Path, number: int) -> None:
        remedy = "choose another --out" if number == 1 else "delete that line, or choose another --out"
        raise InputError(f"{path}, line {number} is not an answer of vlmprune run --each: {remedy}")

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

    def check(self, settings: Mapping[str, Any], prompts: Sequence[str]) -> None:
        """Refuse a file that holds anything but answers to these prompts, made with these settings."""
        for line in (x for x in self.read() if "answer" in x):
            asked = line["settings"].get("prompt")
            for name, wanted in {**settings, "prompt": asked if asked in prompts else prompts[0]}.items():
                if name not in NOT_COMPARED and (found := line["settings"].get(name)) != wanted:
                    raise InputError(
                        f"{self.name} holds answers made with {_difference(name, found, wanted, line)}: "
                        "choose another --out, or go back to those settings"
                    )

    def add(self, lines: Sequence[Record]) -> None:
        self.append({**line, "path": path_from(self.path.parent, line["file"])} for line in lines)

    def resume(self, pages: Sequence[Page]) -> list[Page]:
        """Bring the lines up to date with the input files, and return the pages that still lack an answer."""
        if not (stored := list(self.read())):
            self.rewrite([])
            return list(pages)
        files = self._input_files(pages)
        by_path = {file.path: file for file in files.values()}
        lines = [
            line
            for line in self._after_moves(stored, by_path)
            if line["path"] not in by_path or not by_path[line["path"]].replaces(line)
        ]
        answers: dict[object, Record] = {answer_key(line): line for line in stored if "answer" in line}
        answered = {_place(x) for x in lines if "answer" in x}
        unanswered = []
        for page in pages:
            file = files[page.file]
            if (file.path, page.number, page.prompt) in answered:
                continue
            if (same := answers.get((file.sha256, page.number, page.prompt))) is not None:
                lines.append({**same, "file": file.name, "path": file.path})
            else:
                unanswered.append(page)
        if self.needs_rewrite or lines != stored:
            self.rewrite(lines)

        had_answers = {_place(line) for line in stored if "answer" in line}
        if changed := {x.file for x in unanswered if (files[x.file].path, x.number, x.prompt) in had_answers}:
            message = f"{len(changed)} file(s) changed since they were answered, and are answered again"
            warn(f"{message}; one of them is {min(changed)}")
        return unanswered

    def _input_files(self, pages: Sequence[Page]) -> dict[str, InputFile]:
        files: dict[str, InputFile] = {}
        for page in pages:
            if page.file not in files:
                files[page.file] = InputFile(page.file, path_from(self.path.parent, page.file), page.last)
                with suppress(InputError):  # the loader reports it, in the page's line
                    if os.path.isfile(page.file):
                        files[page.file].sha256 = content_digest(page.file)
            files[page.file].pages.add(page.number)
        return files

    def _after_moves(self, lines: Sequence[Record], by_path: Mapping[str, InputFile]) -> Iterator[Record]:
        """The lines, in which a file that has moved has its new name."""
        # A file is known by its content, or by its name if it could not be read when its line was written.
        known_as: dict[str | None, list[InputFile]] = {}
        for file in by_path.values():
            known_as.setdefault(file.sha256, []).append(file)
            known_as.setdefault(file.name, []).append(file)
        taken = {_place(line) for line in lines if "answer" in line}
        for line in lines:
            for file in () if line["path"] in by_path else known_as.get(line.get("sha256", line["file"]), ()):
                has_moved = file.name == line["file"] or not os.path.exists(self.path.parent / line["path"])
                if has_moved and (file.path, *_place(line)[1:]) not in taken:
                    taken.add((file.path, *_place(line)[1:]))
                    yield {**line, "file": file.name, "path": file.path}
                    break
            else:
                yield line


def _difference(name: str, found: object, wanted: object, line: Record) -> str:
    if name == "weights":
        return f"another model ({line['settings'].get('model')}, whose weights or settings differ)"
    return f"another {name} ({json.dumps(found)[:200]}, and not {json.dumps(wanted)[:200]})"
