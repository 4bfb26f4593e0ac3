"""Naming a file that is in none of the formats that we read."""

import os

from vlmprune.errors import InputError


def unsupported(path: str | os.PathLike[str], wanted: str) -> InputError:
    """For a file that could not be opened as `wanted`, such as "an MP4 or MKV video"."""
    import puremagic

    name = os.fspath(path)
    try:
        best = next(iter(puremagic.magic_file(os.path.expanduser(name))), None)
    except (puremagic.PureError, ValueError):  # it is unknown, or empty
        best = None
    aliases = {".jpg": "jpeg", ".jfif": "jpeg", ".tif": "tiff", ".heif": "heic"}
    if best is None or aliases.get(best.extension, best.extension[1:]) in wanted.lower():
        return InputError(f"{name} is damaged, or is not {wanted}")
    return InputError(
        f"{name} is not {wanted}: its type is {best.name} ({best.extension}), so convert it first"
    )
