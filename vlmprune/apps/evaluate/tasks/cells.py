"""What one cell of a question file holds: a text, or several."""

import ast
import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass

from vlmprune.errors import InputError

QUOTED = r"""[ur]?(?:'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")|\u201c[^\u201d]*\u201d|\u2018[^\u2019]*\u2019"""
NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:e[-+]?\d+)?%?"
WORDS = {"true": "True", "false": "False", "none": None, "null": None, "nan": None, "<na>": None}
VALUE = f"{QUOTED}|{NUMBER}|{'|'.join(WORDS)}"
# NumPy prints an array with no commas, and a scalar inside its type's name.
ITEM = re.compile(rf"(?:np\.\w+\(({VALUE})\)|({VALUE}))(?:\s*[,;]\s*|\s+|$)", re.IGNORECASE | re.DOTALL)
LIST = re.compile(r"\[(.*)\]|array\(\[(.*)\](?:,\s*dtype=[^()]*)?\)|\((['\"].*,.*)\)", re.DOTALL)


@dataclass(frozen=True)
class Unreadable:
    """A cell with no value, which is an error only in a column that is used."""

    problem: str


class Number(str):
    """A workbook's number as it is shown. A comma in it is known to group digits."""


class RegionalDate(str):
    """A workbook's date whose format depends on the computer's region. It is held in ISO form."""


def split_cell(header: str, cell: object) -> object:
    """A cell holds several values as a list, or, under a plural header, between bars."""
    if type(cell) is not str:
        return cell
    text, is_plural = cell.strip(), header.endswith("s")
    if match := LIST.fullmatch(text):
        inside = (match[1] or match[2] or match[3] or "").strip()
        if (items := _items(inside)) is not None:
            return items
        if inside.startswith("{"):  # VQA's own files have a mapping for each answer.
            with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
                return ast.literal_eval(text)
        elif is_plural and "," in inside and not re.search(r"""[][|"]|(^|\s)'""", inside):
            return inside.split(",")
    if re.match(r"\[\s*['\"{]", text):
        raise InputError(f"{cell[:60]!r} starts as a list, but is not a valid one")
    return cell.split("|") if is_plural else cell


def _items(inside: str) -> list[str | None] | None:
    """Split a printed list. `ast.literal_eval` would turn 1.50 into 1.5, and join NumPy's '4' 'four'."""
    items, at = [], 0
    while at < len(inside):
        if not (match := ITEM.match(inside, at)):
            return None
        try:
            items.append(_item(match[1] or match[2]))
        except (ValueError, SyntaxError):
            return None
        at = match.end()
    return items


def _item(written: str) -> str | None:
    if written[-1] in "\u201d\u2019":
        return written[1:-1]
    if written[-1] not in "'\"":
        return WORDS.get(written.lower(), written)
    with suppress(json.JSONDecodeError):  # JSON has escapes that Python reads otherwise.
        return str(json.loads(written))
    return str(ast.literal_eval(written))


def cell_texts(name: str, value: object) -> list[str]:
    """The texts in a value of the column `name`, without the empty ones."""
    texts: list[str] = []
    for item in value if isinstance(value, list) else [value]:
        if isinstance(item, dict) and name == "answers" and "answer" in item:  # as VQA's own files have them
            item = item["answer"]
        if isinstance(item, Unreadable):
            raise InputError(item.problem)
        if isinstance(item, dict | list | tuple):
            raise InputError(f"{name} must be text or a list of texts")
        if isinstance(item, Number | RegionalDate):
            texts.append(item)
        elif isinstance(item, bool):
            texts.append("yes" if item else "no")
        elif item is not None and (text := str(item).strip()):
            if re.search("[\ud800-\udfff\ufffd\x00]", text):
                raise InputError(
                    f"{name} has a character that could not be read: save the file as UTF-8, "
                    "or name its encoding with --encoding"
                )
            texts.append(text if name == "image" else unicodedata.normalize("NFC", text))
    return [text for text in texts if text]
