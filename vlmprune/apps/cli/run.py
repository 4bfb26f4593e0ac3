"""`vlmprune run`"""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import vlmprune
from vlmprune.apps.cli import each
from vlmprune.apps.cli.arguments import (
    Parser,
    add_audit_argument,
    add_model_arguments,
    add_plan_arguments,
    add_request_arguments,
    local_path,
    positive,
)
from vlmprune.apps.cli.output import printable, say
from vlmprune.apps.cli.plans import plan_from
from vlmprune.apps.cli.request import ChosenModel, check_prompt, visuals_from
from vlmprune.apps.cli.times import comparison, stage_times
from vlmprune.errors import InputError, OptionError
from vlmprune.io.answers import Answer, Decoder
from vlmprune.io.load_options import LOAD_OPTIONS
from vlmprune.io.visuals import split_pages

if TYPE_CHECKING:
    from vlmprune.measure.runner import Result
    from vlmprune.plan.plan import Plan

MARKS = {"truncated": "cut at --max-new-tokens", "loop": "stopped in a loop"}


def add_arguments(parser: Parser) -> None:
    add = parser.add_argument
    add_request_arguments(parser, repeats_prompt=True)
    add("--max-new-tokens", type=positive, metavar="N", help="default: the rest of the model's context")
    add("--allow-loops", action="store_true", help="do not stop an answer that keeps repeating itself")
    add(
        "--tags",
        action=argparse.BooleanOptionalAction,
        help="keep special tokens in answers (default: if the model has markup among them, as Docling has)",
    )
    add("--compare", action="store_true", help="run the stock model too, and set the times side by side")
    add(
        "--also",
        action="append",
        default=[],
        metavar="M",
        help="another method for --compare, at its defaults",
    )
    add(
        "--overlay", type=local_path, metavar="PNG", help="draw the kept tokens on the images, into this file"
    )
    add("--json", action="store_true", help="print one JSON object")
    add = parser.add_argument_group("many files").add_argument
    add("--each", action="store_true", help="one answer for each image, video or page, of folders too")
    add(
        "--out",
        type=local_path,
        metavar="FILE",
        help="a .jsonl, .md or .csv file for those; name it again to resume",
    )
    add("--schema", type=local_path, metavar="JSON", help="a JSON Schema that each answer must match")
    add(
        "--ocr",
        action="store_true",
        help="draft the answers of scans from OCR, which changes only their speed",
    )
    add("--batch-size", type=positive, metavar="N", help=f"pages at a time (default: {each.DEFAULT_BATCH})")
    add_audit_argument(add)
    add_model_arguments(parser)
    add_plan_arguments(
        parser, "the model's saved plan, or else exact; with --keep or --compare, fastv; none is stock"
    )


@dataclass(frozen=True)
class Outcome:
    answer: Answer
    result: Result

    def to_dict(self) -> dict[str, Any]:
        report = {} if self.result.report is None else {"report": self.result.report.to_dict()}
        return {**self.answer.to_dict(), **report, "seconds": asdict(self.result.timing)}

    def __str__(self) -> str:
        return self.answer.text + "".join(f" [{MARKS[flag]}]" for flag in self.answer.flags)


def main(arguments: argparse.Namespace) -> int:
    _check_flags(arguments)
    plan = plan_from(arguments, default="fastv", compares=arguments.compare)
    if arguments.each:
        return each.main(arguments, plan)
    plans = _plans(arguments, plan)
    visuals = visuals_from(arguments)
    chosen = ChosenModel(arguments, visuals=visuals)
    checkpoint = chosen.checkpoint
    for given in filter(None, plans.values()):
        checkpoint.check(given)
    inputs = chosen.inputs(visuals, arguments.prompt[0] if arguments.prompt else None)
    from vlmprune.measure.runner import Runner  # slow, so after the quick checks

    runner = Runner(chosen.load(), checkpoint.processor)
    decoder = Decoder(checkpoint.processor, runner.model.generation_config, arguments.tags)
    if arguments.compare:
        runner.warm_up(inputs, plan)
    answers = {}
    for name, other in plans.items():
        answer, result = runner.answer(
            inputs, other, decoder, arguments.max_new_tokens, not arguments.allow_loops
        )
        result.show_warnings()
        answers[name] = Outcome(answer, result)

    print(_as_json(answers, chosen.describe()) if arguments.json else _as_text(answers, chosen.describe()))
    if arguments.overlay and (report := next(iter(answers.values())).result.report):
        _save(vlmprune.overlay(chosen.seen_images(visuals), report, checkpoint.processor), arguments.overlay)
    return 0


def _plans(arguments: argparse.Namespace, plan: Plan | None) -> dict[str, Plan | None]:
    """By the name that each is shown under: the plan itself first, and stock last."""
    from vlmprune.plan.plan import make_plan

    if arguments.overlay and (plan is None or plan.methods in ([plan.cache], [plan.exact])):
        raise OptionError("--overlay draws what a vision or token method kept: name one with --method")
    if plan is None:
        if arguments.compare:
            raise OptionError("--compare sets a plan beside stock, and --method none is no plan")
        return {"stock": None}
    others = [other for name in arguments.also if (other := make_plan(name, None, {})) != plan]
    named: dict[str, Plan | None] = {plan.name if others else "pruned": plan}
    named |= {f"{x.name} (defaults)" if x.name == plan.name else x.name: x for x in others}
    return {**named, "stock": None} if arguments.compare else named


def _as_json(answers: dict[str, Outcome], setup: dict[str, Any]) -> str:
    first, *others = answers.values()
    result = {**first.to_dict(), **setup}
    if others:
        result["stock"] = others.pop().to_dict()
    if others:
        result["also"] = [other.to_dict() for other in others]
    return json.dumps(result)


def _as_text(answers: dict[str, Outcome], setup: dict[str, Any]) -> str:
    results = {name: answer.result for name, answer in answers.items()}
    reports = [str(result.report) for result in results.values() if result.report]
    if len(answers) == 1:
        (answer,) = answers.values()
        said, times = str(answer), stage_times(answer.result.timing)
    else:
        width = max(map(len, answers)) + 2
        said = "\n".join(f"{name + ':':<{width}}{answer}" for name, answer in answers.items())
        times = comparison(results.pop("stock").timing, results)
    named = (f"{name}={value}" if name in LOAD_OPTIONS else value for name, value in setup.items())
    return printable("\n\n".join([said, *reports, f"{', '.join(named)}\n{times}"]))


def _check_flags(arguments: argparse.Namespace) -> None:
    for prompt in arguments.prompt or ():
        check_prompt(prompt)
    for_each = {
        name: getattr(arguments, name.replace("-", "_"))
        for name in ("out", "batch-size", "schema", "ocr", "audit")
    }
    for_each["prompt more than once"] = len(arguments.prompt or ()) > 1
    if not arguments.each and (flag := next((name for name, given in for_each.items() if given), None)):
        raise OptionError(f"--{flag} is for --each, which answers each image or page by itself")
    if arguments.also and not arguments.compare:
        raise OptionError("--also adds a method to --compare, which was not given")
    if (path := arguments.overlay) is None:
        return
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or path.is_dir():
        raise OptionError(f"--overlay must name a .png, .jpg or .webp file, not {path}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is missing or read-only")
    images = [os.path.expanduser(split_pages(image)[0]) for image in arguments.images]
    if path.exists() and any(os.path.exists(image) and path.samefile(image) for image in images):
        raise InputError(f"--overlay would overwrite the input image {path}")


def _save(image: Any, path: Path) -> None:
    try:
        image.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {error}") from None
    say(f"overlay saved to {path}")
