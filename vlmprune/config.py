"""Reading YAML config files."""

import os
from collections.abc import Collection
from typing import Any

import yaml

from vlmprune.errors import OptionError
from vlmprune.io.text import decode_text

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 100_000


def read_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A plan's `method` and options."""
    settings = read_settings(path, CONFIG_VERSION, nested=("method",))
    if "method" not in settings:
        raise OptionError(f"{os.fspath(path)}: no method is named: add a line such as 'method: fastv'")
    return settings


def read_settings(path: str | os.PathLike[str], version: int, nested: Collection[str]) -> dict[str, Any]:
    """A file of names and values, of which only the `nested` may hold lists or mappings."""
    if not isinstance(path, str | os.PathLike):
        raise OptionError(f"config must be the path of a YAML file, not {path!r}")
    try:
        with open(os.path.expanduser(path), "rb") as file:
            settings = _parse(file.read(MAX_CONFIG_BYTES + 1), nested)
        if str(found := settings.pop("version", 1)) != str(version):
            raise OptionError(f"config version {found!r} is unknown; this vlmprune reads version {version}")
    except OSError as error:
        raise OptionError(f"cannot read config {os.fspath(path)}: {error.strerror}") from None
    except OptionError as error:
        raise OptionError(f"{os.fspath(path)}: {error}") from None
    return settings


def _parse(content: bytes, nested: Collection[str]) -> dict[str, Any]:
    if len(content) > MAX_CONFIG_BYTES:
        raise OptionError(f"a config may be {MAX_CONFIG_BYTES:,} bytes at most")
    text = decode_text(content).replace("\xa0", " ").expandtabs()
    try:
        _check_shape(yaml.compose(text, Loader=yaml.SafeLoader), nested)
        settings: dict[str, Any] = yaml.safe_load(text)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise OptionError(f"not valid YAML{where}: {error.problem}") from None
    except OptionError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise OptionError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    return settings


def _check_shape(root: yaml.Node | None, nested: Collection[str]) -> None:
    """Checked before loading, which would keep only the last of two equal keys."""
    if not isinstance(root, yaml.MappingNode):
        raise OptionError("a config is made of lines of the form 'name: value'")
    seen: set[int] = set()
    _check_node(root, seen)
    for key, value in root.value:
        if key.value not in nested and not isinstance(value, yaml.ScalarNode):
            raise OptionError(
                f"line {key.start_mark.line + 1}: options are not nested; "
                f"{key.value} takes one value, and a method's own is written as in 'window.positions'"
            )


def _check_node(node: yaml.Node, seen: set[int]) -> None:
    if isinstance(node, yaml.ScalarNode):
        return
    if id(node) in seen:  # a few such lines can stand for gigabytes
        raise OptionError(f"line {node.start_mark.line + 1}: a list or mapping may not be repeated by alias")
    seen.add(id(node))
    names = set()
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            if not isinstance(key, yaml.ScalarNode):
                raise OptionError(f"line {key.start_mark.line + 1}: a name must be plain text")
            if key.value in names:
                raise OptionError(f"line {key.start_mark.line + 1}: {key.value} is set twice")
            names.add(key.value)
        _check_node(child, seen)
