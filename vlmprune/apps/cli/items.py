"""What `tune` and `check` share: reading the user's own questions, and testing a given plan on them."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from vlmprune.apps.cli.arguments import FRAMES_HELP, add_document_arguments, add_encoding_argument, positive
from vlmprune.apps.cli.output import quiet_libraries
from vlmprune.apps.cli.request import check_prompt
from vlmprune.apps.evaluate.extra import require_lmms_eval
from vlmprune.apps.evaluate.tasks.metrics import METRICS
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import read_items, sample
from vlmprune.errors import InputError, OptionError
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.io.visuals import open_visuals
from vlmprune.plan.options import parse_value, share

if TYPE_CHECKING:
    from vlmprune.apps.tune.requests import RequestSettings
    from vlmprune.io.loading import Checkpoint
    from vlmprune.plan.plan import Plan

MOST_ITEMS = 5000
FILES_HELP = (
    "Name either images, PDFs and folders, together with a --prompt, or one file of questions, "
    "with or without answers. `vlmprune eval --help` describes that file."
)


def add_item_arguments(parser: argparse.ArgumentParser, tokens_default: str) -> None:
    add = parser.add_argument
    add("--prompt", metavar="TEXT", help="Ask this question about every image or page.")
    add(
        "--floor",
        default="0.95",
        metavar="X",
        help="A plan must keep at least this share of the unpruned model's quality to count as safe. The "
        "default is %(default)s.",
    )
    add(
        "--limit",
        type=positive,
        default=200,
        metavar="N",
        help="Use a random sample of at most this many questions. The default is %(default)s.",
    )
    add(
        "--metric",
        choices=list(METRICS),
        help="Score the answers with this metric instead of the one in the question file. `vlmprune eval "
        "--help` describes the metrics.",
    )
    add(
        "--ignore-labels",
        action="store_true",
        help="Ignore the answers in the question file, and measure agreement with the unpruned model's "
        "answers instead.",
    )
    add(
        "--instruction",
        metavar="TEXT",
        help="Put this text after each question, in place of the metric's own instruction. If it contains "
        "{question}, the question goes there instead.",
    )
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="Cut each answer after this many tokens. Set it to the length that you will use, because many "
        "plans fail only late in an answer. The default is the metric's own limit if the questions "
        f"have answers, and otherwise {tokens_default}.",
    )
    add("--frames", type=positive, default=DEFAULT_FRAMES, metavar="N", help=FRAMES_HELP)
    add_document_arguments(parser)
    add_encoding_argument(parser)


def floor_from(arguments: argparse.Namespace) -> float:
    return share("--floor", parse_value(arguments.floor))


@dataclass(frozen=True)
class Questions:
    rows: list[Row]  # a random sample of the user's
    settings: RequestSettings
    notes: list[str]  # on what was left out


def questions_from(arguments: argparse.Namespace, unlabelled_tokens: int, seed: int = 0) -> Questions:
    """`unlabelled_tokens` is the default length of answers that have no labels to be scored against."""
    if arguments.prompt is not None:
        check_prompt(arguments.prompt)
    if arguments.limit > MOST_ITEMS:
        raise OptionError(f"--limit may be {MOST_ITEMS:,} at most")
    rows = read_items(
        arguments.images, arguments.prompt, arguments.metric, arguments.pages, arguments.encoding
    )
    used = sample(rows, arguments.limit, seed)
    by_labels = not arguments.ignore_labels and all(row.answers for row in used)
    if arguments.metric and not by_labels:
        raise OptionError(
            "--metric scores against answers, so it needs one for every item, and no --ignore-labels"
        )
    notes = _notes_on_items(rows, used, arguments.ignore_labels)
    if by_labels and METRICS[used[0].metric].aggregate is not fmean:
        by_labels = False
        notes.append(
            f"The {used[0].metric} metric scores a whole set at once, which gives no exact interval, so the "
            "items were judged without their answers. Use vlmprune eval to get that score."
        )
    for reference in dict.fromkeys(reference for row in used for reference in row.images):
        open_visuals(reference, 1, arguments.dpi)
    quiet_libraries()
    if by_labels:
        require_lmms_eval()
    from vlmprune.apps.tune.requests import RequestSettings

    tokens = arguments.max_new_tokens or (None if by_labels else unlabelled_tokens)
    settings = RequestSettings(by_labels, arguments.frames, arguments.instruction, tokens, arguments.dpi)
    return Questions(used, settings, notes)


def judge_plan(
    model: Any,
    checkpoint: Checkpoint,
    plan: Plan,
    questions: Questions,
    floor: float,
    folder: Path,
    calibration: tuple[list[Row], list[Row]] | None = None,
) -> dict[str, Any]:
    """Compare the plan with stock. `calibration` has the rows to fit `focus` on, and those to test on."""
    from vlmprune.apps.tune.requests import open_measurer
    from vlmprune.measure.measurer import Treatment

    settings, (fitted_on, tested) = questions.settings, calibration or ([], questions.rows)
    measurer = open_measurer(model, checkpoint, [Treatment(plan)], folder)
    if fitted_on:
        (plan,) = settings.with_calibrated_focus(measurer, fitted_on, [plan])
    result = settings.comparison(measurer, tested, "given").judge(plan, floor)
    if fitted_on:
        result["notes"].append(f"focus was measured on {len(fitted_on)} image(s), and tested on the others.")
    result["notes"] += questions.notes
    return result


@contextmanager
def working_in(folder: Path) -> Iterator[None]:
    """Explain a lack of memory or a folder that cannot be used, and keep stdout free for the result."""
    from vlmprune.io.loading.devices import memory_errors

    try:
        with memory_errors(), redirect_stdout(sys.stderr):  # some metrics print
            yield
    except OSError as error:
        raise InputError(f"cannot use {error.filename or folder}: {error.strerror or error}") from error


def _notes_on_items(rows: Sequence[Row], used: Sequence[Row], ignores_labels: bool) -> list[str]:
    notes = []
    if len(used) < len(rows):
        notes.append(
            f"{len(used)} of {len(rows)} items were used. The others have no image, or exceed --limit."
        )
    if not ignores_labels and 0 < (missing := sum(not row.answers for row in used)) < len(used):
        notes.append(f"{missing} of the items have no answer, so all were judged without their answers.")
    return notes
