"""Opening the images and videos that a request names, from only the places that the server allows."""

import base64
import mimetypes
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, build_opener, url2pathname

from PIL import Image

from vlmprune.errors import InputError, collecting_warnings, first_line, warn
from vlmprune.io.limits import check_context, check_image_count, check_totals
from vlmprune.io.video import Video
from vlmprune.io.visuals import VisualFile, extent_of, extents_of

FETCH_SECONDS = 10  # that a host may stay silent
ALL_FETCHES_SECONDS = 60
CHUNK_BYTES = 2**20
ADVICE = "send fewer or smaller images, pages or videos in each request"


class Attachment(NamedTuple):
    url: str
    title: str  # what messages call it, as they must not show a path of the server's
    is_video: bool


class Opened(NamedTuple):
    visuals: list[Image.Image | Video]  # a document gives its pages
    text: str  # the text layers of a PDF's pages, joined


class Uploads:
    """A request's files, in a temporary folder that is removed once they are decoded or dropped."""

    def __init__(self) -> None:
        self.files: dict[VisualFile, str] = {}  # with their titles
        self.folder = tempfile.mkdtemp(prefix="vlmprune-serve-")
        self.remove = weakref.finalize(self, shutil.rmtree, self.folder, ignore_errors=True)

    def decode(self) -> list[Opened]:
        opened = []
        try:
            for file, title in self.files.items():
                with _naming(file.path, title):
                    opened.append(Opened(file.decode(), file.text()))
                # A video's frames may be larger than its header says.
                check_totals([extent_of(x) for own in opened for x in own.visuals], ADVICE)
        finally:
            self.remove()
        return opened


@dataclass(frozen=True)
class Media:
    most_bytes: int  # of all the attachments of one request
    frames: int
    hosts: Collection[str] = ()
    folder: Path | None = None

    def receive(self, attachments: Sequence[Attachment], processor: Any, config: Any) -> Uploads:
        """Fetch the files and check their headers against the limits. Nothing is decoded yet."""
        count = len(attachments)
        check_image_count(count, f"the messages hold {count:,} images or videos", ADVICE)
        uploads, room, deadline = Uploads(), self.most_bytes, time.monotonic() + ALL_FETCHES_SECONDS
        try:
            for number, (url, title, is_video) in enumerate(attachments):
                try:
                    content, suffix = self._content(url, title, room, deadline)
                except InputError:
                    raise
                except ValueError:  # such as an unclosed bracket in a host, or a null byte in a path
                    raise InputError(f"{title} is not a valid URL") from None
                if (room := room - len(content)) < 0:
                    raise InputError(
                        f"with {title}, the request's files are larger than the limit of "
                        f"{self.most_bytes:,} bytes: {ADVICE}"
                    )
                path = Path(uploads.folder, f"upload{number}{'.mp4' if is_video else suffix}")
                path.write_bytes(content)
                with _naming(str(path), title):
                    uploads.files[VisualFile(str(path), self.frames, advice=ADVICE)] = title
                check_totals(extents_of([*uploads.files]), ADVICE)
            check_context(processor, config, extents_of([*uploads.files]))
        except BaseException:
            uploads.remove()
            raise
        return uploads

    def _content(self, url: str, title: str, room: int, deadline: float) -> tuple[bytes, str]:
        """The file's bytes, of which reading stops once they exceed `room`, and a suffix for its name."""
        if url.startswith("data:"):
            header, _, data = url.partition(",")
            try:
                content = base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise InputError(f"{title} is a data URL that is not valid base64") from None
            return content, mimetypes.guess_extension(header[5:].partition(";")[0]) or ""
        parts = urlsplit(url)
        if parts.scheme in ("http", "https"):
            return self._fetched(url, title, room, deadline), ""
        return self._read(url2pathname(parts.path) if parts.scheme == "file" else url, title, room), ""

    def check_host(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.hostname not in self.hosts or parts.username:
            raise InputError(
                "this server fetches no URL from that host: send a data: URL, or start it with --allow-host"
            )

    def _fetched(self, url: str, title: str, room: int, deadline: float) -> bytes:
        self.check_host(url)
        try:
            with build_opener(_CheckedRedirects(self)).open(url, timeout=FETCH_SECONDS) as response:
                content = bytearray()
                while len(content) <= room and (chunk := response.read1(CHUNK_BYTES)):
                    content += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError(f"the request's files took over {ALL_FETCHES_SECONDS} s to arrive")
                return bytes(content)
        except (OSError, HTTPException) as error:
            raise InputError(f"cannot fetch {title}: {first_line(error)}") from None

    def _read(self, name: str, title: str, room: int) -> bytes:
        if self.folder is None:
            raise InputError(
                f"{title} is no data: URL, and this server reads no local file: send one, "
                "or start it with --allow-folder"
            )
        # One message for a file that is outside and one that is missing, so that neither can be probed for.
        path = Path(os.path.realpath(self.folder / name))
        if not path.is_relative_to(self.folder) or not os.path.isfile(path):
            raise InputError(f"{title} is no file in the folder that this server may read")
        try:
            with path.open("rb") as file:
                return file.read(room + 1)
        except OSError as error:
            raise InputError(f"cannot read {title}: {error.strerror}") from None


@contextmanager
def _naming(path: str, title: str) -> Iterator[None]:
    """Put the attachment's title in place of its temporary file's path, in errors and warnings."""
    try:
        with collecting_warnings() as warned:
            try:
                yield
            finally:
                warned[:] = [message.replace(path, title) for message in warned]
    except InputError as error:
        raise InputError(str(error).replace(path, title)) from None
    for message in warned:
        warn(message)


class _CheckedRedirects(HTTPRedirectHandler):
    def __init__(self, media: Media) -> None:
        self.media = media

    def redirect_request(self, *arguments: Any) -> Any:
        self.media.check_host(arguments[-1])
        return super().redirect_request(*arguments)
