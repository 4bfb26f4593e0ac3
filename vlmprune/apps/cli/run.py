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
    JSON_HELP,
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

DESCRIPTION = """
Ask a vision-language model a question about images, PDFs or videos, and print its answer, what was pruned
and how long each stage took. All the files go into one request, unless you pass `--each`.

Choose how to prune with `--method` or `--config`. The chosen methods and their options are called the plan.
If you choose none, the command uses the plan that `vlmprune save` stored with the model. If there is no
such plan, it uses `exact`, which saves time without pruning anything, or `fastv` if you pass `--compare` or
a method option such as `--keep`.
"""
EPILOG = """
With `--each`, every answer is one line of JSON. The line has these fields, of which some appear only when
they apply:

- `file` is the file as you named it, `page` counts from 1, and `path` leads to the file from the folder of
  `--out`.
- `answer` is the model's answer. If the page or its file could not be answered, `error` says why instead.
- `prompt` is the question, if the run has several.
- `data` is the parsed answer under `--schema`. An answer that was cut short has none.
- `reasoning` is what a thinking model wrote before its answer.
- `flags` lists any of `truncated`, `loop`, `blank` and `unmatched`. The field `truncated` repeats the first
  as true or false.
- `unmatched` has up to ten passages that the answer `added` to the PDF's own text, and ten that it
  `omitted`.
- `audit` has the unpruned model's `answer`, and says whether it is the `same`.
- `answer_tokens` is the number of tokens that the model wrote.
- `image_tokens_in` and `image_tokens_out` count the image tokens before and after pruning.
- `encoder` counts the tiles and patches that were encoded, under a method that acts in the image encoder.
- `notes` has remarks on the page's batch, and `warnings` has those on its file.
- `settings` and `sha256` record the settings and the file content from which the answer was made.
- `version` is the version of this format, which is 1.

An answer ends at any end token that the tokenizer or the generation config names. It is stopped as a `loop`
when one passage of up to 1,024 tokens has repeated exactly, at least four times and over at least 400
tokens. A table row must repeat 100 times, because real tables can have many equal rows.

The `unmatched` flag applies only to transcriptions. An answer counts as one if the prompt is the page
reader's own or asks for a transcription, or if the answer copies most of the page. Pages whose text is empty
or garbled never get this flag.

Under `--schema`, an object gets no fields beyond its `properties` unless the schema allows them explicitly,
and a number is ended after 20 characters. In a CSV file, lists stay JSON within a cell, and text that a
spreadsheet would run as a formula gets a leading apostrophe.

With `--each`, the exit status is 0 if every page has an answer, 1 if some have an error, and 2 if the run
was refused or could not go on.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add_request_arguments(parser, repeats_prompt=True)
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="Cut an answer after this many tokens. By default it may fill the rest of the model's context.",
    )
    add(
        "--allow-loops",
        action="store_true",
        help="Do not stop an answer that keeps repeating itself. Use this for pages that really repeat, "
        "such as a sheet of identical labels.",
    )
    add(
        "--tags",
        action=argparse.BooleanOptionalAction,
        help="Keep the model's special tokens in the answer, or remove them. By default they are kept if "
        "they include document markup, as Granite Docling's do.",
    )
    add(
        "--compare",
        action="store_true",
        help="Also run the unpruned model, and show both answers and their times.",
    )
    add(
        "--also",
        action="append",
        default=[],
        metavar="M",
        help="Add this method, with its default options, to the comparison. You can repeat this option.",
    )
    add(
        "--overlay",
        type=local_path,
        metavar="PNG",
        help="Save a copy of the images in which the dropped parts are dark.",
    )
    add("--json", action="store_true", help=JSON_HELP)
    add = parser.add_argument_group("answering many files").add_argument
    add(
        "--each",
        action="store_true",
        help="Answer the prompt separately for every image, video and page. FILE can then be a folder, "
        "which is searched at any depth, in natural order (p2 before p10) and without its hidden "
        "files.",
    )
    add(
        "--out",
        type=local_path,
        metavar="FILE",
        help="Write the answers to this .jsonl, .md or .csv file. Run the same command again to resume. By "
        "default, the answers are printed as JSON lines.",
    )
    add(
        "--schema",
        type=local_path,
        metavar="JSON",
        help="Force every answer to match the JSON Schema in this file. The model is not shown the schema, "
        "so say in the prompt what you want.",
    )
    add(
        "--ocr",
        action="store_true",
        help="Read scans with RapidOCR first, and use its text as a guess at the answer. This speeds up a "
        "transcription without changing it, and needs the ocr extra.",
    )
    add(
        "--batch-size",
        type=positive,
        metavar="N",
        help=f"Answer this many pages at a time. The default is {each.DEFAULT_BATCH}. It has no effect if "
        "there are several prompts.",
    )
    add_audit_argument(add)
    add_model_arguments(parser)
    add_plan_arguments(parser, "the plan saved with the model, or else exact, as described above")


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
            raise OptionError(
                "--compare needs a method to compare with the unpruned model, not --method none"
            )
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
