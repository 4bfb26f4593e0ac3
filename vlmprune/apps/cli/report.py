"""`vlmprune report`"""

import argparse
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import Parser, local_path
from vlmprune.apps.cli.output import printable, table
from vlmprune.errors import VLMPruneError


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("results", type=local_path, metavar="DIR", help="the --out of vlmprune eval, or a results.json")
    add("--out", type=local_path, metavar="DIR", help="default: beside the results")


def main(arguments: argparse.Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise VLMPruneError('plots need the plot extra: in the checkout, run pip install ".[plot]"')
    from vlmprune.apps.evaluate.sweep.outputs import remake
    from vlmprune.apps.evaluate.sweep.table import notes_of, table_rows

    results, folder = remake(arguments.results, arguments.out)
    print(printable("\n".join([table(table_rows(results)), *notes_of(results), f"\nSaved in {folder}"])))
