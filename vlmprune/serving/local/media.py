"""Opening the images and videos that a request names, from only the places that the server allows."""

import base64
import mimetypes
import os
import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, build_opener, url2pathname

from PIL import Image

from vlmprune.errors import InputError, first_line
from vlmprune.io.video import Video
from vlmprune.io.visuals import open_visuals

FETCH_SECONDS = 10


@dataclass(frozen=True)
class Media:
    most_bytes: int
    frames: int
    hosts: Collection[str] = ()
    folder: Path | None = None

    def open(self, url: str, title: str, is_video: bool) -> list[Image.Image | Video]:
        """A document gives its pages. Messages call it by its `title`, never by a path of the server's."""
        content, suffix = self._content(url, title)
        with tempfile.TemporaryDirectory(prefix="vlmprune-serve-") as scratch:
            path = Path(scratch, "upload" + (".mp4" if is_video else suffix))
            path.write_bytes(content)
            try:
                return open_visuals(str(path), self.frames)
            except InputError as error:
                raise InputError(str(error).replace(str(path), title).replace(path.name, title)) from None

    def _content(self, url: str, title: str) -> tuple[bytes, str]:
        if url.startswith("data:"):
            header, _, data = url.partition(",")
            try:
                content = base64.b64decode("".join(data.split()), validate=True)
            except ValueError:
                raise InputError(f"{title} is a data URL that is not valid base64") from None
            return content, mimetypes.guess_extension(header[5:].partition(";")[0]) or ""
        parts = urlsplit(url)
        if parts.scheme in ("http", "https"):
            return self._fetched(url, title), ""
        return self._read(url2pathname(parts.path) if parts.scheme == "file" else url, title), ""

    def check_host(self, url: str) -> None:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or parts.hostname not in self.hosts or parts.username:
            raise InputError(
                "this server fetches no URL from that host: send a data: URL, or start it with --allow-host"
            )

    def _fetched(self, url: str, title: str) -> bytes:
        self.check_host(url)
        try:
            with build_opener(_CheckedRedirects(self)).open(url, timeout=FETCH_SECONDS) as response:
                return self._bounded(response, title)
        except (OSError, HTTPException) as error:
            raise InputError(f"cannot fetch {title}: {first_line(error)}") from None

    def _read(self, name: str, title: str) -> bytes:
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
                return self._bounded(file, title)
        except OSError as error:
            raise InputError(f"cannot read {title}: {error.strerror}") from None

    def _bounded(self, source: Any, title: str) -> bytes:
        content: bytes = source.read(self.most_bytes + 1)
        if len(content) > self.most_bytes:
            raise InputError(f"{title} is larger than the limit of {self.most_bytes:,} bytes")
        return content


class _CheckedRedirects(HTTPRedirectHandler):
    def __init__(self, media: Media) -> None:
        self.media = media

    def redirect_request(self, *arguments: Any) -> Any:
        self.media.check_host(arguments[-1])
        return super().redirect_request(*arguments)
