"""`vlmprune methods`"""

import argparse
import json
import textwrap
from dataclasses import fields
from typing import Any

from vlmprune.apps.cli.arguments import Parser, add_plugin_argument

DESCRIPTION = """
List every method with the stage at which it acts, a summary, and its options with their defaults. Pass a
method's name to `--method`, and any of its options as a flag, as in `vlmprune run --method fastv --keep
0.25`.
"""


def add_arguments(parser: Parser) -> None:
    parser.description = DESCRIPTION
    parser.add_argument("--json", action="store_true", help="Print the list as JSON instead of text.")
    add_plugin_argument(parser)


def main(arguments: argparse.Namespace) -> None:
    from vlmprune.plan.plugins import known_methods

    listing = [_describe(name) for name in known_methods()]
    if arguments.json:
        print(json.dumps(listing, indent=2))
        return
    for method in listing:
        print(f"{', '.join([method['name'], *method['aliases']])} [{method['stage']}]  {method['summary']}")
        if method["reads_question"] is False:
            print("    It ignores the question, so what it keeps serves a whole chat.")
        for name, option in method["options"].items():
            setting = name if option["default"] is None else f"{name}={option['default']}"
            line = f"    {setting:<24}{option['help'].replace('`', '')}"
            print(textwrap.fill(line, 110, subsequent_indent=" " * 28))
        print()


def _describe(name: str) -> dict[str, Any]:
    from vlmprune.methods import ALIASES, METHODS

    method = METHODS[name]()
    described = method.option_help()
    return {
        "name": name,
        "aliases": [alias for alias, target in ALIASES.items() if target == name],
        "stage": method.stage,
        "summary": method.summary(),
        "reads_question": method.reads_question,
        "options": {
            field.name: {"default": getattr(method, field.name), "help": described.get(field.name, "")}
            for field in fields(method)
            if field.init
        },
    }
