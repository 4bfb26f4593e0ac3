"""Opening an image file as a viewer shows it."""

import io
import os
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from PIL import Image, ImageCms, ImageFile, ImageOps, UnidentifiedImageError

from vlmprune.errors import InputError, VLMPruneWarning

MAX_PIXELS = 150_000_000
MAX_ASPECT_RATIO = 200  # processors scale a strip's short side up, and the long side with it
SAMPLE_IMAGE = Path(__file__).parents[1] / "assets" / "coffee.jpg"
# Not all that Pillow knows: some formats are opened by running another program.
FORMATS = ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "JPEG2000", "PPM", "ICO")
_PILLOW_SETTING = threading.Lock()


def open_picture(path: str | os.PathLike[str]) -> Image.Image:
    """The image in 8-bit sRGB: upright, on white where transparent, and the first frame of several."""
    name = os.fspath(path)
    Image.init()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)
            file = Image.open(os.path.expanduser(name), formats=[f for f in FORMATS if f in Image.OPEN])
        with file, _refusing_truncation():
            check_size(name, *file.size)
            file.load()
            return _as_shown(ImageOps.exif_transpose(file), name)
    except InputError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{name} is too large: the limit is {MAX_PIXELS:,} pixels") from None
    except UnidentifiedImageError:
        raise InputError(f"{name} is damaged, or is not an image in {', '.join(FORMATS)} format") from None
    except (OSError, SyntaxError, ValueError, EOFError) as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged ({error})"
        raise InputError(f"cannot open image {name}: {cause}") from None


@contextmanager
def _refusing_truncation() -> Iterator[None]:
    """lmms-eval, among others, tells Pillow to fill a truncated image with grey, for the whole process."""
    with _PILLOW_SETTING:
        before, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
        try:
            yield
        finally:
            ImageFile.LOAD_TRUNCATED_IMAGES = before


def check_size(name: str, width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise InputError(f"{name} is too large at {width}x{height}: the limit is {MAX_PIXELS:,} pixels")
    if max(width, height) > MAX_ASPECT_RATIO * min(width, height):
        raise InputError(f"{name} is too thin at {width}x{height}: the limit is {MAX_ASPECT_RATIO} to 1")


def _as_shown(image: Image.Image, name: str) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode == "F" or image.mode.startswith("I"):
        image = _to_8_bits(image)
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    if image.mode not in ("L", "RGB", "CMYK"):
        image = image.convert("RGBA").convert("L" if image.mode in ("1", "LA") else "RGB")
    shown = _to_srgb(image, profile, name) if profile else image.convert("RGB")
    if alpha is not None:
        shown = Image.composite(shown, Image.new("RGB", shown.size, "white"), alpha)
    shown.info = {}  # or a processor might turn it upright a second time
    return shown


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit image white."""
    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:
        peak = float(values.max())
        white = next((scale for scale in (1.0, 255.0, 65535.0) if peak <= scale), peak)
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


def _to_srgb(image: Image.Image, profile: bytes, name: str) -> Image.Image:
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        converted = ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB")
    except (OSError, ImageCms.PyCMSError):
        warnings.warn(f"{name} has an unusable colour profile, and is read without it", VLMPruneWarning, 4)
        converted = None
    return converted or image.convert("RGB")
