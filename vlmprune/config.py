"""Reading a plan's YAML file."""

import os
from typing import Any

import yaml

from vlmprune.errors import OptionError

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 100_000


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The file's `method` and options."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"config must be the path of a YAML file, not {path!r}")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            return _parse(file.read(MAX_CONFIG_BYTES + 1))
    except OSError as error:
        raise OptionError(f"cannot read config {os.fspath(path)}: {error.strerror}") from None
    except OptionError as error:
        raise OptionError(f"{os.fspath(path)}: {error}") from None


def _parse(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_CONFIG_BYTES:
        raise OptionError(f"a config may be {MAX_CONFIG_BYTES:,} bytes at most")
    text = _decode(content)
    try:
        _check_shape(yaml.compose(text, Loader=yaml.SafeLoader))
        settings: dict[str, Any] = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OptionError(f"not valid YAML{where}: {error.problem}") from None
    except OptionError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise OptionError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    version = settings.pop("version", CONFIG_VERSION)
    if str(version) != str(CONFIG_VERSION):
        raise OptionError(
            f"config version {version!r} is unknown; this vlmprune reads version {CONFIG_VERSION}"
        )
    if "method" not in settings:
        raise OptionError("no method is named: add a line such as 'method: fastv'")
    return settings


def _decode(content: bytes) -> str:
    utf16 = content[:2] in (b"\xff\xfe", b"\xfe\xff")
    # Every name and value is ASCII, so a stray byte is either in a comment or fails its own check.
    return (
        content.decode("utf-16" if utf16 else "utf-8-sig", errors="replace").replace("\xa0", " ").expandtabs()
    )


def _check_shape(root: yaml.Node | None) -> None:
    """Checked before loading, which would keep only the last of two equal keys and expand nested aliases."""
    if not isinstance(root, yaml.MappingNode):
        raise OptionError("a config is lines of 'name: value', starting with one such as 'method: fastv'")
    seen = set()
    for key, value in root.value:
        line = key.start_mark.line + 1
        items = value.value if key.value == "method" and isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in (key, *items)):
            raise OptionError(f"line {line}: options are not nested; write a name such as 'window.positions'")
        if key.value in seen:
            raise OptionError(f"line {line}: {key.value} is set twice")
        seen.add(key.value)
