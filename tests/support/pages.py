"""The code blocks of the docs."""

import re
import shlex
import subprocess
import sys
from configparser import ConfigParser
from contextlib import ExitStack
from pathlib import Path

from support.paths import ROOT
from support.server import serving
from vlmprune.apps.cli import main

BLOCK = re.compile(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```')
PROGRAMS = Path(sys.executable).parent


def blocks(page):
    """Each block's language, its title (the name of a file, or empty) and its text."""
    return BLOCK.findall((ROOT / page).read_text())


def programs(page):
    return [text for language, title, text in blocks(page) if language == "python" and not title]


def command_lines(text):
    return [shlex.split(line, comments=True) for line in text.replace("\\\n", " ").splitlines()]


def run_page(page, replacements=()):
    """Run a page's blocks in order, in the current folder, and return the names that they define.

    A block with a title is written to that file. `replacements` are pairs of old and new text. A server
    runs until the end of the page, on a free port.
    """
    names, replacements = {"__name__": "__main__"}, list(replacements)
    with ExitStack() as servers:
        for language, title, text in blocks(page):
            for old, new in replacements:
                text = text.replace(old, new)
            if title:
                Path(title).write_text(text)
            elif language == "python":
                exec(text, names)
            else:
                assert language == "sh"
                for program, *arguments in command_lines(text):
                    if (program, arguments[0]) == ("vlmprune", "serve"):
                        address = servers.enter_context(serving([PROGRAMS / program, *arguments]))
                        replacements.append(("http://127.0.0.1:8000", address))
                    else:
                        run_command(program, arguments)
    return names


def run_command(program, arguments):
    """Installing and `make` would change the environment of the tests, so only their names are checked."""
    if program == "vlmprune":
        assert main(arguments) == 0, arguments
    elif program == "pip":
        (setup := ConfigParser()).read(ROOT / "setup.cfg")
        extras = set(re.findall(r"\w+", arguments[1]))
        assert arguments[0] == "install" and extras <= set(setup["options.extras_require"])
    elif program == "make":
        subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, stdout=subprocess.DEVNULL)
    else:
        subprocess.run([PROGRAMS / program, *arguments], check=True)
