"""The user's own questions, as `tune` and `check` take them."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING

from vlmprune.apps.cli.arguments import add_document_arguments, add_encoding_argument, positive
from vlmprune.apps.cli.output import quiet_libraries
from vlmprune.apps.cli.request import check_prompt
from vlmprune.apps.evaluate.extra import require_lmms_eval
from vlmprune.apps.evaluate.tasks.metrics import METRICS
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import read_items
from vlmprune.errors import OptionError
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.io.visuals import open_visuals
from vlmprune.plan.options import parse_value, share

if TYPE_CHECKING:
    from vlmprune.apps.tune.judge import Asking

MOST_ITEMS = 5000
FILES_HELP = "a JSONL, CSV or xlsx file of questions, with or without answers; or images, PDFs and folders"


def add_item_arguments(parser: argparse.ArgumentParser, tokens_default: str) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="what to ask of each image or page")
    add(
        "--floor", default="0.95", metavar="X", help="the share of the quality to keep (default: %(default)s)"
    )
    add(
        "--limit", type=positive, default=100, metavar="N", help="use a random N items at most (default: 100)"
    )
    add("--metric", choices=list(METRICS), help="instead of the file's own")
    add("--ignore-labels", action="store_true", help="judge by agreement with the unpruned answers")
    add("--instruction", metavar="TEXT", help="follows each question, or holds it as {question}")
    add(
        "--max-new-tokens", type=positive, metavar="N", help=f"default: the metric's own, or {tokens_default}"
    )
    add(
        "--frames",
        type=positive,
        default=DEFAULT_FRAMES,
        metavar="N",
        help="of each video (default: %(default)s)",
    )
    add_document_arguments(parser)
    add_encoding_argument(parser)


def floor_from(arguments: argparse.Namespace) -> float:
    return share("--floor", parse_value(arguments.floor))


def rows_from(arguments: argparse.Namespace) -> list[Row]:
    if arguments.prompt is not None:
        check_prompt(arguments.prompt)
    if arguments.limit > MOST_ITEMS:
        raise OptionError(f"--limit may be {MOST_ITEMS:,} at most")
    return read_items(
        arguments.images, arguments.prompt, arguments.metric, arguments.pages, arguments.encoding
    )


def asking_for(arguments: argparse.Namespace, used: Sequence[Row], unlabelled_tokens: int) -> Asking:
    """Once every image of the `used` rows has been found to open."""
    by_labels = not arguments.ignore_labels and all(row.answers for row in used)
    if arguments.metric and not by_labels:
        raise OptionError(
            "--metric scores against answers, so it needs one for every item, and no --ignore-labels"
        )
    for reference in dict.fromkeys(reference for row in used for reference in row.images):
        open_visuals(reference, 1, arguments.dpi)
    quiet_libraries()
    if by_labels:
        require_lmms_eval()
    from vlmprune.apps.tune.judge import Asking

    tokens = arguments.max_new_tokens or (None if by_labels else unlabelled_tokens)
    return Asking(by_labels, arguments.frames, arguments.instruction, tokens, arguments.dpi)


def notes_on_items(rows: Sequence[Row], used: Sequence[Row], ignores_labels: bool) -> list[str]:
    notes = []
    if len(used) < len(rows):
        notes.append(f"{len(used)} of {len(rows)} items were used: those with an image, up to --limit.")
    if not ignores_labels and 0 < (missing := sum(not row.answers for row in used)) < len(used):
        notes.append(f"{missing} of the items have no answer, so all were judged without their answers.")
    return notes
