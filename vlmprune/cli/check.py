"""`vlmprune check`"""

import argparse
import json
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

from vlmprune.cli.arguments import add_model_arguments
from vlmprune.cli.output import printable
from vlmprune.cli.request import ChosenModel, open_visuals


def add_parser(commands: Any) -> None:
    summary = "test pruning against slow references, on your own weights, device and libraries"
    parser = commands.add_parser("check", help=summary, description=summary)
    add_model_arguments(parser, "model")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(main=main)


def main(arguments: argparse.Namespace) -> int:
    chosen = ChosenModel(arguments, small=True)
    from vlmprune.check import run_checks

    setup = {**chosen.describe(), **{package: version(package) for package in ("torch", "transformers")}}
    if not arguments.json:
        print(printable(", ".join(f"{key} {value}" for key, value in setup.items())), flush=True)
    outcomes = []
    for outcome in run_checks(chosen.load(), chosen.checkpoint.processor, open_visuals([], None)[0]):
        outcomes.append(outcome)
        if not arguments.json:
            print(
                printable(f"{'ok' if outcome.passed else 'FAILED':<8}{outcome.name}: {outcome.detail}"),
                flush=True,
            )
    failed = sum(not outcome.passed for outcome in outcomes)
    if arguments.json:
        print(
            json.dumps({**setup, "passed": not failed, "checks": [asdict(outcome) for outcome in outcomes]})
        )
    else:
        print(
            f"{failed} of {len(outcomes)} checks failed." if failed else f"All {len(outcomes)} checks passed."
        )
    return int(failed > 0)
