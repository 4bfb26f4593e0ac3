"""Opening an image file as a viewer shows it."""

import io
import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from vlmprune.errors import InputError, warn
from vlmprune.io.depth import brightened, to_8_bits
from vlmprune.io.formats import unsupported

MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 200  # processors scale a strip's short side up, and the long side with it
SAMPLE_IMAGE = Path(__file__).parents[1] / "assets" / "coffee.jpg"
# Not all that Pillow knows: some formats are opened by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO")
WANTED = "a PDF, or an image in JPEG, PNG, WebP, AVIF, HEIC, GIF, BMP, TIFF, JPEG 2000, PPM or ICO format"
SUBFILE_TYPE, IS_THUMBNAIL_OR_MASK = 254, 0b101  # a TIFF tag, and its bits
_PILLOW_SETTING = threading.Lock()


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
        return frames

    def __len__(self) -> int:
        return len(self._frames)

    @property
    def is_document(self) -> bool:
        return len(self) > 1

    def page(self, number: int, dpi: int | None = None) -> Image.Image:
        """In 8-bit sRGB: upright, and on white where transparent. An image has its own resolution."""
        file, name = self._file, f"{self.name}, page {number}" if self.is_document else self.name
        with _naming_faults(name), _refusing_truncation():
            if file.tell() != self._frames[number - 1]:
                file.seek(self._frames[number - 1])
            check_size(name, *file.size)
            is_deep = file.mode in ("RGB", "RGBA") and any(
                re.search(r";16[BLN]", str(x[3])) for x in file.tile
            )
            # A phone's JPEG may hold a preview or a depth map too, which is no animation.
            if file.format not in ("TIFF", "HEIF", "MPO") and getattr(file, "is_animated", False):
                warn(f"{name} is animated, and only its first frame is used")
            file.load()
            image = ImageOps.exif_transpose(_with_square_pixels(file))
            return _as_shown(brightened(image, name) if is_deep else image, name)

    def close(self) -> None:
        self._file.close()


def _open(path: str) -> Image.Image:
    Image.init()
    try:
        return Image.open(path, formats=[name for name in FORMATS if name in Image.OPEN])
    except UnidentifiedImageError:
        from pillow_heif import register_heif_opener

        register_heif_opener()
        return Image.open(path, formats=["HEIF"])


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
    with _PILLOW_SETTING:
        if ImageFile.LOAD_TRUNCATED_IMAGES:
            ImageFile.LOAD_TRUNCATED_IMAGES = False
            try:
                yield
            finally:
                ImageFile.LOAD_TRUNCATED_IMAGES = True
            return
    yield  # outside the lock, so that threads decode side by side


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} is too large at {width}x{height}: the limit is {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"{name} is too thin at {width}x{height}: the limit is {MAX_ASPECT_RATIO} to 1")


def _with_square_pixels(image: Image.Image) -> Image.Image:
    """A fax has half as many lines to the inch as it has columns."""
    across, down = image.info.get("dpi", (1, 1)) if image.format == "TIFF" else (1, 1)
    if not 1.5 * down < across < 2.5 * down:
        return image
    return image.resize((image.width, round(image.height * across / down)))


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "LA") else "RGB")
    shown = _to_srgb(image, profile, name) if profile else image.convert("RGB")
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
    return converted or image.convert("RGB")
