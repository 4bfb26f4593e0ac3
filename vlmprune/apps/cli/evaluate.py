"""`vlmprune eval`"""

import argparse
import json
import os
import shlex
import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

from vlmprune.apps.cli.arguments import (
    DEFAULT_MODEL,
    DEVICE_MAP_HELP,
    Parser,
    add_document_arguments,
    add_encoding_argument,
    add_load_arguments,
    add_option_arguments,
    local_path,
    options_from,
    positive,
)
from vlmprune.apps.cli.differences import side_by_side
from vlmprune.apps.cli.output import printable, quiet_libraries, table
from vlmprune.apps.cli.plans import saved_plan
from vlmprune.apps.cli.request import check_prompt
from vlmprune.apps.evaluate.extra import require_lmms_eval
from vlmprune.apps.evaluate.tasks.metrics import METRICS
from vlmprune.errors import OptionError
from vlmprune.io.load_options import LOAD_OPTIONS
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.io.visuals import split_pages
from vlmprune.plan.options import parse_value

SINGLE_SETTINGS = (
    "model",
    "limit",
    "longest_edge",
    "frames",
    "dtype",
    "include_path",
    "system_prompt",
    "doc_to_text",
    "prompt",
    *LOAD_OPTIONS,
)
DEFAULT_OUT = "vlmprune-eval"
SHOWN_DIFFERENCES = 3  # for each method; results.json has more


def add_arguments(parser: Parser) -> None:
    parser.epilog = "Lists take commas or spaces. Any method option takes a list too, with commas: --k 1,2,3."
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--config",
        metavar="YAML",
        help="a suite, a sweep's config.yaml, or a plan (also by folder or Hub id); flags override it",
    )
    add("--model", metavar="ID", help=f"a Hub name or a folder (default: {DEFAULT_MODEL})")
    add(
        "--tasks",
        **many,
        metavar="T",
        help="lmms-eval tasks, question files, needle, dense_text, scans; T:METRIC; or images and folders",
    )
    add(
        "--methods",
        "--method",
        **many,
        metavar="M",
        help="default: the model's saved plan, or else fastv; none runs the unpruned model alone",
    )
    add("--budgets", **many, metavar="B", help="each method's size: its keep, budget, effort and so on")
    add("--tokens", **many, metavar="N", help="solve keep for this many image tokens, averaged over layers")
    add("--seeds", **many, metavar="N", help="repeat what is random with each, and give the mean and spread")
    add("--controls", **many, metavar="C", help="random, resize, no_image (default: all), or none")
    add("--limit", type=positive, metavar="N", help="only the first N items of each task")
    add("--longest-edge", type=positive, metavar="PX", help="what a tiled model scales images to")
    add("--frames", type=positive, metavar="N", help=f"taken from each video (default: {DEFAULT_FRAMES})")
    add("--prompt", metavar="TEXT", help="what to ask of each image or page named in --tasks")
    add("--metric", choices=list(METRICS), help="for your own files; transcript scores a PDF by its own text")
    add("--system-prompt", metavar="TEXT", help="put before each question; vicuna is LLaVA-1.5's")
    add(
        "--doc-to-text",
        action="store_true",
        default=None,
        help="ask by a task's doc_to_text, as lmms-eval's simple models do",
    )
    add("--max-new-tokens", type=positive, metavar="N", help="default: each task's own")
    add_document_arguments(parser)
    add_encoding_argument(parser)
    add("--data", metavar="DIR", help="the folder of MileBench's unpacked sets, for the task milebench")
    add("--include-path", metavar="DIR", help="a folder of lmms-eval task files of your own")
    add("--out", type=local_path, metavar="DIR", help=f"default: {DEFAULT_OUT}; reuse it to resume")
    add(
        "--cache-dir",
        type=local_path,
        metavar="DIR",
        help="where encoded images are kept (default: in --out)",
    )
    add("--device", help="cpu, cuda, cuda:1, mps (default: the best found)")
    add("--device-map", metavar="MAP", help=DEVICE_MAP_HELP)
    add("--dtype", help="float32, float16, bfloat16 (default: the device's best)")
    add_load_arguments(parser)
    add("--json", action="store_true", default=None, help="print the results, without the samples, as JSON")
    add_option_arguments(parser)


