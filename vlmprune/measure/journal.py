"""Every finished answer, on disk as soon as it exists, so that a killed sweep resumes."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError, warn

JOURNAL_VERSION = 1


@dataclass(frozen=True)
class Measured:
    """One response, and what it cost."""

    response: Any
    prompt_tokens: int
    image_tokens: int
    image_tokens_layer_average: float
    answer_tokens: int
    answer_tokens_cached: int
    cache_entries: float  # mean over the layers with keys
    cache_bytes: int
    flops: int
    encoder_seconds: float
    prefill_seconds: float
    decode_seconds: float
    warnings: list[str]
    encoder_share: float = 1.0  # of stock's patches, averaged over its layers
    was_cut: bool = False  # by the token limit


class Journal:
    """Keyed by all that decides an answer, so one is never reused for another question, model or plan."""

    def __init__(self, folder: Path, process: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"process-{process}.jsonl"
        self.entries: dict[str, Measured] = {}
        for path in sorted(folder.glob("process-*.jsonl")):
            self._read(path)

    def _read(self, path: Path) -> None:
        *lines, unfinished = path.read_bytes().split(b"\n")
        if unfinished and path == self.path:  # cut off by a kill, and the next line must not join it
            os.truncate(path, sum(len(line) + 1 for line in lines))
        for number, line in enumerate(lines, 1):
            try:
                record = json.loads(line)
                version, key = record.pop("version"), record.pop("key")
                if version == JOURNAL_VERSION:
                    self.entries.setdefault(key, Measured(**record))
            except (ValueError, KeyError, TypeError, AttributeError):
                warn(f"{path}, line {number} is damaged; that answer is made again")
                continue
            if version != JOURNAL_VERSION:
                raise InputError(
                    f"{path} has version {version}; this vlmprune reads version {JOURNAL_VERSION}"
                )

    def find(self, keys: Sequence[str]) -> Measured | None:
        """The answer under the first of these keys that has one."""
        return next((self.entries[key] for key in keys if key in self.entries), None)

    def add(self, key: str, measured: Measured) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"version": JOURNAL_VERSION, "key": key, **asdict(measured)}) + "\n")
        self.entries[key] = measured
