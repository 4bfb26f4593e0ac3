"""`vlmprune check`"""

from __future__ import annotations

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vlmprune.apps.cli.arguments import (
    DEFAULT_MODEL,
    DEFAULT_PROMPT,
    Parser,
    add_model_arguments,
    add_plan_arguments,
    local_path,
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
from vlmprune.apps.cli.output import printable
from vlmprune.apps.cli.plans import plan_from
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.apps.tune.describe import conclusion, finding
from vlmprune.errors import OptionError
from vlmprune.io.documents import open_picture
from vlmprune.io.images import SAMPLE_IMAGE
from vlmprune.measure.agreement import LONG_ANSWER_TOKENS

SAMPLE_TOKENS = 32
NO_FILES = "That was on a bundled photograph, and is no check: name your own files after the model."
NO_OUTLIERS = (
    "Logits are compared with LLM.int8()'s outliers off, as those make each token depend on the others in "
    "its call, pruned or not."
)


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add(
        "images",
        nargs="*",
        metavar="MODEL FILE",
        help=f"the model, unless --model names it; then {FILES_HELP}",
    )
    add_model_arguments(parser)
    add_plan_arguments(parser, "the model's saved plan, if it has one")
    add_item_arguments(parser, str(LONG_ANSWER_TOKENS))
    add("--cache-dir", type=local_path, metavar="DIR", help="keep finished answers here, for resuming")
    add("--json", action="store_true", help="print one JSON object")
    parser.set_defaults(model=None)


def main(arguments: argparse.Namespace) -> int:
    if arguments.model is None:
        arguments.model, *arguments.images = arguments.images or [DEFAULT_MODEL]
    plan, floor, has_files = plan_from(arguments), floor_from(arguments), bool(arguments.images)
    if plan is None and (has_files or arguments.prompt):
        raise OptionError("files and --prompt are for testing a plan: name one with --method or --config")
    if plan is not None:
        if not has_files:
            arguments.images, arguments.prompt = [str(SAMPLE_IMAGE)], arguments.prompt or DEFAULT_PROMPT
        questions = questions_from(arguments, LONG_ANSWER_TOKENS if has_files else SAMPLE_TOKENS)
    chosen = ChosenModel(arguments, small=not has_files)
    plan = plan and chosen.checkpoint.check(plan)
    from importlib.metadata import version

    from vlmprune.apps.check import Outcome, run_checks
    from vlmprune.io.loading.outliers import without_outliers

    def show(*lines: str) -> None:
        if not arguments.json:
            print(printable("\n".join(lines)), flush=True)

    def record(outcome: Outcome) -> None:
        outcomes.append(outcome)
        show(f"{'ok' if outcome.passed else 'FAILED':<8}{outcome.name}: {outcome.detail}")

    setup: dict[str, Any] = {
        **chosen.describe(),
        **{name: version(name) for name in ("torch", "transformers")},
    }
    show(", ".join(f"{key} {value}" for key, value in setup.items()))
    model, outcomes, caveat = chosen.load(), list[Outcome](), ""
    with without_outliers(model) as had_outliers:
        if had_outliers:
            setup["note"] = NO_OUTLIERS
            show(NO_OUTLIERS)
        for outcome in run_checks(model, chosen.checkpoint.processor, open_picture(SAMPLE_IMAGE), plan):
            record(outcome)
    if plan is not None:
        with tempfile.TemporaryDirectory(prefix="vlmprune-check-") as scratch:
            folder = arguments.cache_dir or Path(scratch)
            with working_in(folder):
                answers = judge_plan(model, chosen.checkpoint, plan, questions, floor, folder)
        if has_files and answers["verdict"] == "unsure":
            caveat = " The plan is not shown to be safe."
        elif has_files:
            record(Outcome("the plan keeps your answers", answers["verdict"] == "safe", finding(answers)))
        lines = list(conclusion(answers))
        show(
            *side_by_side(answers["differences"]),
            *answers["notes"],
            *(lines if has_files else [lines[0], NO_FILES]),
        )
        setup |= {"plan": str(plan), "answers": answers}
    failed = sum(not outcome.passed for outcome in outcomes)
    count = f"{failed} of {len(outcomes)} checks failed." if failed else f"All {len(outcomes)} checks passed."
    show(count + caveat)
    if arguments.json:
        print(
            json.dumps({**setup, "passed": not failed, "checks": [asdict(outcome) for outcome in outcomes]})
        )
    return int(failed > 0)
