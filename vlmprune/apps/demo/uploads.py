"""From a visitor's files to images."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from PIL import Image

from vlmprune.apps.demo.markup import data_url
from vlmprune.errors import InputError, collecting_warnings
from vlmprune.io.documents import open_document, open_pages, page_numbers
from vlmprune.io.limits import MAX_DEMO_IMAGES, MAX_DEMO_MEGABYTES, Extent, check_context, check_totals
from vlmprune.io.loading import Checkpoint

MAX_BYTES = MAX_DEMO_MEGABYTES * 2**20
THUMBNAIL_EDGE = 480
ADVICE = "choose fewer or smaller images"


@dataclass(frozen=True)
class Page:
    """One chosen image. The browser holds the list of them, so what it shows is what it sends."""

    path: str
    number: int
    title: str
    thumbnail: str = ""


def to_json(pages: Sequence[Page]) -> str:
    return json.dumps([asdict(page) for page in pages])


def from_json(text: str) -> list[Page]:
    return [Page(**page) for page in json.loads(text)]


class Uploads:
    def __init__(self, *folders: str | Path) -> None:
        """Paths come back from the browser, so only files in these folders are opened."""
        self._folders = [Path(folder).resolve() for folder in folders]

    def read(self, files: Sequence[Mapping[str, Any]], kept: Sequence[Page]) -> tuple[list[Page], list[str]]:
        """The pages of `files` after those `kept`, and what to tell the visitor. One bad file refuses all.

        A file has a `name`, and a `path` unless the browser could not send it.
        """
        if len(kept) >= MAX_DEMO_IMAGES:
            raise InputError(f"the limit is {MAX_DEMO_IMAGES} images, so remove one first")
        pages, left_out = list(kept), []
        # By file, so that the messages follow the visitor's order although every header is read first.
        notes: dict[str, list[str]] = {file.get("path", file["name"]): [] for file in files}
        faults: dict[str, list[str]] = {key: [] for key in notes}
        for file in files:
            name, room = file["name"], MAX_DEMO_IMAGES - len(pages)
            own = faults[file.get("path", name)]
            if file.get("size", 0) > MAX_BYTES:
                size = f"{file['size'] / 2**20:.1f} MB"
                own.append(f"{name} is too large at {size}: the limit is {MAX_DEMO_MEGABYTES} MB")
            elif not room:
                left_out.append(name)
            elif "path" not in file:
                own.append(f"{name} could not be sent ({file['error']})")
            else:
                try:
                    pages += self._first_pages(file["path"], name, room, notes[file["path"]])
                except InputError as error:
                    own.append(str(error))
        try:
            check_totals(self._extents(pages), ADVICE)
        except InputError as error:
            faults[""] = [str(error)]
        else:
            pages[len(kept) :] = self._with_thumbnails(pages[len(kept) :], notes, faults)
        if reasons := [x for own in faults.values() for x in own]:
            raise InputError(f"the images are unchanged, because {'; and '.join(reasons)}")
        told = [x for own in notes.values() for x in own]
        if left_out:
            told.append(f"Left out, as the limit is {MAX_DEMO_IMAGES} images: {', '.join(left_out)}")
        return pages, told

    def open(self, pages: Sequence[Page], checkpoint: Checkpoint) -> list[Image.Image]:
        """The list comes back from the browser, so its limits are checked again before any is decoded."""
        extents = self._extents(pages)
        check_totals(extents, ADVICE)
        check_context(checkpoint.processor, checkpoint.config, extents)
        return [self._image(page, notes=[]) for page in pages]  # warnings were shown when they were chosen

    def _extents(self, pages: Sequence[Page]) -> list[Extent]:
        extents = []
        for page in pages:
            with self._reading(page.path, page.title, notes=[]), open_document(page.path) as document:
                (number,) = page_numbers(document, page.number)
                extents.append(Extent(*document.size(number), is_page=document.is_document))
        return extents

    def _image(self, page: Page, notes: list[str]) -> Image.Image:
        with self._reading(page.path, page.title.removesuffix(f", page {page.number}"), notes):
            (image,) = open_pages(page.path, page.number)
        return image

    def _with_thumbnails(
        self, pages: Sequence[Page], notes: Mapping[str, list[str]], faults: Mapping[str, list[str]]
    ) -> list[Page]:
        shown = []
        for page in pages:
            try:
                image = self._image(page, notes[page.path])
            except InputError as error:
                faults[page.path].append(str(error))
            else:
                image.thumbnail((THUMBNAIL_EDGE, THUMBNAIL_EDGE))
                shown.append(replace(page, thumbnail=data_url(image)))
        return shown

    def _first_pages(self, path: str, name: str, most: int, notes: list[str]) -> list[Page]:
        pages = []
        with self._reading(path, name, notes), open_document(path) as document:
            count = len(document)
            for number in range(1, min(count, most) + 1):
                document.size(number)  # it refuses a page that is too large
                pages.append(Page(path, number, name if count == 1 else f"{name}, page {number}"))
        if count > most:
            used = "the first is" if most == 1 else f"the first {most} are"
            notes.append(
                f"{name} has {count} pages, and only {used} used: the limit is {MAX_DEMO_IMAGES} images"
            )
        return pages

    @contextmanager
    def _reading(self, path: str, name: str, notes: list[str]) -> Iterator[None]:
        """Messages name the file as the visitor does, and not by the server's folders."""
        is_ours = any(Path(path).resolve().is_relative_to(folder) for folder in self._folders)
        if not (is_ours and os.path.isfile(path)):
            raise InputError(f"{name} is not among this server's uploads, so upload it again")
        with collecting_warnings() as warned:
            try:
                yield
            except InputError as error:
                raise InputError(str(error).replace(path, name)) from None
        notes += dict.fromkeys(x.replace(path, name) for x in warned)
