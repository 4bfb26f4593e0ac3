"""Markdown and CSV files, which are written afresh from the stored answers at the end of each run."""

import hashlib
import html
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from vlmprune.errors import InputError, first_line, warn
from vlmprune.io.answers import FLAGS
from vlmprune.io.files import write_bytes
from vlmprune.io.markdown import as_markdown
from vlmprune.io.tables import CSV_ENCODING, csv_text
from vlmprune.measure.store import Record

STORE_SUFFIXES, EXPORT_SUFFIXES = ("", ".jsonl", ".ndjson"), (".md", ".markdown", ".csv")
MOST_LISTED_COLUMNS = 10_000  # references can multiply; a field that an answer has always gets its column
OWN_COLUMNS = ("file", "page", "prompt", "flags", "error")


def store_for(out: Path) -> Path:
    """The JSON Lines file that holds the answers behind `out`."""
    return out.with_name(f"{out.name}.jsonl") if out.suffix.lower() in EXPORT_SUFFIXES else out


class Export:
    def __init__(self, path: Path, schema: Mapping[str, Any] | None) -> None:
        self.path, self.schema = path, schema
        self._stamp = path.with_name(f".{path.name}.sha256")  # of what was last written

    def check(self, lines: Iterable[Record]) -> None:
        """Refuse to replace a file that someone else wrote or edited."""
        if self.path.exists() and not self.path.is_file():
            raise InputError(f"--out must name a file, and {self.path} is not one")
        if not self.path.exists() or not (content := self.path.read_bytes()):
            return
        is_stamped = self._stamp.exists() and self._stamp.read_bytes() == _digest(content)
        if not is_stamped and content != self._content(list(lines), ()):
            raise InputError(
                f"{self.path} has been edited, or was not written by this command, and would be replaced: "
                "move it away, or choose another --out"
            )

    def write(self, lines: Sequence[Record], paths: Sequence[str], prompts: Sequence[str]) -> None:
        """`paths` and `prompts` give the order. Files that only earlier runs named come first."""
        named = set(paths)
        earlier = [line["path"] for line in lines if line["path"] not in named]
        content = self._content(lines, [*earlier, *paths], prompts)
        write_bytes(self.path, content)
        write_bytes(self._stamp, _digest(content))

    def _content(self, lines: Sequence[Record], paths: Sequence[str], prompts: Sequence[str] = ()) -> bytes:
        files = {x: i for i, x in enumerate(dict.fromkeys([*paths, *(line["path"] for line in lines)]))}
        asked = {x: i for i, x in enumerate(dict.fromkeys([*prompts, *map(_prompt, lines)]))}
        lines = sorted(lines, key=lambda x: (files[x["path"]], x["page"], asked[_prompt(x)]))
        has_prompts = len({_prompt(line) for line in lines} - {None}) > 1
        if self.path.suffix.lower() == ".csv":
            return csv_text(_rows(lines, self.schema, has_prompts)).encode(CSV_ENCODING, "backslashreplace")
        text = "\n".join(_section(line, has_prompts) for line in lines)
        return text.encode(errors="backslashreplace")


def _digest(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _prompt(line: Record) -> str | None:
    return line.get("prompt", line.get("settings", {}).get("prompt"))


def _section(line: Record, has_prompts: bool) -> str:
    place = f"{line['file']}, page {line['page']}"
    parts = [f"<!-- {_plain(place)} -->"]
    parts += [f"> {_plain(_prompt(line) or '')}"] if has_prompts else []
    if "error" in line:
        parts.append(f"> This page has no answer: {_plain(line['error'])}")
    elif "data" in line:
        parts.append(
            "\n".join(f"    {x}" for x in json.dumps(line["data"], indent=2, ensure_ascii=False).split("\n"))
        )
    else:
        try:
            parts.append(as_markdown(line["answer"]))
        except Exception as error:  # a parser of markup that a model wrote can raise anything
            warn(f"the markup of {place} cannot be read, and is written as it is: {first_line(error)}")
            parts.append(html.escape(line["answer"], quote=False))
    parts += [f"> This answer {FLAGS[flag]}." for flag in line.get("flags", ())]
    return "\n\n".join(filter(None, parts)) + "\n"


def _plain(text: str) -> str:
    """One line that can neither end a comment nor start a tag or a link."""
    return html.escape(" ".join(text.split()), quote=False).replace("[", "&#91;")


def _rows(
    lines: Sequence[Record], schema: Mapping[str, Any] | None, has_prompts: bool
) -> Iterator[list[Any]]:
    fields: list[dict[tuple[str, ...], Any]]
    if schema is None:
        fields = [{("answer",): line["answer"]} if "answer" in line else {} for line in lines]
    else:
        fields = [dict(_flattened(line["data"])) if "data" in line else {} for line in lines]
    listed = [("answer",)] if schema is None else list(islice(_leaves(schema, schema), MOST_LISTED_COLUMNS))
    columns = list(dict.fromkeys([*listed, *(key for own in fields for key in own)]))
    names = [".".join(key) or "data" for key in columns]
    names = [f"data.{name}" if name in OWN_COLUMNS else name for name in names]
    yield ["file", "page", *["prompt"] * has_prompts, *names, "flags", "error"]
    for line, own in zip(lines, fields, strict=True):
        place = [line["file"], line["page"], *[_prompt(line)] * has_prompts]
        yield [*place, *map(own.get, columns), " ".join(line.get("flags", ())), line.get("error")]


def _leaves(
    schema: Any, root: Any, path: tuple[str, ...] = (), seen: tuple[str, ...] = ()
) -> Iterator[tuple[str, ...]]:
    """The fields that a schema lists, in its order. Those of a nested object are columns of their own."""
    own = schema if isinstance(schema, dict) else {}
    parts = [x for name in ("allOf", "anyOf", "oneOf") for x in own.get(name, ()) if x != {"type": "null"}]
    if isinstance(reference := own.get("$ref"), str):
        if reference in seen:  # a recursive schema gets its deeper columns from the answers
            return
        target = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        parts, seen = [target, *parts], (*seen, reference)
    for part in parts:
        yield from _leaves(part, root, path, seen)
    for name, part in own.get("properties", {}).items():
        yield from _leaves(part, root, (*path, name), seen)
    if path and not parts and not own.get("properties") and own.get("type") != "object":
        yield path


def _flattened(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _flattened(part, (*path, name))
    elif value is not None:
        yield path, json.dumps(value, ensure_ascii=False) if isinstance(value, list | bool) else value
