"""`vlmprune run`"""

from __future__ import annotations

import argparse
import json
import os
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

import vlmprune
from vlmprune.cli.arguments import (
    add_model_arguments,
    add_plan_arguments,
    add_request_arguments,
    plan_from,
    positive,
)
from vlmprune.cli.output import printable, table
from vlmprune.cli.request import ChosenModel, check_prompt, open_visuals
from vlmprune.errors import InputError, OptionError
from vlmprune.plan import Plan
from vlmprune.runner.timing import Timing


def add_parser(commands: Any) -> None:
    summary = "answer a question about images with a pruned model"
    parser = commands.add_parser("run", help=summary, description=summary)
    add = parser.add_argument
    add_request_arguments(parser)
    add("--max-new-tokens", type=positive, metavar="N", default=64, help="default: %(default)s")
    add("--compare", action="store_true", help="run the stock model too, and set the times side by side")
    add("--overlay", type=Path, metavar="PNG", help="draw the kept tokens on the images, into this file")
    add("--json", action="store_true", help="print one JSON object")
    add_model_arguments(parser)
    add_plan_arguments(parser)
    parser.set_defaults(main=main)


def main(arguments: argparse.Namespace) -> None:
    plan = plan_from(arguments)
    _check_request(arguments, plan)
    visuals = open_visuals(arguments.images, arguments.frames)
    chosen = ChosenModel(arguments, visuals=visuals)
    checkpoint = chosen.checkpoint
    checkpoint.check(plan)
    inputs = chosen.inputs(visuals, arguments.prompt)
    from vlmprune.runner.runner import Result, Runner  # slow, so after the quick checks

    runner = Runner(chosen.load(), checkpoint.processor)

    def answer(plan: Plan | None) -> tuple[str, Result]:
        result = runner.generate(inputs, plan, max_new_tokens=arguments.max_new_tokens, do_sample=False)
        result.show_warnings()
        new = result.output.sequences[0, inputs["input_ids"].shape[1] :]
        return checkpoint.processor.decode(new, skip_special_tokens=True).strip(), result

    if arguments.compare:
        runner.warm_up(inputs, plan)
    text, pruned = answer(plan)
    report, timing = pruned.report, pruned.timing
    assert report is not None
    stock = answer(None) if arguments.compare else None

    setup = chosen.describe()
    if arguments.json:
        result = {"answer": text, "report": report.to_dict(), "seconds": asdict(timing), **setup}
        if stock:
            result["stock"] = {"answer": stock[0], "seconds": asdict(stock[1].timing)}
        print(json.dumps(result))
    else:
        answers = f"pruned: {text}\nstock:  {stock[0]}" if stock else text
        times = _comparison(stock[1].timing, timing) if stock else table(_stage_times(timing))
        print(printable(f"{answers}\n\n{report}\n\n{', '.join(setup.values())}\n{times}"))
    if arguments.overlay:
        _save(vlmprune.overlay(chosen.seen_images(visuals), report, checkpoint.processor), arguments.overlay)


def _check_request(arguments: argparse.Namespace, plan: Plan) -> None:
    check_prompt(arguments.prompt)
    if (path := arguments.overlay) is None:
        return
    if plan.methods == [plan.cache]:
        raise OptionError("--overlay draws what a vision or token method kept, and this plan has none")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp") or path.is_dir():
        raise OptionError(f"--overlay must name a .png, .jpg or .webp file, not {path}")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {path.parent} is missing or read-only")
    if path.exists() and any(os.path.exists(image) and path.samefile(image) for image in arguments.images):
        raise InputError(f"--overlay would overwrite the input image {path}")


def _save(image: Any, path: Path) -> None:
    try:
        image.save(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {path}: {error}") from None
    print(printable(f"overlay saved to {path}"), file=sys.stderr)


def _stages(timing: Timing) -> dict[str, float | None]:
    return {
        "encoder": timing.encoder,
        "prefill": timing.prefill,
        "first token": timing.first_token,
        "decode, per token": timing.per_token,
    }


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"


def _stage_times(timing: Timing) -> list[list[str]]:
    return [[stage, _milliseconds(seconds)] for stage, seconds in _stages(timing).items()]


def _comparison(stock: Timing, pruned: Timing) -> str:
    rows = [["", "stock", "pruned", "speed-up"]]
    for (stage, before), after in zip(_stages(stock).items(), _stages(pruned).values(), strict=True):
        ratio = f"{before / after:.2f}x" if before and after else "-"
        rows.append([stage, _milliseconds(before), _milliseconds(after), ratio])
    share = stock.encoder / stock.first_token
    return f"{table(rows)}\nOne run each. The encoder is {share:.0%} of stock's first token."
