"""`vlmprune bench`"""

from __future__ import annotations

import argparse
import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from vlmprune.apps.bench.shapes import SHAPES, PageShape, shape_named
from vlmprune.apps.cli.arguments import (
    DEFAULT_MODEL,
    JSON_HELP,
    Parser,
    add_config_argument,
    add_model_arguments,
    add_option_arguments,
    add_request_arguments,
    options_from,
    positive,
)
from vlmprune.apps.cli.output import printable, quiet_libraries, table
from vlmprune.apps.cli.plans import saved_plan
from vlmprune.apps.cli.request import ChosenModel, check_document_flags, check_prompt, visuals_from
from vlmprune.apps.evaluate.sweep.view import model_name
from vlmprune.errors import InputError, OptionError
from vlmprune.io.load_options import LoadOptions
from vlmprune.io.video import Video
from vlmprune.plan.options import amount, parse_value

if TYPE_CHECKING:
    from vlmprune.plan.plan import Plan

DEFAULT_METHODS = "fastv,lookm,snapkv"

SHAPE_FLAGS, MODEL_FLAGS = (
    ("width", "layers", "pictures"),
    ("images", "frames", "pages", "dpi", "longest_edge", "max_pixels", "min_pixels", "device_map"),
)
PAGE_FLAGS = ("images", "pages", "dpi", "max_pixels")  # those that a shape with a packed encoder takes
MOST = {"batch": 1024, "rounds": 10_000, "width": 16_384, "layers": 256, "pictures": 1024}

