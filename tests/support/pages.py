"""The code blocks of the docs."""

import re
import shlex
from pathlib import Path

from support.paths import ROOT
from vlmprune.apps.cli import main

BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```')


def blocks(page):
    """Each block's language, its title (the name of a file, or empty) and its text."""
    return BLOCK.findall((ROOT / page).read_text())


def programs(page):
    return [text for language, title, text in blocks(page) if language == "python" and not title]


def run_page(page, replacements=()):
    """Run a page's blocks in order, in the current folder, and return the names that they define.

    A block with a title is written to that file. `replacements` are pairs of old and new text.
    """
    names = {"__name__": "__main__"}
    for language, title, text in blocks(page):
        for old, new in replacements:
            text = text.replace(old, new)
        if title:
            Path(title).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            for command, *arguments in map(shlex.split, text.splitlines()):
                assert command == "vlmprune" and main(arguments) == 0
    return names
