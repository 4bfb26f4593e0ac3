"""Writing results without losing what was there."""

import filecmp
from collections.abc import Sequence
from itertools import count
from pathlib import Path


def write_text(path: Path, text: str, encoding: str = "utf-8") -> None:
    write_bytes(path, text.encode(encoding, errors="backslashreplace"))


def write_bytes(path: Path, content: bytes) -> None:
    """Whole or not at all."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def publish(new: Sequence[Path], folder: Path) -> list[str]:
    """Move files into `folder`. Unless those there are the same, they get numbered names, as returned."""
    old = [folder / path.name for path in new if (folder / path.name).exists()]
    kept: list[str] = []
    if not all(filecmp.cmp(path, new[0].with_name(path.name), shallow=False) for path in old):
        number = next(n for n in count(1) if not any(_numbered(folder / x.name, n).exists() for x in new))
        kept = [path.rename(_numbered(path, number)).name for path in old]
    for path in new:
        path.replace(folder / path.name)
    return kept


def _numbered(path: Path, number: int) -> Path:
    return path.with_name(f"{path.stem}.{number}{path.suffix}")
