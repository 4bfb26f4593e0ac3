"""`vlmprune tune`"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmprune.apps.cli.arguments import (
    JSON_HELP,
    Parser,
    add_config_argument,
    add_model_arguments,
    add_option_arguments,
    local_path,
    options_from,
)
from vlmprune.apps.cli.differences import side_by_side
from vlmprune.apps.cli.items import (
    FILES_HELP,
    add_item_arguments,
    floor_from,
    judge_plan,
    questions_from,
    working_in,
)
from vlmprune.apps.cli.output import printable, table
from vlmprune.apps.cli.plans import plan_from
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.apps.tune.describe import (
    conclusion,
    config_text,
    finding,
    held_out_finding,
    search_conclusion,
    table_rows,
)
from vlmprune.apps.tune.items import calibration_split, split
from vlmprune.errors import InputError, OptionError
from vlmprune.io.files import write_text
from vlmprune.measure.agreement import LONG_ANSWER_TOKENS

if TYPE_CHECKING:
    from vlmprune.plan.plan import Plan

DEFAULT_OUT = Path("plan.yaml")
SEARCH_TOKENS = 32  # a search answers each item many times

DESCRIPTION = """
Search for the fastest plan (a choice of methods and their options) that keeps the quality of the answers on
your own files, and save it for `--config` or `prune(model, config=...)`. The search also tries smaller
images, and tells you if resizing is better than any plan.

With `--method` or `--config`, the command tests that one plan instead. `vlmprune check --help` explains how
quality is measured and when a plan counts as safe.
"""
EPILOG = """
A search has three steps:

- It splits the images at random into a quarter to tune on and three quarters to hold out. It runs on as few
  as 4 images, but needs at least 109 to show that anything is safe at a floor of 0.95.
- On the tuning images, it makes each method prune harder until the quality falls below the floor, and does
  the same with smaller image sizes. It skips methods that could save less than 10% of the time. It then
  combines the best methods of different stages (encoder, tokens and cache).
- It orders up to three plans, and up to three sizes, from the most accurate to the fastest. It tests them
  on the held-out images in that order, and stops at the first that is not safe. A later one wins only if it
  is at least 1.05 times as fast.

The order is fixed before any held-out answer is seen. So the chance of recommending a plan or a size that
is below the floor is at most 5%, however many were tried. The exit status is 0 even if nothing is shown to
be safe.

Speed is that of whole requests, run one at a time after a warm-up, so keep the machine otherwise idle.

The defaults of `focus` were fitted to SmolVLM. Calibration fits its options `layer_shares` and
`head_weights` to your model, on up to 8 images and without labels, and tests the result on the other
images. Ask what you will ask in real use. The answers must be at least three tokens long.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add("images", nargs="+", metavar="FILE", help=FILES_HELP)
    add_item_arguments(parser, f"{SEARCH_TOKENS} in a search, or {LONG_ANSWER_TOKENS} in a test of one plan")
    add(
        "--out",
        type=local_path,
        metavar="YAML",
        help=f"Save the plan in this file if it is safe. The default is {DEFAULT_OUT} for a search and for "
        "--calibrate. A test of one plan saves nothing by default.",
    )
    add("--force", action="store_true", help="Replace the output file if it exists.")
    add(
        "--methods",
        metavar="M,M",
        help="Search among these methods. The default is those of ink, tome, novel, divprune, fastv and "
        "focus that fit the model. If the model has a saved plan, you need this option to start a "
        "search.",
    )
    add(
        "--method",
        metavar="M",
        help="Test this one plan instead of searching. It can be auto, several methods joined by +, or a "
        "method with options. A single name without options is treated as --methods.",
    )
    add(
        "--calibrate",
        action="store_true",
        help="With --method focus, first measure which layers and heads of this model read the image. A "
        "search always does this.",
    )
    add_config_argument(parser)
    add(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="Draw the sample of questions with this random seed. The default is %(default)s.",
    )
    add(
        "--cache-dir",
        type=local_path,
        default=Path("vlmprune-tune"),
        metavar="DIR",
        help="Keep finished answers in this folder, so that the same command resumes. They are reused only "
        "for the same plans, machine and source code. The default is %(default)s.",
    )
    add("--json", action="store_true", help=JSON_HELP)
    add_model_arguments(parser)
    add_option_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    floor, plan = floor_from(arguments), _given_plan(arguments)
    out = arguments.out or (DEFAULT_OUT if plan is None or arguments.calibrate else None)
    if out is not None:
        _check_out(out, arguments.force)
    result, lines = _search(arguments, floor, out) if plan is None else _test(arguments, plan, floor, out)
    if out is not None:
        lines.append(
            f"Saved in {out}, for prune(model, config=...)." if result["saved"] else "No config was written."
        )
    print(json.dumps(result) if arguments.json else printable("\n".join(lines)))


