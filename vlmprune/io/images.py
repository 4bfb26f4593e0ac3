"""Opening an image file as a viewer shows it."""

import io
import os
import re
import struct
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import IcoImagePlugin, Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from vlmprune.errors import InputError, warn
from vlmprune.io.depth import brightened, to_8_bits
from vlmprune.io.formats import unsupported
from vlmprune.io.limits import MAX_PIXELS, check_size

SAMPLE_IMAGE = Path(__file__).parents[1] / "assets" / "coffee.jpg"
# Not all that Pillow knows: some formats are opened by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO")
WANTED = "a PDF, or an image in JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, JPEG 2000, PPM or ICO format"
SUBFILE_TYPE, IS_THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits
MAX_THUMBNAILS = 16  # in a row in a TIFF; a pyramid of halved sizes has no more
ICO_SIGNATURE, MAX_ICON_EDGE = b"\0\0\1\0", 1024
_PILLOW_SETTING = threading.Lock()
_DECODING: set[int] = set()  # the threads for which Pillow's setting for truncated images is turned off


class ImagePages:
    """The images in one file that Pillow reads. Only a TIFF or a HEIC has more than one."""

    def __init__(self, name: str, most_pages: int) -> None:
        """Counting stops just past `most_pages`."""
        self.name = name
        with _naming_faults(name):
            self._file: Any = _open(os.path.expanduser(name))
            try:
                self._frames = self._page_frames(most_pages)
            except BaseException:
                self.close()
                raise

    def _page_frames(self, most: int) -> list[int]:
        file = self._file
        if file.format != "TIFF":
            return list(range(file.n_frames)) if file.format == "HEIF" else [0]
        frames = [0]
        while len(frames) <= most:
            try:
                file.seek(file.tell() + 1)
            except EOFError:
                break
            if not file.tag_v2.get(SUBFILE_TYPE, 0) & IS_THUMBNAIL_OR_MASK:
                frames.append(file.tell())
            elif file.tell() - frames[-1] > MAX_THUMBNAILS:
                raise InputError(f"{self.name} has a page with more than {MAX_THUMBNAILS} thumbnails")
        return frames

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def is_document(self) -> bool:
        return len(self) > 1

    def _name(self, number: int) -> str:
        return f"{self.name}, page {number}" if self.is_document else self.name

    def size(self, number: int, dpi: int | None = None) -> tuple[int, int]:
        """This also makes it the file's current image."""
        with _naming_faults(self._name(number)):
            if self._file.tell() != self._frames[number - 1]:
                self._file.seek(self._frames[number - 1])
            size = _size_in_square_pixels(self._file)
        check_size(self._name(number), *size)
        return size

    def page(self, number: int, dpi: int | None = None) -> Image.Image:
        """In 8-bit sRGB: upright, and on white where transparent. An image has its own resolution."""
        file, name = self._file, self._name(number)
        self.size(number)
        with _naming_faults(name), _refusing_truncation():
            is_deep = file.mode in ("RGB", "RGBA") and any(
                re.search(r";16[BLN]", str(x[3])) for x in file.tile
            )
            # A phone's JPEG may hold a preview or a depth map too, which is no animation.
            if file.format not in ("TIFF", "HEIF", "MPO") and getattr(file, "is_animated", False):
                warn(f"{name} is animated, and only its first frame is used")
            file.load()
            size = _size_in_square_pixels(file)
            image = ImageOps.exif_transpose(file if size == file.size else file.resize(size))
            return _as_shown(brightened(image, name) if is_deep else image, name)

    def close(self) -> None:
        self._file.close()


def _open(path: str) -> Image.Image:
    Image.init()
    _check_icon(path)
    try:
        return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(path, formats=["HEIF"])


def _check_icon(path: str) -> None:
    """Pillow decodes an icon as it opens it, and the image inside may be larger than the icon declares."""
    with open(path, "rb") as file:
        if file.read(len(ICO_SIGNATURE)) != ICO_SIGNATURE:
            return
        file.seek(0)
        try:
            file.seek(IcoImagePlugin.IcoFile(file).entry[0].offset)
        except (IndexError, struct.error):
            raise UnidentifiedImageError from None
        with Image.open(io.BytesIO(file.read()), formats=["PNG", "DIB"]) as image:
            if image.width * image.height > 2 * MAX_ICON_EDGE**2:  # a bitmap's height includes its mask
                raise InputError(
                    f"{path} is too large for an icon: the limit is {MAX_ICON_EDGE} pixels a side"
                )


@contextmanager
def _naming_faults(name: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise unsupported(name, WANTED) from None
    except (OSError, SyntaxError, ValueError, TypeError, EOFError, RuntimeError) as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged ({str(error).strip()})"
        raise InputError(f"cannot open image {name}: {cause}") from None


@contextmanager
def _refusing_truncation() -> Iterator[None]:
    """lmms-eval, among others, tells Pillow to fill a truncated image with grey, for the whole process."""
    thread = threading.get_ident()
    with _PILLOW_SETTING:
        if ImageFile.LOAD_TRUNCATED_IMAGES or _DECODING:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            _DECODING.add(thread)
    try:
        yield  # outside the lock, so that threads decode side by side
    finally:
        with _PILLOW_SETTING:
            if {thread} == _DECODING:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            _DECODING.discard(thread)


def _size_in_square_pixels(image: Image.Image) -> tuple[int, int]:
    """A fax has half as many lines to the inch as it has columns."""
    across, down = image.info.get("dpi", (1, 1)) if image.format == "TIFF" else (1, 1)
    if not 1.5 * down < across < 2.5 * down:
        return image.size
    return image.width, round(image.height * across / down)


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    """It may return `image` itself, which must therefore be a copy of the file's."""
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "LA") else "RGB")
    shown = _to_srgb(image, profile, name) if profile else image
    if shown.mode != "RGB":  # converting to the same mode would copy every pixel
        shown = shown.convert("RGB")
    if alpha is not None:
        shown = Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha)
    shown.info = {}  # or a processor might turn it upright a second time
    return shown


def _to_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        converted = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        warn(f"{name} has an unusable colour profile, and is read without it")
        converted = None
    return converted or image
