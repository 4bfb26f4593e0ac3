"""The files that a list of files and folders stands for."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from vlmprune.errors import InputError, warn
from vlmprune.io.documents import SUFFIXES
from vlmprune.io.video import is_video

MAX_FILES = 1_000_000
# Files that lie beside images, and that nobody expects an answer for.
COMPANIONS = (".json", ".jsonl", ".yaml", ".yml", ".csv", ".tsv", ".lock", ".db", ".ini")


def list_files(names: Sequence[str]) -> list[str]:
    """Each once. A folder gives its images, documents and videos at any depth, page_2 before page_10."""
    files: dict[str, str] = {}
    skipped: list[str] = []
    for name in map(os.path.expanduser, names):
        is_folder, before = os.path.isdir(name), len(skipped)
        has_any = not is_folder
        for path in _walk(name, set()) if is_folder else [name]:
            if not is_folder or path.lower().endswith(SUFFIXES) or is_video(path):
                files.setdefault(os.path.abspath(path), path)
                has_any = True
            elif not path.lower().endswith(COMPANIONS):
                skipped.append(path)
            if len(files) + len(skipped) > MAX_FILES:
                raise InputError(f"there are too many files: the limit is {MAX_FILES:,}")
        if not has_any:
            example = f", only files such as {skipped[before]}" if len(skipped) > before else ""
            raise InputError(f"the folder {name} holds no images, PDFs or videos{example}")
    if skipped:
        message = f"skipped {len(skipped)} file(s) not named as an image, a PDF or a video: "
        warn(message + ", ".join(skipped[:3]) + ", ..." * (len(skipped) > 3))
    return list(files.values())


def _walk(folder: str, ancestors: set[str]) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in ancestors:  # a link back up
        return
    try:
        entries = sorted(Path(folder).iterdir(), key=lambda path: _natural(path.name))
    except OSError as error:
        raise InputError(f"cannot read the folder {folder}: {error.strerror}") from None
    for entry in entries:
        if entry.name.startswith(".") or entry.name == "__MACOSX":
            continue
        yield from _walk(str(entry), {*ancestors, real}) if entry.is_dir() else [str(entry)]


def _natural(name: str) -> tuple[list[int | str], str]:
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name
