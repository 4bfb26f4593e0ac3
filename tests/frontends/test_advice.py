"""Every flag and command that a message, a docstring or a page advises exists, and every option has help."""

import argparse
import ast
import re
from functools import cache

import pytest
from support.paths import ROOT

from vlmprune.apps.cli import COMMANDS, fill_parser
from vlmprune.apps.cli.arguments import Parser
from vlmprune.methods import METHODS

# The flags of other programs (vLLM, lmms-eval, pip and torchrun), by the file that may mention them.
FOREIGN_FLAGS = {
    "CONTRIBUTING.md": "--again --rehearse",  # of benchmarks/gpu.py
    "docs/guides/compare.md": "--nproc-per-node --include_path --model_args --use_cache",
    "docs/guides/documents.md": "--nproc-per-node",
    "docs/guides/vllm.md": "--hf-overrides --speculative-config --trust-request-mm-kwargs",
    "docs/guides/write-a-method.md": "--model_args --weight",  # the page's own plug-in adds --weight
    "vlmprune/apps/demo/sheet.py": "--share",  # a CSS variable
    "vlmprune/apps/evaluate/plugin.py": "--model_args",
    "vlmprune/models/llava_original.py": "--no-deps",
    "vlmprune/requirements.py": "--no-deps",
    "vlmprune/serving/vllm/hooks.py": "--hf-overrides --mm-processor-kwargs",
    "vlmprune/serving/vllm/support.py": "--disable-sliding-window --enable-dbo --enable-mm-embeds "
    "--enable-prompt-embeds --enable-sleep-mode --mm-encoder-only --mm-processor-cache-type --runner "
    "--speculative-config --ubatch-size --video-pruning-rate",
}
# Words that follow "vlmprune" in ordinary sentences, where they name no command.
PROSE_WORDS = {"cannot", "creates", "fills", "gives", "ignores", "is", "raises", "reads", "serves", "works"}
PATTERNS = (
    "vlmprune/**/*.py",
    "docs/**/*.md",
    "README.md",
    "CONTRIBUTING.md",
    "demo/*.md",
    "eval/*.yaml",
    "configs/*.yaml",
)
FILES = sorted(path.relative_to(ROOT).as_posix() for pattern in PATTERNS for path in ROOT.glob(pattern))
FLAG = re.compile(r"(?<![\w#-])--[a-z](?:[\w.-]*\w)?")
# A command in a code span or at the start of a line of code, with the rest of its command line.
COMMAND_LINE = re.compile(r"(?:`|^ *|-m )vlmprune ([a-z]+)([^`\n]*)", re.MULTILINE)
CODE = re.compile(r"```(?:sh|bash|console)\n.*?```|(?<!`)`[^`]+`(?!`)", re.DOTALL)


@cache
def parser_of(command):
    return fill_parser(Parser(prog=f"vlmprune {command}"), command)


@cache
def flags_of(command):
    parser = parser_of(command)
    flags = {flag for action in parser._actions for flag in action.option_strings}
    if parser.takes_method_options:
        options = [(name, option) for name, method in METHODS.items() for option in method().options()]
        flags |= {flag for name, option in options for flag in (f"--{option}", f"--{name}.{option}")}
    return flags


def strings_in(source):
    """The string literals of Python source. Each field of an f-string is replaced by a mark."""
    nodes = list(ast.walk(ast.parse(source)))
    joined = [node for node in nodes if isinstance(node, ast.JoinedStr)]
    parts = {part for node in joined for part in node.values}
    for node in joined:
        yield "".join(x.value if isinstance(x, ast.Constant) else "\0" for x in node.values)
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in parts:
            yield node.value


def wrong_advice(text, is_python, foreign=()):
    """The flags and commands in one string or page that do not exist."""
    known = {"--version", *foreign}.union(*map(flags_of, COMMANDS))
    wrong = {flag for flag in FLAG.findall(text) if flag not in known}
    for code in CODE.findall(text):
        lines = code.replace("\\\n", " ") if code.startswith("```") else " ".join(code.split())
        for command, rest in COMMAND_LINE.findall(lines):
            if command not in COMMANDS:
                wrong.add(f"vlmprune {command}")
                continue
            unknown = set(FLAG.findall(rest)) - flags_of(command) - set(foreign)
            wrong |= {f"vlmprune {command} {flag}" for flag in unknown}
    if is_python:  # a message names a command without backticks
        words = re.findall(r"(?<!from )(?<![\w./])vlmprune ([a-z]+)", text)
        wrong |= {f"vlmprune {word}" for word in words if word not in COMMANDS and word not in PROSE_WORDS}
    return wrong


def texts_of(file):
    content = (ROOT / file).read_text()
    return list(strings_in(content)) if file.endswith(".py") else [content]


def test_every_flag_and_command_that_is_advised_exists():
    wrong = {
        (file, advice)
        for file in FILES
        for text in texts_of(file)
        for advice in wrong_advice(text, file.endswith(".py"), FOREIGN_FLAGS.get(file, "").split())
    }
    assert not wrong, "\n".join(f"{file}: {advice}" for file, advice in sorted(wrong))


@pytest.mark.parametrize("file", FOREIGN_FLAGS)
def test_the_list_of_other_programs_flags_has_nothing_spare(file):
    assert set(FOREIGN_FLAGS[file].split()) <= set(FLAG.findall(" ".join(texts_of(file))))


@pytest.mark.parametrize(
    ("source", "wrong"),
    [
        ("f'{name} needs --each, or --keep.'", set()),
        ("f'{name} needs --every'", {"--every"}),
        ("'to see them, run vlmprune review'", {"vlmprune review"}),
        ("'Use `vlmprune save --each`.'", {"vlmprune save --each"}),
        (r"'```sh\nvlmprune bench \\\n  --floor 0.9\n```'", {"vlmprune bench --floor"}),
    ],
)
def test_wrong_advice_is_found(source, wrong):
    (text,) = strings_in(source)
    assert wrong_advice(text, is_python=True) == wrong


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command_has_a_description_and_every_option_has_help(command):
    parser = parser_of(command)
    assert parser.description and parser.description.strip().endswith(".")
    assert [x.dest for x in parser._actions if not x.help or x.help == argparse.SUPPRESS] == []
    assert parser.description.split()[-1] in parser.format_help()