def main(arguments: argparse.Namespace) -> None:
    from vlmprune.apps.evaluate.sweep.arms import list_arms
    from vlmprune.apps.evaluate.sweep.settings import LISTS, RUN_SETTINGS, TASK_SETTINGS, Sweep

    given = {name: getattr(arguments, name) for name in (*SINGLE_SETTINGS, *TASK_SETTINGS, *RUN_SETTINGS)}
    given |= {name: _items(words) for name in LISTS if (words := getattr(arguments, name))}
    overrides = {name: value for name, value in given.items() if value is not None}
    if arguments.prompt is not None:
        check_prompt(arguments.prompt)
    if "include_path" in overrides:
        overrides["include_path"] = os.path.expanduser(overrides["include_path"])
    options = {key: _values(value) for key, value in options_from(arguments).items()}
    if arguments.seeds:
        if "seed" in options:
            raise OptionError("give --seed or --seeds, not both")
        options["seed"] = _values(",".join(arguments.seeds) + ",")
    sweep = Sweep.build(arguments.config, {**overrides, "options": options}, DEFAULT_MODEL, saved_plan)
    plugins = tuple(os.path.abspath(local_path(file)) for file in arguments.plugin)
    try:
        list_arms(sweep)  # a bad option should not wait for the imports below
    except OptionError as error:
        flags = [f"--plugin {shlex.quote(os.path.relpath(x))}" for x in sweep.plugin if x not in plugins]
        if not flags or not str(error).startswith("unknown method"):
            raise
        problem = str(error).partition(";")[0]
        raise OptionError(f"{problem}; a config never runs its plug-ins, so pass {' '.join(flags)}") from None
    sweep, running = replace(sweep, plugin=plugins), sweep.running
    out = Path(running.get("out", DEFAULT_OUT))
    cache_dir = Path(running["cache_dir"]) if "cache_dir" in running else None

    quiet_libraries()
    require_lmms_eval()
    with redirect_stdout(sys.stderr):  # some tasks print
        from vlmprune.apps.evaluate.sweep.run import run_sweep
        from vlmprune.apps.evaluate.sweep.table import notes_of, table_rows

        _quiet_lmms_eval()
        results = run_sweep(
            sweep, out, cache_dir, str(running.get("device", "auto")), running.get("device_map")
        )
    if results is None:
        return
    if running.get("json"):
        print(json.dumps({key: value for key, value in results.items() if key != "samples"}))
        return
    lines = [table(table_rows(results)), *notes_of(results)]
    for arm in results["arms"]:
        lines += side_by_side(
            arm["differences"][:SHOWN_DIFFERENCES], f"The worst differences of {arm['name']}"
        )
    print(printable("\n".join([*lines, f"\nSaved in {out}"])))


def _values(given: Any) -> Any:
    if not isinstance(given, str) or "," not in given:
        return given
    return [parse_value(x.strip()) for x in given.split(",") if x.strip()]


def _items(words: list[str]) -> list[Any]:
    parts = [
        part
        for word in words
        for part in ([word] if os.path.exists(split_pages(word)[0]) else word.split(","))
    ]
    return [x if os.path.exists(x) else parse_value(x.strip()) for x in parts if x.strip()]


def _quiet_lmms_eval() -> None:
    from datasets import disable_progress_bars
    from loguru import logger

    disable_progress_bars()
    logger.remove()
    logger.add(
        lambda message: print(message, end="", file=sys.stderr),
        level="WARNING",
        format="lmms-eval: {message}",
    )
