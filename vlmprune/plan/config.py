"""Reading YAML config files."""

import os
import re
from collections.abc import Collection
from typing import Any

import yaml

from vlmprune.errors import OptionError
from vlmprune.io.text import decode_text
from vlmprune.plan.options import parse_value

CONFIG_VERSION = 1
MAX_CONFIG_BYTES = 100_000
# Their values stay as they are written: a task named 010 or 1.50 is not 10 or 1.5.
TEXT_SETTINGS = frozenset(
    (
        "model",
        "dtype",
        "include_path",
        "tasks",
        "task",
        "name",
        "metric",
        "instruction",
        "data",
        "encoding",
        "prompt",
        "files",
        "pages",
        "system_prompt",
        "arm",
        "label",
        "source",
    )
)
TAG = "tag:yaml.org,2002:"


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
            settings = _parse(file.read(MAX_CONFIG_BYTES + 1), nested, os.fspath(path))
        if str(found := settings.pop("version", 1)) != str(version):
            raise OptionError(f"config version {found!r} is unknown; this vlmprune reads version {version}")
    except OSError as error:
        raise OptionError(f"cannot read config {os.fspath(path)}: {error.strerror}") from None
    except OptionError as error:
        raise OptionError(f"{os.fspath(path)}: {error}") from None
    return settings


def _parse(content: bytes, nested: Collection[str], name: str) -> dict[str, Any]:
    if len(content) > MAX_CONFIG_BYTES:
        raise OptionError(f"a config may be {MAX_CONFIG_BYTES:,} bytes at most")
    decoded = decode_text(content)
    try:
        root = yaml.compose(decoded.text.replace("\xa0", " ").expandtabs(), Loader=yaml.SafeLoader)
        typed = _retyped(_check_shape(root, nested))
        settings: dict[str, Any] = yaml.constructor.SafeConstructor().construct_document(typed)
    except yaml.MarkedYAMLError as error:
        where = f" at line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if re.search(r"(?m)^ *\t", decoded.text) else ""
        raise OptionError(f"not valid YAML{where}: {error.problem}{hint}") from None
    except OptionError:
        raise
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise OptionError(f"not valid YAML: {str(error).splitlines()[0]}") from None
    if "\ufffd" in str(settings) and "\ufffd".encode() not in content:
        raise OptionError("a value has a character that could not be read: save the file as UTF-8")
    if not str(settings).isascii():  # A wrong guess does no harm in a comment.
        decoded.warn_of_guess(name, "save it as UTF-8")
    return settings


def _retyped(node: yaml.Node, is_text: bool = False) -> yaml.Node:
    """Numbers are read as on a command line, quoted or not. To YAML 1.1, 010 is 8 and 1:4 is 64."""
    if isinstance(node, yaml.MappingNode):
        pairs = [(_retyped(key, True), _retyped(x, key.value in TEXT_SETTINGS)) for key, x in node.value]
        return yaml.MappingNode(node.tag, pairs, node.start_mark)
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retyped(x, is_text) for x in node.value], node.start_mark)
    assert isinstance(node, yaml.ScalarNode)
    implied = yaml.resolver.Resolver().resolve(yaml.ScalarNode, node.value, (node.style is None, True))
    if node.tag != implied or implied in (f"{TAG}null", f"{TAG}merge"):
        return node
    if not is_text and (implied == f"{TAG}bool" or re.match(r"[-+]?0[xb]", node.value)):
        return node
    value = node.value if is_text else parse_value(node.value)
    return yaml.ScalarNode(TAG + type(value).__name__, str(value), node.start_mark)


def _check_shape(root: yaml.Node | None, nested: Collection[str]) -> yaml.Node:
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
    return root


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
