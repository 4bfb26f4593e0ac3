"""`vlmprune report`"""

import argparse
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import Parser, local_path
from vlmprune.apps.cli.output import printable, table
from vlmprune.apps.cli.review import is_answers_file, review
from vlmprune.errors import VLMPruneError


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "results",
        type=local_path,
        metavar="PATH",
        help="the --out of vlmprune eval, a results.json, or the answers file of vlmprune run --each",
    )
    add(
        "--out",
        type=local_path,
        metavar="PATH",
        help="a folder, or an HTML file for an answers file (default: beside the results)",
    )
    add = parser.add_argument_group("for an evaluation", "Lists take commas or spaces.").add_argument
    for flag, meaning in {
        "rows": "methods, budgets, rows' names, patterns like 'fastv*', or controls (default: the methods)",
        "columns": "budget, tasks or a task's name, kept, random, resize, no_image, tokens, cache, flops, "
        "seconds, changed, loses_to (default: all but flops)",
        "panels": "of the plot: time, tokens, memory, flops (default: the first three)",
    }.items():
        add(f"--{flag}", nargs="+", action="extend", default=[], metavar="NAME", help=meaning)


def main(arguments: argparse.Namespace) -> None:
    if is_answers_file(arguments.results):
        return review(arguments)
    if find_spec("matplotlib") is None:
        raise VLMPruneError('plots need the plot extra: in the checkout, run pip install ".[plot]"')
    from vlmprune.apps.evaluate.sweep.outputs import remake
    from vlmprune.apps.evaluate.sweep.table import notes_of, table_rows
    from vlmprune.apps.evaluate.sweep.view import View

    view = View(arguments.rows, arguments.columns, arguments.panels)
    results, folder = remake(arguments.results, arguments.out, view)
    lines = [table(table_rows(results, view)), *notes_of(results, view), f"\nSaved in {folder}"]
    print(printable("\n".join(lines)))
