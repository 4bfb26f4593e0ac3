"""What there is to answer, and opening it."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from pathlib import Path

from PIL import Image

from vlmprune.errors import InputError, VLMPruneError, first_line
from vlmprune.io.documents import open_document, page_numbers, page_ranges, text_layer
from vlmprune.io.limits import MAX_PAGES
from vlmprune.io.video import Video, is_video
from vlmprune.io.visuals import open_visuals, split_pages


@dataclass(frozen=True, slots=True)
class Page:
    """An image, a video, or one page of a document."""

    file: str  # as the user named it
    number: int
    error: str | None = None  # why its file cannot be opened
    last: int = MAX_PAGES  # its file's last page, if that is known
    prompt: str = ""  # what is asked of it


def place_of(file: str) -> str:
    """The same for every way to name it. A link to a file is a file of its own, and gets its own line."""
    folder, name = os.path.split(os.path.abspath(file))
    return os.path.join(os.path.realpath(folder), name)


def path_from(folder: Path, file: str) -> str:
    """Relative, so that the files and their answers can move together."""
    try:
        return os.path.relpath(place_of(file), folder)
    except ValueError:  # they are on different drives
        return place_of(file)


def list_pages(references: Sequence[str], pages: str | None) -> list[Page]:
    """Each once, under its file's first name. A file that cannot be opened gives one page, with the error."""
    return list(dict.fromkeys(_pages(references, pages)))


def _pages(references: Sequence[str], pages: str | None) -> Iterator[Page]:
    names: dict[str, str] = {}
    for reference in references:
        file, own = split_pages(reference)
        file = names.setdefault(place_of(file), file)
        ranges = page_ranges(own or pages or "1")
        try:
            if is_video(file):
                numbers, last = [1], 1
            else:
                with open_document(file) as document:
                    numbers, last = page_numbers(document, own or pages), len(document)
        except Exception as error:  # decoders raise all kinds on a bad file, and the rest must go on
            yield Page(file, min(part.start for part in ranges), explained(error))
        else:
            yield from (Page(file, number, last=last) for number in numbers)


def open_each(
    pages: Sequence[Page], frames: int, dpi: int | None
) -> Iterator[tuple[Image.Image | Video | str, str | None]]:
    """Each page or the reason why it cannot be opened, and its text layer if it has one.

    Neighbours share one opening of their file, and the prompts about one page share its image.
    """
    for file, own in groupby(pages, lambda page: page.file):
        with ExitStack() as stack:
            document = None
            for number, same in groupby(own, lambda page: page.number):
                asked, text = list(same), None
                try:
                    visual: Image.Image | Video | str
                    if asked[0].error is not None or is_video(file):
                        visual = asked[0].error or open_visuals(file, frames)[0]
                    else:
                        document = document or stack.enter_context(open_document(file))
                        visual, text = document.page(number, dpi), text_layer(document, number)
                except Exception as error:
                    visual = explained(error)
                yield from [(visual, text)] * len(asked)


def explained(error: Exception) -> str:
    return str(error) if isinstance(error, VLMPruneError) else f"{type(error).__name__}: {first_line(error)}"


def content_digest(file: str) -> str:
    """The digest of a file's bytes, under which its answers are stored."""
    try:
        status = os.stat(file)
        return _digest(os.path.abspath(file), status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    except OSError as error:
        raise InputError(f"cannot open {file}: {error.strerror}") from None


@lru_cache(maxsize=16)  # a long document is read once, and not once for each page
def _digest(path: str, *_version: int) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]
