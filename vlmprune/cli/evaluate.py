"""`vlmprune eval`"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vlmprune.cli.arguments import (
    DEFAULT_MODEL,
    DEVICE_MAP_HELP,
    add_option_arguments,
    options_from,
    positive,
)
from vlmprune.cli.output import printable, quiet_libraries, table
from vlmprune.evaluate.extra import require_lmms_eval
from vlmprune.evaluate.sweep.arms import list_arms
from vlmprune.evaluate.sweep.settings import LISTS, Sweep
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.options import parse_value

SINGLE_SETTINGS = ("model", "limit", "longest_edge", "frames", "dtype", "include_path")


def add_parser(commands: Any) -> None:
    summary = "compare methods at several budgets, beside the unpruned model and controls"
    parser = commands.add_parser("eval", help=summary, description=f"{summary}. Lists take commas or spaces.")
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--config",
        type=Path,
        metavar="YAML",
        help="a suite, or an earlier sweep's config.yaml; flags override it",
    )
    add("--model", metavar="ID", help=f"a Hub name or a folder (default: {DEFAULT_MODEL})")
    add(
        "--tasks",
        **many,
        metavar="T",
        help="lmms-eval tasks, JSONL or CSV files, needle, dense_text, scans; or T:METRIC",
    )
    add(
        "--methods",
        "--method",
        **many,
        metavar="M",
        help="default: fastv; none runs the unpruned model alone",
    )
    add("--budgets", **many, metavar="B", help="each method's size: its keep, budget, effort and so on")
    add("--tokens", **many, metavar="N", help="solve keep for this many image tokens, averaged over layers")
    add("--controls", **many, metavar="C", help="random, resize, no_image (default: all), or none")
    add("--limit", type=positive, metavar="N", help="only the first N items of each task")
    add("--longest-edge", type=positive, metavar="PX", help="what a tiled model scales images to")
    add("--frames", type=positive, metavar="N", help=f"taken from each video (default: {DEFAULT_FRAMES})")
    add("--include-path", metavar="DIR", help="a folder of lmms-eval task files of your own")
    add(
        "--out",
        type=Path,
        metavar="DIR",
        default=Path("vlmprune-eval"),
        help="default: %(default)s; reuse it to resume",
    )
    add("--cache-dir", type=Path, metavar="DIR", help="where encoded images are kept (default: in --out)")
    add("--device", default="auto", help="cpu, cuda, cuda:1, mps (default: the best found)")
    add("--device-map", metavar="MAP", help=DEVICE_MAP_HELP)
    add("--dtype", help="float32, float16, bfloat16 (default: the device's best)")
    add("--json", action="store_true", help="print the results, without the samples, as JSON")
    add_option_arguments(parser)
    parser.set_defaults(main=main)


def main(arguments: argparse.Namespace) -> None:
    given = {name: getattr(arguments, name) for name in SINGLE_SETTINGS}
    given |= {name: _items(words) for name in LISTS if (words := getattr(arguments, name))}
    overrides = {name: value for name, value in given.items() if value is not None}
    sweep = Sweep.build(arguments.config, {**overrides, "options": options_from(arguments)}, DEFAULT_MODEL)
    list_arms(sweep)  # a bad option should not wait for the imports below

    quiet_libraries()
    require_lmms_eval()
    with redirect_stdout(sys.stderr):  # some tasks print
        from vlmprune.evaluate.sweep.outputs import table_rows
        from vlmprune.evaluate.sweep.run import run_sweep

        _quiet_lmms_eval()
        results = run_sweep(sweep, arguments.out, arguments.cache_dir, arguments.device, arguments.device_map)
    if results is None:
        return
    if arguments.json:
        print(json.dumps({key: value for key, value in results.items() if key != "samples"}))
    else:
        print(
            printable(
                "\n".join([table(table_rows(results)), *results["notes"], f"\nSaved in {arguments.out}"])
            )
        )


def _items(words: list[str]) -> list[Any]:
    parts = [part for word in words for part in ([word] if Path(word).is_file() else word.split(","))]
    return [parse_value(part.strip()) for part in parts if part.strip()]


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
