"""How a user names a task."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from vlmprune.errors import OptionError, suggestion
from vlmprune.options import whole_number

FILE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")


@dataclass(frozen=True)
class TaskEntry:
    task: str  # an lmms-eval name, a generated task's, or a file
    name: str | None = None
    metric: str | None = None
    limit: int | None = None
    instruction: str | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    data: str | None = None  # local rows in an lmms-eval task's own schema

    @property
    def is_file(self) -> bool:
        return self.task.lower().endswith(FILE_SUFFIXES)

    @classmethod
    def parse(cls, given: object, folder: Path | None = None) -> TaskEntry:
        """From `name`, `name:metric` or a mapping. Files are found from `folder`."""
        if isinstance(given, str | os.PathLike):
            name, _, metric = os.fspath(given).rpartition(":")
            given = (
                {"task": name, "metric": metric}
                if name and metric.isidentifier()
                else {"task": os.fspath(given)}
            )
        if not isinstance(given, Mapping) or "task" not in given:
            raise OptionError(f"a task is a name, a file, or a mapping with a 'task' key, not {given!r}")
        known = [field.name for field in fields(cls)]
        settings: dict[str, Any] = {}
        for key, value in given.items():
            if key not in known:
                raise OptionError(f"a task has no setting {key!r}; {suggestion(str(key), known)}")
            if value is not None:
                is_count = key in ("limit", "max_new_tokens", "seed")
                settings[key] = whole_number(key, value, least=int(key != "seed")) if is_count else str(value)
        entry = cls(**settings)

        def located(path: str) -> str:
            return os.path.abspath((folder or Path()) / os.path.expanduser(path))

        return replace(
            entry,
            task=located(entry.task) if entry.is_file else entry.task,
            data=entry.data and located(entry.data),
        )

    def to_config(self, folder: Path) -> str | dict[str, Any]:
        """With files named from `folder`, so that the two can move together."""
        settings = {key: value for key, value in asdict(self).items() if value is not None}
        for key in ["task"] * self.is_file + ["data"] * bool(self.data):
            settings[key] = os.path.relpath(settings[key], folder)
        return settings if len(settings) > 1 else str(settings["task"])

    def refuse(self, *settings: str) -> None:
        for setting in settings:
            if getattr(self, setting) is not None:
                raise OptionError(f"{setting} does not apply to the task {self.task}")
