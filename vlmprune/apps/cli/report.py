"""`vlmprune report`"""

import argparse
from importlib.util import find_spec

from vlmprune.apps.cli.arguments import Parser, local_path
from vlmprune.apps.cli.output import printable, table
from vlmprune.apps.cli.review import is_answers_file, review
from vlmprune.errors import VLMPruneError

DESCRIPTION = """
Present the results of an earlier command, without running a model.

Given the output of `vlmprune eval`, it makes the tables (Markdown and LaTeX) and the plots (PNG, PDF and
SVG) again, with the rows and columns that you choose. This needs the plot extra.

Given the output of `vlmprune run --each`, it writes one self-contained HTML page for reviewing the answers.
Changed and flagged answers come first, and the first 300 are shown beside their images.
"""
EPILOG = """
The LaTeX table needs only the booktabs package, and its notes are comments. Names in scripts other than
Latin need XeLaTeX or LuaLaTeX. The PDF plot embeds its fonts as TrueType.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add(
        "results",
        type=local_path,
        metavar="PATH",
        help="Name the output folder of `vlmprune eval` or its results.json, or else the output file of "
        "`vlmprune run --each`.",
    )
    add(
        "--out",
        type=local_path,
        metavar="PATH",
        help="Write the tables and plots into this folder, or the review page into this HTML file. By "
        "default they go beside the input.",
    )
    add = parser.add_argument_group(
        "choosing what an evaluation shows",
        "Separate the names with commas or spaces. They are shown in the order that you give.",
    ).add_argument
    for flag, meaning in {
        "rows": "Show these rows in the table and the plot. Name a method, a budget such as 0.25, a "
        "row, or a pattern such as 'fastv*'. The name controls gives each control a row of its own. The "
        "unpruned model is always shown, and by default so is every method.",
        "columns": "Show these columns: budget, tasks (or the name of one task), kept, random, resize, "
        "no_image, tokens, cache, flops, seconds, changed and loses_to. The default is all but flops. "
        "The kept column is always the mean over all tasks.",
        "panels": "Plot the score against these costs: time, tokens, memory and flops. The default is the "
        "first three.",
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