DESCRIPTION = """
Measure how much time and memory each pruning method saves on one request, compared with the stock
(unmodified) model. The command ends by saying whether the image encoder, the prefill or decoding takes most
of the time, which decides what kind of method can help.

After a warm-up, each round runs every method once and the stock model twice, in shuffled order. A speed-up
is the median of the ratios within rounds. The row "stock again" shows how much the machine's own noise
moves a ratio.
"""
EPILOG = """
The tables use these terms:

- Selection is the part of the encoder and prefill times that a method spends on scoring, choosing, merging
  and evicting. It leaves out scoring that is fused with attention.
- The FLOP ratio is the stock model's multiply-adds in prefill divided by the method's. A second table
  includes the image encoder's, and shows what share of that ratio the measured speed-up reaches.
- "vs short prompt" compares the method's decoding speed with that of the stock model on a text prompt as
  short as the method's cache. That is the most that a smaller cache could gain, so 1.00 means no overhead.
  "with decode=grow" is the same for a cache that is compressed only once.
- "fastv, published recipe" is FastV on eager attention, which the paper's code needs. It keeps vlmprune's
  other optimisations, so it flatters the original.
- kvpress runs on a decoder of the same shape in a bare decoding loop, and is compared with its own stock
  model. It compresses only the prompt.

A shape whose name ends in a size, such as `llava-1.5-7b`, has the model's true size. One that ends in
`-cpu` has the true depth and number of image tokens, but a decoder of width 512. Its image encoder is
negligible on the LLaVA and OneVision shapes, and an eighth of the true width on the Qwen shapes. In a
narrow model, attention and Python overhead take a much larger share of the time than they do at the true
size.

The LLaVA and OneVision shapes are given noise as their images. The Qwen shapes are given your files, or
else a typeset page, at up to `--max-pixels` (1,048,576 by default).
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    add_request_arguments(parser)
    add(
        "--methods",
        "--method",
        metavar="M,M",
        help=f"Time these methods. The default is the plan saved with the model, or else {DEFAULT_METHODS}.",
    )
    add(
        "--budgets",
        nargs="+",
        action="extend",
        metavar="B",
        help="Time each method at each of these sizes, such as 0.5,0.25. A budget sets the option that "
        "sizes the method, such as keep, budget or effort.",
    )
    add_config_argument(parser)
    add(
        "--batch",
        type=positive,
        default=1,
        metavar="N",
        help="Run a batch of this many prompts, which differ in length. The default is %(default)s.",
    )
    add(
        "--rounds",
        type=positive,
        default=6,
        metavar="N",
        help="Time the first token this many times for each method. The default is %(default)s, which is "
        "the fewest that give a 95%% interval.",
    )
    add(
        "--decode-rounds",
        type=positive,
        default=15,
        metavar="N",
        help="Time the decoding of 8 tokens this many times for each method. The default is %(default)s.",
    )
    add(
        "--answer-tokens",
        type=positive,
        default=32,
        metavar="N",
        help="Assume an answer of this length when estimating the speed-up of a whole request. The default "
        "is %(default)s.",
    )
    add(
        "--chunk-size",
        type=positive,
        metavar="N",
        help="Under cache methods, prefill the prompt in chunks of this many tokens.",
    )
    add("--compile", action="store_true", help="Under cache methods, compile the decoding step.")
    add(
        "--kvpress",
        metavar="PYTHON",
        help="Also time the kvpress library, using this Python interpreter from an environment in which it "
        "is installed. `make .venv/kvpress/bin/python` builds one.",
    )
    add("--json", action="store_true", help=JSON_HELP)
    add = parser.add_argument_group("timing whole answers under the exact method").add_argument
    add(
        "--drafts",
        action="store_true",
        help="Instead of timing --methods, answer each page with the unmodified model and with exact, "
        "which uses the PDF's own text as its guess at the answer.",
    )
    add("--ocr", action="store_true", help="Also use OCR as the guess, and include the time that it takes.")
    add(
        "--controls",
        action="store_true",
        help="Also time the best and worst cases: a guess that is the right answer with every 24th token "
        "changed, a guess of shuffled tokens, and no guess.",
    )
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="Cut each answer after this many tokens. The default is the whole answer, or 128 tokens with "
        "--shape.",
    )
    add_model_arguments(parser)
    parser.set_defaults(model=None)  # so that --shape can refuse any --model
    add = parser.add_argument_group("timing a model with random weights").add_argument
    add(
        "--shape",
        metavar="NAME",
        help="Instead of loading --model, build this well-known architecture with random weights, which "
        f"needs no download. The choices are {', '.join(SHAPES)}.",
    )
    add("--width", type=positive, metavar="N", help="Give the decoder this hidden size, a multiple of 64.")
    add("--layers", type=positive, metavar="N", help="Give the decoder this many layers.")
    add("--pictures", type=positive, metavar="N", help="Put this many images into the longest prompt.")
    add_option_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    if arguments.model is None and not arguments.shape:
        arguments.model = DEFAULT_MODEL
    named = _named(_plans(arguments), arguments)
    plans = list(named.values())
    _check_flags(arguments, plans)
    options = LoadOptions.among(vars(arguments))
    quiet_libraries()
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the memory profiler announces each start and stop
    if arguments.drafts:
        from vlmprune.apps.cli.bench_drafts import on_files, on_shape

        return (
            on_shape(arguments, *_from_shape(arguments, [], options))
            if arguments.shape
            else on_files(arguments)
        )
    from transformers import CompileConfig

    from vlmprune.apps.bench.describe import advice, tables
    from vlmprune.apps.bench.kvpress import check_kvpress, run_kvpress
    from vlmprune.apps.bench.run import run_bench, too_large_for_eager
    from vlmprune.io.loading.devices import describe_machine, memory_errors

    if arguments.kvpress:
        check_kvpress(arguments.kvpress)
    settings = {
        "prefill_chunk_size": arguments.chunk_size,
        "compile_config": CompileConfig() if arguments.compile else None,
    }
    with memory_errors():
        model, request = (
            _from_shape(arguments, plans, options) if arguments.shape else _from_checkpoint(arguments, plans)
        )
        peers = None
        if arguments.kvpress:  # first, so that its failure costs no finished measurement
            tokens, bound = request["input_ids"].shape[1], next(plan.bound for plan in plans if plan.bound)
            share, eager = min(1, bound.budget_for(tokens) / tokens), not too_large_for_eager(model, request)
            peers = run_kvpress(
                arguments.kvpress, model, tokens, share, arguments.rounds, arguments.decode_rounds, eager
            )
        results = run_bench(
            model,
            request,
            named,
            arguments.rounds,
            arguments.decode_rounds,
            {k: v for k, v in settings.items() if v},
        )
    text = model.config.text_config
    title = arguments.shape or model_name(arguments.model)
    results["model"] = f"{title}, {text.num_hidden_layers} layers of width {text.hidden_size}"
    results["environment"] = describe_machine(model.device, model.dtype) | options.given()
    if peers is not None:
        results["kvpress"] = peers
        if arguments.budgets:
            first = next(name for name, plan in named.items() if plan.bound)
            results["notes"].append(f"kvpress ran at the budget of {first}.")
    results["advice"] = list(advice(results, arguments.answer_tokens))
    if arguments.json:
        print(json.dumps(results))
        return
    lengths = "+".join(f"{count:,}" for count in results["request"]["tokens"])
    head = [
        f"{results['model']}; {lengths} tokens, {results['request']['image_tokens']:,} of them images",
        f"The encoder has {results['encoder_share']:.0%} of stock's FLOPs up to the first token.",
        ", ".join(f"{name} {value}" for name, value in results["environment"].items()),
        f"Medians of {arguments.rounds} interleaved rounds ({arguments.decode_rounds} of decoding), "
        "with 95% intervals where there were six rounds or more.",
    ]
    parts = ["\n".join(head), *map(table, tables(results)), "\n".join(results["notes"] + results["advice"])]
    print(printable("\n\n".join(parts)))


def _plans(arguments: argparse.Namespace) -> list[Plan]:
    from vlmprune.plan.plan import make_plan, with_shared_options

    options = options_from(arguments)
    if arguments.drafts and (options or arguments.methods or arguments.config or arguments.budgets):
        raise OptionError("--drafts measures the exact plan: leave out --methods, --config and their options")
    if arguments.drafts:
        return []
    if arguments.ocr or arguments.controls or arguments.max_new_tokens:
        raise OptionError("--ocr, --controls and --max-new-tokens are for --drafts, which was not given")
    if arguments.config is not None:
        return [make_plan(arguments.methods, arguments.config, options)]
    if arguments.methods is None and not arguments.shape and (saved := saved_plan(arguments.model, options)):
        return [saved]
    names = DEFAULT_METHODS if arguments.methods is None else arguments.methods
    return with_shared_options(
        [make_plan(name, None, {}) for name in dict.fromkeys(names.split(","))], options
    )


def _named(plans: list[Plan], arguments: argparse.Namespace) -> dict[str, Plan]:
    """Each plan at each of the budgets, if there are any, by the name of its row."""
    if not arguments.budgets:
        return {plan.name: plan for plan in plans}
    from vlmprune.apps.evaluate.sweep.arms import plans_at_budgets

    words = [x.strip() for x in ",".join(arguments.budgets).split(",") if x.strip()]
    budgets = [amount("budgets", parse_value(x)) for x in words]
    return plans_at_budgets(plans, options_from(arguments), budgets)


def _check_flags(arguments: argparse.Namespace, plans: list[Plan]) -> None:
    for name, most in MOST.items():
        if (getattr(arguments, name) or 0) > most:
            raise OptionError(f"--{name} may be {most:,} at most")
    given = {name for name in MODEL_FLAGS if getattr(arguments, name)}
    if isinstance(SHAPES.get(arguments.shape), PageShape):
        if arguments.model is not None or given - set(PAGE_FLAGS):
            raise OptionError(
                "this --shape brings its own model, so it accepts only files, --pages, --dpi and "
                "--max-pixels: leave out --model and the other options for a model and its images"
            )
    elif arguments.shape and (arguments.model is not None or given):
        raise OptionError(
            "--shape brings its own model and images: leave out --model, the files and their options"
        )
    if not arguments.shape and (flag := next((x for x in SHAPE_FLAGS if getattr(arguments, x)), None)):
        raise OptionError(f"--{flag} changes a --shape, and none was given")
    for flag in ("chunk_size", "compile", "kvpress"):
        if getattr(arguments, flag) and not any(plan.bound for plan in plans):
            raise OptionError(f"--{flag.replace('_', '-')} is for cache methods, and --methods names none")
    if arguments.kvpress and arguments.batch > 1:
        raise InputError(
            "kvpress ignores padding, so it cannot run prompts of different lengths: leave out --batch"
        )


def _from_shape(arguments: argparse.Namespace, plans: list[Plan], options: LoadOptions) -> tuple[Any, Any]:
    from vlmprune.io.loading import pick_device, pick_dtype
    from vlmprune.models import family_for

    shape = shape_named(arguments.shape, *(getattr(arguments, flag) for flag in SHAPE_FLAGS))
    if isinstance(shape, PageShape):
        shape, options = _with_pages(shape, arguments), replace(options, max_pixels=None)
    for plan in plans:
        plan.fitted(family_for([f"{shape.kind}ForConditionalGeneration"]), shape.layers)
    device = pick_device(arguments.device)
    model = shape.model(device, pick_dtype(arguments.dtype, device), options)
    return model, shape.request(model, arguments.batch)


def _with_pages(shape: PageShape, arguments: argparse.Namespace) -> PageShape:
    check_document_flags(arguments, arguments.images)
    visuals = visuals_from(arguments) if arguments.images else []
    pages = tuple(x for x in visuals if not isinstance(x, Video))
    if len(pages) < len(visuals):
        raise InputError("a --shape takes images and documents, not video")
    pictures = arguments.pictures or len(pages) or 1
    return replace(shape, pages=pages, pictures=pictures, area=arguments.max_pixels or shape.area)


def _from_checkpoint(arguments: argparse.Namespace, plans: list[Plan]) -> tuple[Any, Any]:
    from vlmprune.io.chat import Turn, chat_inputs, placed

    check_prompt(arguments.prompt)
    visuals = visuals_from(arguments)
    chosen = ChosenModel(arguments, visuals=visuals)
    for plan in plans:
        chosen.checkpoint.check(plan)
    questions = [
        " ".join([chosen.prompt(arguments.prompt)] * (1 + row % 4)) for row in range(arguments.batch)
    ]
    chats = [(Turn("user", (*visuals, question)),) for question in questions]
    request = chat_inputs(chosen.checkpoint.processor, chosen.checkpoint.config, chats)
    return chosen.load(), placed(request, chosen.device, chosen.dtype)
