"""`vlmprune methods`"""

import argparse
import json
from dataclasses import fields
from typing import Any

from vlmprune.apps.cli.arguments import Parser, add_plugin_argument


def add_arguments(parser: Parser) -> None:
    parser.add_argument("--json", action="store_true", help="print them as JSON")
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
            print(f"    {setting:<24}{option['help']}")
        print()


def _describe(name: str) -> dict[str, Any]:
    from vlmprune.methods import ALIASES, METHODS

    method = METHODS[name]()
    return {
        "name": name,
        "aliases": [alias for alias, target in ALIASES.items() if target == name],
        "stage": method.stage,
        "summary": method.summary(),
        "reads_question": method.reads_question,
        "options": {
            field.name: {"default": getattr(method, field.name), "help": field.metadata.get("help", "")}
            for field in fields(method)
            if field.init
        },
    }
