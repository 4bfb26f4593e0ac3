"""`vlmprune tune`"""

import argparse
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vlmprune.cli.arguments import add_model_arguments, positive
from vlmprune.cli.output import printable, quiet_libraries, table
from vlmprune.cli.request import ChosenModel, check_prompt
from vlmprune.errors import InputError, OptionError
from vlmprune.evaluate.extra import require_lmms_eval
from vlmprune.evaluate.tasks.metrics import METRICS
from vlmprune.evaluate.tasks.rows import Row
from vlmprune.io.images import open_picture
from vlmprune.io.video import DEFAULT_FRAMES, is_video, open_video
from vlmprune.options import parse_value, share
from vlmprune.tune.describe import config_text, table_rows, verdict
from vlmprune.tune.items import read_items, split

MOST_ITEMS = 5000


def add_parser(commands: Any) -> None:
    summary = "find the fastest plan that keeps the answers to your own questions"
    parser = commands.add_parser("tune", help=summary, description=summary)
    add = parser.add_argument
    add(
        "images",
        nargs="+",
        metavar="FILE",
        help="a JSONL or CSV file of questions, with or without answers; or images",
    )
    add("--prompt", metavar="TEXT", help="what to ask of each image")
    add(
        "--floor", default="0.95", metavar="X", help="the share of the quality to keep (default: %(default)s)"
    )
    add("--out", type=Path, default=Path("plan.yaml"), metavar="YAML", help="default: %(default)s")
    add("--force", action="store_true", help="replace --out if it exists")
    add("--methods", "--method", metavar="M,M", help="what to try (default: a few of each stage)")
    add(
        "--limit", type=positive, default=100, metavar="N", help="use a random N items at most (default: 100)"
    )
    add("--seed", type=int, default=0, metavar="N", help="for that sample and its split (default: 0)")
    add("--metric", choices=list(METRICS), help="instead of the file's own")
    add("--ignore-labels", action="store_true", help="judge by agreement with the unpruned answers")
    add("--instruction", metavar="TEXT", help="follows each question, or holds it as {question}")
    add("--max-new-tokens", type=positive, metavar="N", help="default: the metric's own, or 32")
    add(
        "--frames",
        type=positive,
        default=DEFAULT_FRAMES,
        metavar="N",
        help="of each video (default: %(default)s)",
    )
    add(
        "--cache-dir",
        type=Path,
        default=Path("vlmprune-tune"),
        metavar="DIR",
        help="finished work, for resuming (default: %(default)s)",
    )
    add("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)
    parser.set_defaults(main=main)


def main(arguments: argparse.Namespace) -> None:
    floor = share("--floor", parse_value(arguments.floor))
    _check_flags(arguments)
    rows = read_items(arguments.images, arguments.prompt, arguments.metric)
    halves = split(rows, arguments.limit, arguments.seed)
    used = [*halves[0], *halves[1]]
    by_labels = not arguments.ignore_labels and all(row.answers for row in used)
    if arguments.metric and not by_labels:
        raise OptionError(
            "--metric scores against answers, so it needs one for every item, and no --ignore-labels"
        )
    for path in dict.fromkeys(path for row in used for path in row.images):
        open_video(path, 1) if is_video(path) else open_picture(path)

    quiet_libraries()
    require_lmms_eval()
    from vlmprune.io.loading.devices import describe_machine, memory_errors
    from vlmprune.tune.judge import Asking
    from vlmprune.tune.ladders import ladders, named_methods
    from vlmprune.tune.run import run_tuning

    methods = None if arguments.methods is None else named_methods(arguments.methods.split(","))
    chosen = ChosenModel(arguments)
    plans = ladders(chosen.checkpoint, methods)
    asking = Asking(by_labels, arguments.frames, arguments.instruction, arguments.max_new_tokens)
    try:
        with memory_errors(), redirect_stdout(sys.stderr):  # some metrics print
            result = run_tuning(
                chosen.load(), chosen.checkpoint, plans, halves, asking, floor, arguments.cache_dir
            )
        result |= {
            "model": chosen.name,
            "longest_edge": chosen.longest_edge,
            "environment": describe_machine(chosen.device, chosen.dtype),
            "saved": str(arguments.out) if result["plan"] else None,
        }
        if result["saved"]:
            from vlmprune.evaluate.sweep.outputs import write_text

            write_text(arguments.out, config_text(result))
    except OSError as error:
        raise InputError(
            f"cannot use {error.filename or arguments.cache_dir}: {error.strerror or error}"
        ) from error
    result["notes"] += _notes_on_items(rows, used, arguments.ignore_labels)
    if not result["saved"] and arguments.out.exists():
        result["notes"].append(f"{arguments.out} is from before, and was left as it is.")
    if arguments.json:
        print(json.dumps(result))
        return
    saved = (
        f"Saved in {arguments.out}, for prune(model, config=...)."
        if result["saved"]
        else "No config was written."
    )
    print(printable("\n".join([table(table_rows(result)), "", *result["notes"], *verdict(result), saved])))


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.prompt is not None:
        check_prompt(arguments.prompt)
    if arguments.limit > MOST_ITEMS:
        raise OptionError(f"--limit may be {MOST_ITEMS:,} at most")
    out = arguments.out
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise OptionError(f"--out must name a .yaml file, not {out}")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(f"cannot write {out}: the folder {out.parent} is missing or read-only")
    if out.exists() and not arguments.force:
        raise InputError(f"{out} exists: choose another --out, or pass --force")


def _notes_on_items(rows: list[Row], used: list[Row], ignores_labels: bool) -> list[str]:
    notes = []
    if len(used) < len(rows):
        notes.append(f"{len(used)} of {len(rows)} items were used: those with an image, up to --limit.")
    if not ignores_labels and 0 < (missing := sum(not row.answers for row in used)) < len(used):
        notes.append(f"{missing} of the items have no answer, so all were judged without their answers.")
    return notes
