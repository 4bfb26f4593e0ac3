"""Reading and writing the `Args:` section of a Google-style docstring, where options are described."""

import re
from collections.abc import Mapping
from inspect import cleandoc
from textwrap import TextWrapper

SECTION = r"(?m)^{}:\n((?: +.*\n?)+)"
ENTRY = re.compile(r"(?m)^ {2,4}(\*{0,2}\w+)(?: \(.*?\))?:(.*(?:\n {5,}.*)*)")


def entries(docstring: str | None, section: str = "Args") -> dict[str, str]:
    """The names in one section of a docstring, each with its description on one line."""
    found = re.search(SECTION.format(section), cleandoc(docstring or ""))
    return {name: " ".join(text.split()) for name, text in ENTRY.findall(found[1] if found else "")}


def with_arguments(docstring: str, arguments: Mapping[str, str]) -> str:
    """The docstring with these arguments as its `Args:` section, which is added if it has none."""
    if not arguments:
        return docstring
    wrapper = TextWrapper(100, initial_indent=" " * 4, subsequent_indent=" " * 8, break_on_hyphens=False)
    lines = [wrapper.fill(f"{name}: {text}") for name, text in arguments.items()]
    section = "\n".join(["Args:", *lines, ""])
    text, count = re.subn(SECTION.format("Args"), lambda _: section, cleandoc(docstring))
    return text if count else f"{text}\n\n{section}"