def _given_plan(arguments: argparse.Namespace) -> Plan | None:
    """None for a search. `--method` with bare names is one, as `--methods` is."""
    method, has_options = arguments.method, bool(options_from(arguments)) or arguments.calibrate
    if arguments.methods is not None:
        if method is not None or arguments.config is not None or has_options:
            raise OptionError(
                "--methods starts a search, which chooses the options itself, so it cannot be combined with "
                "--method, --config or a method's options: to test one plan, use --method alone"
            )
        return None
    is_bare = method is not None and "+" not in method and method.strip().lower() != "auto"
    plan = None if is_bare and not has_options and arguments.config is None else plan_from(arguments)
    if arguments.calibrate and not (plan and plan.cache and plan.cache.name == "focus"):
        raise OptionError("--calibrate measures the layers and heads of focus: add --method focus")
    return plan


def _search(arguments: argparse.Namespace, floor: float, out: Any) -> tuple[dict[str, Any], list[str]]:
    questions = questions_from(arguments, SEARCH_TOKENS, arguments.seed)
    halves = split(questions.rows)
    from vlmprune.apps.tune.ladders import ladders, named_methods
    from vlmprune.apps.tune.run import run_tuning

    names = arguments.method if arguments.methods is None else arguments.methods
    methods = None if names is None else named_methods(names.split(","))
    chosen = ChosenModel(arguments)
    plans = ladders(chosen.checkpoint, methods)
    with working_in(arguments.cache_dir):
        result = run_tuning(
            chosen.load(), chosen.checkpoint, plans, halves, questions.settings, floor, arguments.cache_dir
        )
        result["notes"] += questions.notes
        _save(result, chosen, out, result["plan"] and held_out_finding(result, "plan"))
    differences = side_by_side(result["differences"], "Its worst differences on the held-out items")
    return result, [table(table_rows(result)), "", *result["notes"], *search_conclusion(result), *differences]


def _test(
    arguments: argparse.Namespace, plan: Plan, floor: float, out: Any
) -> tuple[dict[str, Any], list[str]]:
    questions, folder = questions_from(arguments, LONG_ANSWER_TOKENS, arguments.seed), arguments.cache_dir
    calibration = calibration_split(questions.rows) if arguments.calibrate else None
    chosen = ChosenModel(arguments)
    plan = chosen.checkpoint.check(plan)
    with working_in(folder):
        result = judge_plan(chosen.load(), chosen.checkpoint, plan, questions, floor, folder, calibration)
        _save(result, chosen, out, finding(result) if result["verdict"] == "safe" else None)
    return result, [*side_by_side(result["differences"]), *result["notes"], *conclusion(result)]


def _save(result: dict[str, Any], chosen: ChosenModel, out: Path | None, evidence: str | None) -> None:
    """Add the set-up to the result, and write its plan if there is `evidence` in its favour."""
    from vlmprune.io.loading.devices import describe_machine

    result |= {
        "model": chosen.name,
        "longest_edge": chosen.longest_edge,
        "environment": describe_machine(chosen.device, chosen.dtype) | chosen.options.given(),
        "saved": str(out) if out and evidence else None,
    }
    if out and evidence:
        loaded = "".join(f", with {name}={value}" for name, value in chosen.options.given().items())
        write_text(out, config_text(result, evidence + loaded))
    elif out and out.exists():
        result["notes"].append(f"{out} already existed, and was left as it is.")


def _check_out(out: Path, may_replace: bool) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise OptionError(f"--out must name a .yaml file, not {out}")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(f"cannot write {out}: the folder {out.parent} is missing or read-only")
    if out.exists() and not may_replace:
        raise InputError(f"{out} exists: choose another --out, or pass --force")
