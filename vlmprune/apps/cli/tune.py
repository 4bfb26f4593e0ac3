"""`vlmprune tune`"""

from __future__ import annotations

import argparse
import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vlmprune.apps.cli.arguments import (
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


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add("images", nargs="+", metavar="FILE", help=FILES_HELP)
    add_item_arguments(parser, f"{SEARCH_TOKENS} in a search and {LONG_ANSWER_TOKENS} for a given plan")
    add(
        "--out",
        type=local_path,
        metavar="YAML",
        help=f"where a safe plan goes (default for a search or --calibrate: {DEFAULT_OUT})",
    )
    add("--force", action="store_true", help="replace --out if it exists")
    add("--methods", metavar="M,M", help="what to search (default: a few of each stage)")
    add("--method", metavar="M", help="a plan to test: auto, methods joined by +, or a method with options")
    add(
        "--calibrate",
        action="store_true",
        help="first fit a given plan's focus to the model, as a search does",
    )
    add_config_argument(parser)
    add("--seed", type=int, default=0, metavar="N", help="for the sample and its split (default: 0)")
    add(
        "--cache-dir",
        type=local_path,
        default=Path("vlmprune-tune"),
        metavar="DIR",
        help="finished work, for resuming (default: %(default)s)",
    )
    add("--json", action="store_true", help="print one JSON object")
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
                "--methods names what to search, and sizes it: to test one plan, use --method alone"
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
        result["notes"].append(f"{out} is from before, and was left as it is.")


def _check_out(out: Path, may_replace: bool) -> None:
    if out.suffix.lower() not in (".yaml", ".yml") or out.is_dir():
        raise OptionError(f"--out must name a .yaml file, not {out}")
    if not out.parent.is_dir() or not os.access(out.parent, os.W_OK):
        raise InputError(f"cannot write {out}: the folder {out.parent} is missing or read-only")
    if out.exists() and not may_replace:
        raise InputError(f"{out} exists: choose another --out, or pass --force")
