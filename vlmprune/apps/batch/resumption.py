"""Matching the lines of an earlier run to the pages of this one."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from vlmprune.apps.batch.pages import Page, content_digest, path_from


class Resumption:
    def __init__(self, pages: Sequence[Page], lines: Iterable[dict[str, Any]], folder: Path) -> None:
        """The lines' paths start from `folder`."""
        self.folder = folder
        self.pages = {(page.file, page.number): page for page in pages}
        self.last = {page.file: page.last for page in pages}
        self.by_place = {path_from(folder, file): file for file in self.last}
        self.by_name: dict[str, list[str]] = {}
        for file in self.last:
            self.by_name.setdefault(os.path.basename(file), []).append(file)
        # Pages that have a line under their own path, which no line from elsewhere may then claim.
        self.claimed = {(self.by_place.get(x["path"]), x["page"]) for x in lines if "answer" in x}
        self.answered: set[tuple[str, int]] = set()
        self.changed: set[str] = set()

    def carried_over(self, line: dict[str, Any]) -> dict[str, Any] | None:
        """The line as it is to stay, or None if this run replaces it."""
        if (file := self.by_place.get(line["path"])) is None:
            if (file := self._moved_to(line)) is None:
                return line
            line = {**line, "file": file, "path": path_from(self.folder, file)}
            self.claimed.add((file, line["page"]))
        is_redone = (file, line["page"]) in self.pages or line["page"] > self.last[file]
        if "answer" not in line:  # one without a digest is about the whole file
            return None if is_redone or "sha256" not in line else line
        if is_redone and os.path.isfile(file) and content_digest(file) != line["sha256"]:
            self.changed.add(file)
            return None
        self.answered.add((file, line["page"]))
        return line

    def _moved_to(self, line: dict[str, Any]) -> str | None:
        """A file of this run with the line's content and name. A copy, under another name, is not one."""
        named = [line["file"]] if line["file"] in self.last else []
        if "sha256" not in line:
            return next(iter(named), None)
        others = (
            []
            if os.path.exists(self.folder / line["path"])
            else self.by_name.get(os.path.basename(line["path"]), [])
        )
        for file in (*named, *others):
            is_free = (file, line["page"]) not in self.claimed and os.path.isfile(file)
            if is_free and content_digest(file) == line["sha256"]:
                return file
        return None

    def unanswered(self) -> list[Page]:
        return [page for key, page in self.pages.items() if key not in self.answered]
