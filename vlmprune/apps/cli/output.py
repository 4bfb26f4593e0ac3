"""Putting text on a terminal."""

import os
import re
import sys
from collections.abc import Sequence

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: object) -> str:
    """With control characters spelt out, so that a file name or an answer cannot drive the terminal."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", str(text))


def one_line(text: object) -> str:
    return printable(text).replace("\n", " ")


def say(text: object) -> None:
    """A remark beside a command's output, above any progress bar."""
    from tqdm import tqdm

    tqdm.write(one_line(text), file=sys.stderr)


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column to the left, and the others to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        [
            row[0].ljust(widths[0]),
            *(cell.rjust(width) for cell, width in zip(row[1:], widths[1:], strict=True)),
        ]
        for row in rows
    ]
    return "\n".join("   ".join(line).rstrip() for line in lines)


def quiet_libraries() -> None:
    """Leave only errors, unless the user has asked for more, and progress bars only on a terminal."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
