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
# These settings are text even if they look like numbers: a task named 010 or 1.50 is not 10 or 1.5.
TEXT_SETTINGS = {
    *("model", "dtype", "include_path", "system_prompt", "arm", "label"),
    *("tasks", "task", "name", "source", "metric", "instruction"),
    *("data", "encoding", "prompt", "files", "pages"),
}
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
        settings = _Loader(decoded.text.replace("\xa0", " ").expandtabs()).settings(nested)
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


class _Loader(yaml.SafeLoader):
    """Reads numbers as a command line does, quoted or not. YAML 1.1 reads 010 as 8, and 1:4 as 64."""

    def settings(self, nested: Collection[str]) -> dict[str, Any]:
        root = self.get_single_node()
        if not isinstance(root, yaml.MappingNode):
            raise OptionError("a config is made of lines of the form 'name: value'")
        for key, value in root.value:
            if key.value not in nested and not isinstance(value, yaml.ScalarNode):
                raise _error(
                    key,
                    f"options are not nested; {key.value} takes one value, "
                    "and a method's own is written as in 'window.positions'",
                )
        return self._mapping(root)

    def compose_node(self, parent: Any, index: Any) -> Any:
        is_alias, node = self.check_event(yaml.AliasEvent), super().compose_node(parent, index)
        if is_alias and isinstance(node, yaml.CollectionNode):  # A few such lines can expand to gigabytes.
            raise _error(node, "a list or mapping may not be repeated by alias")
        return node

    def _mapping(self, node: yaml.MappingNode) -> dict[str, Any]:
        names = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error(key, "a name must be plain text")
            if key.value in names:  # PyYAML would silently keep the last value.
                raise _error(key, f"{key.value} is set twice")
            names.add(key.value)
        self.flatten_mapping(node)
        return {str(key.value): self._value(x, key.value in TEXT_SETTINGS) for key, x in node.value}

    def _value(self, node: yaml.Node, is_text: bool) -> Any:
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, is_text) for item in node.value]
        kind = node.tag.removeprefix(TAG)
        if kind not in ("str", "bool", "int", "float", "timestamp", "value"):
            return self.construct_object(node)  # This gives None for null, and refuses an unknown tag.
        if is_text:
            return node.value
        # YAML reads booleans, decimal fractions and hexadecimal numbers as their writer means them.
        if kind != "str" and ":" not in node.value and (kind in ("bool", "float") or "0x" in node.value):
            return self.construct_object(node)
        return parse_value(node.value)


def _error(node: yaml.Node, problem: str) -> OptionError:
    return OptionError(f"line {node.start_mark.line + 1}: {problem}")
