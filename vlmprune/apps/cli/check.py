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
    JSON_HELP,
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
NO_FILES = (
    "That result is for one bundled photograph, so it does not show whether the plan is safe. To test that, "
    "name your own files after the model."
)
NO_OUTLIERS = (
    "LLM.int8()'s handling of outliers is turned off while logits are compared, because it makes each "
    "token's result depend on the other tokens in the same pass, with or without pruning."
)

DESCRIPTION = """
Test that pruning works correctly with your model, device and library versions, by comparing several methods
with slow reference computations.

If you also give a plan (a `--method` with its options, or a `--config`) and your own files, the command
tests whether that plan is safe on them. It runs the plan and the unpruned model on the same questions, and
prints the speed-up, the quality kept, the number of changed answers, and the five answers that differ most.
"""
EPILOG = """
If every question has an answer, quality is the plan's score as a share of the unpruned model's score.
Otherwise it is agreement with the unpruned answers: twice the length of their longest common subsequence of
words, divided by the number of words in both. Case, sentence punctuation and a document's location tags are
ignored, while other tags, signs and currencies count. A wrong number costs only one word, so read the worst
differences too. Agreement is strict for free descriptions, where one harmless change of a word alters all
that follows. Questions with the `caption` metric are always judged by agreement.

The verdict compares the quality and its 95% interval with `--floor`:

- The plan is `safe` if the whole interval is at or above the floor.
- It is `unsure` if only the estimate is. The command then says about how many more images it needs.
- It is `unsafe` if the estimate is below the floor.

The interval is a betting bound, which holds for any number of images and any distribution of scores. A plan
that is really below the floor is called safe at most 2.5% of the time, provided that your images are a
random sample of those that it will meet. Questions that share an image count as one image, with their mean
score. Even a plan that changes nothing needs 82 images at a floor of 0.95, 40 at 0.9 and 19 at 0.8. If the
questions have answers, only the images that the unpruned model gets right count towards these numbers.

The command also counts the images on which an answer changed, and those on which a number changed. It
compares both counts with the noise floor, which is what the unpruned model changes when each image is moved
by two pixels. The comparison is McNemar's exact test, and each of the two counts needs p <= 0.025. On a few
images, "not distinguishable" is weak evidence. These counts do not affect the verdict.

The exit status is 1 if a test fails or the plan is unsafe, and otherwise 0.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add(
        "images",
        nargs="*",
        metavar="MODEL FILE",
        help="The model's Hub id or folder comes first, unless you pass --model. The files to test on "
        f"follow it. {FILES_HELP}",
    )
    add_model_arguments(parser)
    add_plan_arguments(parser, "the plan saved with the model, if it has one")
    add_item_arguments(parser, str(LONG_ANSWER_TOKENS))
    add(
        "--cache-dir",
        type=local_path,
        metavar="DIR",
        help="Keep finished answers in this folder, so that an interrupted check can resume.",
    )
    add("--json", action="store_true", help=JSON_HELP)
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
