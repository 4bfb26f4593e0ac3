"""How a user names a task."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.tasks.records import FILE_SUFFIXES
from vlmprune.errors import OptionError, suggestion
from vlmprune.plan.options import whole_number


@dataclass(frozen=True)
class TaskEntry:
    task: str  # an lmms-eval name, a generated task's, or a file
    name: str | None = None
    metric: str | None = None
    limit: int | None = None
    instruction: str | None = None
    max_new_tokens: int | None = None
    seed: int | None = None
    data: str | None = None  # local rows in an lmms-eval task's own schema, or MileBench's folder
    encoding: str | None = None
    dpi: int | None = None
    settings: Mapping[str, Any] | None = None  # laid over an lmms-eval task's lmms_eval_specific_kwargs
    # Asked of each page of `files`, or else of the image, document or folder `task`.
    prompt: str | None = None
    files: tuple[str, ...] | None = None
    pages: str | None = None

    @property
    def is_file(self) -> bool:
        return self.files is None and self.task.lower().endswith(FILE_SUFFIXES)

    @property
    def is_local(self) -> bool:
        return self.is_file or self.files is not None

    @property
    def is_milebench(self) -> bool:
        return not self.is_local and self.task.partition("_")[0] == "milebench"

    @classmethod
    def parse(cls, given: object, folder: Path | None = None) -> TaskEntry:
        """From `name`, `name:metric` or a mapping. Files are found from `folder`."""
        if isinstance(given, str | os.PathLike):
            name, _, metric = os.fspath(given).rpartition(":")
            given = (
                {"task": name, "metric": metric}
                if name and all(map(str.isidentifier, metric.split("+")))
                else {"task": os.fspath(given)}
            )
        if not isinstance(given, Mapping) or "task" not in given:
            raise OptionError(f"a task is a name, a file, or a mapping with a 'task' key, not {given!r}")
        known = [field.name for field in fields(cls)]
        settings: dict[str, Any] = {}
        for key, value in given.items():
            if key not in known:
                raise OptionError(f"a task has no setting {key!r}; {suggestion(str(key), known)}")
            if key == "files" and value is not None:
                settings[key] = tuple(map(str, value if isinstance(value, list | tuple) else [value]))
            elif key == "settings" and value is not None:
                if not isinstance(value, Mapping):
                    raise OptionError(
                        f"a task's settings are a mapping, such as {{ocr: true}}, not {value!r}"
                    )
                settings[key] = dict(value)
            elif value is not None:
                is_count = key in ("limit", "max_new_tokens", "seed", "dpi")
                settings[key] = whole_number(key, value, least=int(key != "seed")) if is_count else str(value)
        entry = cls(**settings)
        if entry.prompt is not None and entry.files is None and not entry.is_file:
            entry = replace(entry, task=Path(entry.task).stem or "images", files=(entry.task,))
        names_images = entry.files is not None or (
            not entry.is_file and re.search(r"[/\\]$|\.\w+$", entry.task) and os.path.exists(entry.task)
        )
        if bool(names_images) != (entry.prompt is not None):
            raise OptionError(f"task {entry.task}: images need a --prompt, and only images take one")

        def located(path: str) -> str:
            return os.path.abspath((folder or Path()) / os.path.expanduser(path))

        return replace(
            entry,
            task=located(entry.task) if entry.is_file else entry.task,
            data=entry.data and located(entry.data),
            files=entry.files and tuple(map(located, entry.files)),
        )

    def to_config(self, folder: Path) -> str | dict[str, Any]:
        """With files named from `folder`, so that the two can move together."""
        settings = {key: value for key, value in asdict(self).items() if value is not None}
        for key in ["task"] * self.is_file + ["data"] * bool(self.data):
            settings[key] = os.path.relpath(settings[key], folder)
        if self.files:
            settings["files"] = [os.path.relpath(path, folder) for path in self.files]
        return settings if len(settings) > 1 else str(settings["task"])

    def refuse(self, *settings: str) -> None:
        for setting in settings:
            if getattr(self, setting) is not None:
                raise OptionError(f"{setting} does not apply to the task {self.task}")
