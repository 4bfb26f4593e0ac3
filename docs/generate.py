"""Builds the reference from the code. A line such as `<!-- methods -->` in a page stands for one part."""

import re
from collections.abc import Iterator
from inspect import cleandoc
from typing import Any

import griffe

from vlmprune.apps.cli import COMMANDS, fill_parser
from vlmprune.apps.cli.arguments import Parser
from vlmprune.io import limits as limits_module
from vlmprune.methods import ALIASES, METHODS, Method, VisionMethod
from vlmprune.models import BUILT_IN

KINDS = {"General": ("exact", "auto"), "Vision": ("vision",), "Token": ("tokens",), "Cache": ("cache",)}


class RuntimeDocstrings(griffe.Extension):
    """A method's source lacks the descriptions of inherited options, which are added at run time."""

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        if cls.path.startswith("vlmprune.methods.") and cls.docstring is not None:
            real = griffe.dynamic_import(cls.path)
            if issubclass(real, Method):
                cls.docstring.value = cleandoc(real.__doc__)


def methods() -> Iterator[str]:
    kinds = {kind: [x for x in METHODS.values() if x.stage in stages] for kind, stages in KINDS.items()}
    for kind, members in kinds.items():
        yield f"\n| {kind} method | What it does |\n|---|---|"
        for method in members:
            others = "".join(f" or `{alias}`" for alias, target in ALIASES.items() if target == method.name)
            yield f"| [`{method.name}`][vlmprune.{method.__name__}]{others} | {method.summary()} |"
    for kind, members in kinds.items():
        yield f"\n## {kind} methods\n"
        if kind == "Vision":  # the other kinds have a public base class, which the API page describes
            yield cleandoc(VisionMethod.__doc__).partition("\n\n")[2].partition("Args:")[0] + "\n"
        yield from (f"::: vlmprune.{method.__name__}\n" for method in members)


def commands() -> Iterator[str]:
    for name in COMMANDS:
        parser = fill_parser(Parser(prog=f"vlmprune {name}"), name)
        yield f"## {name}\n\n{cleandoc(parser.description)}\n"
        for group in parser._action_groups:
            actions = [x for x in group._group_actions if x.dest != "help"]
            if actions or group.description:
                yield f"**{group.title.capitalize()}**\n\n{cleandoc(group.description or '')}\n"
            formatter = parser._get_formatter()
            for action in actions:
                text = formatter._expand_help(action).replace("<", "&lt;").replace("*", r"\*")
                yield f"- `{formatter._format_action_invocation(action)}`: {text}"
            yield ""
        yield f"{cleandoc(parser.epilog or '')}\n"


def families() -> Iterator[str]:
    for family in BUILT_IN:
        title, _, text = cleandoc(family.__doc__).partition("\n")
        yield f"### {title.removesuffix('.')}\n{text}\n"


def limits() -> Iterator[str]:
    yield limits_module.__doc__


PARTS = {part.__name__: part for part in (methods, commands, families, limits)}


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"(?m)^<!-- (\w+) -->$", lambda marker: "\n".join(PARTS[marker[1]]()), markdown)
