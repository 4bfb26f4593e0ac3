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
    DEVICE_HELP,
    DEVICE_MAP_HELP,
    DTYPE_HELP,
    FRAMES_HELP,
    MODEL_HELP,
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

DESCRIPTION = """
Measure how much accuracy each pruning method keeps. The command runs the unpruned model, each method at
each budget, and simple baselines of the same cost, and writes tables and plots. It needs the eval extra.

Separate the values of a list with commas or spaces. A method option can be a list too, with commas: `--k
1,2,3 --query last,text` runs every combination.
"""
EPILOG = """
A file of questions is a JSONL, JSON, CSV, TSV or xlsx file with the columns `image`, `question` and
`answers`, and optionally `id`, `metric` and `page`:

- An image path starts from the file's folder, and can also name a video or a document. Write `[]` for a
  question without an image.
- Give several images or answers in numbered columns (`answer 1`, `answer 2`), separated by `|` under a
  plural header, or as a list. So `[4, 5]` is two answers, and `["[4, 5]"]` is one.
- The cells of a workbook are read as they are shown, and formulas by their stored values.
- Without answers, the score is the agreement with the unpruned model's answers.

Each metric for short answers adds its own instruction after the question, and ignores a final full stop.
The metrics are:

- `exact`, the default, requires the text of an answer, in upper or lower case.
- `relaxed` also accepts a number within 5%, as ChartQA does.
- `vqa` scores by agreement with the answers of four or more people.
- `anls` scores by edit distance, as DocVQA does.
- `yes_no` compares the first word with the answer, which the file can also give as true/false, y/n or 1/0.
- `contains` requires an answer to appear as a whole word or number.
- `transcript` is the F1 score of distinct word pairs, without markup, case or punctuation. Invented text
  lowers it, repetition gains nothing, and the order of blocks hardly matters. For a PDF in `--tasks`, each
  page's own text is the answer.
- `caption` is CIDEr with a plain word splitter in place of the Java one, so it is not comparable with
  published scores.

These tasks are built in:

- `needle` hides a code in one of three generated images, or in the text between them.
- `dense_text` asks for one price on a clean, generated receipt.
- `scans` asks about generated receipts, invoices and letters that look like poor scans.
- `milebench` runs the eleven columns of LOOK-M's table on MileBench, and needs `--data`. For one column,
  name `milebench_t1` to `milebench_t4`, `milebench_s1` to `milebench_s5`, `milebench_needle` or
  `milebench_retrieval`. A column is the mean of its sets, and `--limit` applies to each column. A prompt is
  cut to 4,096 tokens, in which an image counts as 576 on every model.

A config file takes the name of any flag, such as `max_new_tokens` or `k`, and its paths start from its own
folder. A task's own setting overrides the config's, and a flag overrides both. A config can also hold more
than the flags can:

- A method can be a mapping with `method`, its options, and a `label` for its row. The top-level key
  `options` applies to every method that has them.
- A task can be a mapping with `task` and any of `name`, `metric`, `limit`, `instruction`, `max_new_tokens`,
  `seed`, `prompt`, `pages`, `dpi` and `encoding`. For an lmms-eval task, `settings` overrides its
  `lmms_eval_specific_kwargs`, and `data` names a local file of rows in that task's own schema.
- `published` lists scores to print under a row, each as `{arm: ROW, source: PAPER, scores: {TASK: SCORE}}`.

The 95% interval of the score kept is an approximate, paired jackknife in which the questions about one
image count as one. It is widened by the share of images that could fail without a failure showing in a
sample of n, which is 1 - 0.025^(1/n). A control is left out, with a note, if it costs over 1.25 times as
much as its method or makes less than half of the method's saving.

The output folder holds these files. If a later run would change one, the old file is kept under a name such
as `results.1.json`.

- `results.json` has everything, including the tokens, cache bytes and seconds of each answer.
- `table.md`, `table.tex`, `plot.png`, `plot.pdf` and `plot.svg` show accuracy against cost.
- `summary.csv` has a line for each row of the table, `samples.csv` one for each answer, and `changed.csv`
  one for each answer that pruning changed.
- `config.yaml` repeats the evaluation when you pass it to `--config`. It never runs a plug-in, so pass
  `--plugin` again.
- `answers/` and `encoded/` hold the finished answers and the encoded images, from which a run resumes.
"""


def add_arguments(parser: Parser) -> None:
    parser.description, parser.epilog = DESCRIPTION, EPILOG
    add = parser.add_argument
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    add(
        "--config",
        metavar="YAML",
        help="Read the settings from this file, which other flags override. It can also be a single plan, "
        "given as a YAML file or as a model folder or Hub id in which one is saved.",
    )
    add("--model", metavar="ID", help=MODEL_HELP)
    add(
        "--tasks",
        **many,
        metavar="T",
        help="Evaluate on these tasks. A task is an lmms-eval task, a file of questions, a generated task, "
        "or images, PDFs and folders together with --prompt. Write TASK:METRIC to choose one of a "
        "task's metrics, or TASK:A+B for the sum of two.",
    )
    add(
        "--methods",
        "--method",
        **many,
        metavar="M",
        help="Compare these methods. The default is the plan saved with the model, or else fastv. Pass "
        "none to run only the unpruned model.",
    )
    add(
        "--budgets",
        **many,
        metavar="B",
        help="Run each method at each of these sizes, such as 0.5,0.25. A budget sets the option that "
        "sizes the method, such as keep, budget or effort.",
    )
    add(
        "--tokens",
        **many,
        metavar="N",
        help="Size each token method so that it keeps this many image tokens, averaged over the layers, as "
        "papers usually state it. The keep option is solved for each question.",
    )
    add(
        "--seeds",
        **many,
        metavar="N",
        help="Repeat the random control, and every method that has a seed, with each of these seeds. The "
        "table gives the mean and the standard deviation.",
    )
    add(
        "--controls",
        **many,
        metavar="C",
        help="Run these baselines: random (drop as many tokens at random), resize (shrink the image to the "
        "same cost) and no_image (ask without the image). The default is all three, and none turns "
        "them off.",
    )
    add("--limit", type=positive, metavar="N", help="Use only the first N questions of each task.")
    add(
        "--longest-edge",
        type=positive,
        metavar="PX",
        help="Scale images so that their longer side has this many pixels, if the model's image size can "
        "be set. The default is the model's own size.",
    )
    add("--frames", type=positive, metavar="N", help=FRAMES_HELP)
    add("--prompt", metavar="TEXT", help="Ask this question about every image or page that --tasks names.")
    add("--metric", choices=list(METRICS), help="Score your own files with this metric, as described below.")
    add(
        "--system-prompt",
        metavar="TEXT",
        help="Put this system prompt before each question. The name vicuna selects LLaVA-1.5's own, and "
        "llava_llama_2 selects the template that LOOK-M's code uses.",
    )
    add(
        "--doc-to-text",
        action="store_true",
        default=None,
        help="Build each prompt from the task's doc_to_text instead of its interleaved messages, as "
        "lmms-eval's simple model wrappers do. Many published scores were measured that way.",
    )
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help="Cut each answer after this many tokens. By default each task sets its own limit.",
    )
    add_document_arguments(parser)
    add_encoding_argument(parser)
    add(
        "--data",
        metavar="DIR",
        help="Read the MileBench data sets from this folder, which holds NAME/NAME.json and NAME/images/ "
        "for each set.",
    )
    add("--include-path", metavar="DIR", help="Also look for lmms-eval task files in this folder.")
    add(
        "--out",
        type=local_path,
        metavar="DIR",
        help="Write the results into this folder. Run the same command again to resume. The default is "
        f"{DEFAULT_OUT}.",
    )
    add(
        "--cache-dir",
        type=local_path,
        metavar="DIR",
        help="Keep the encoded images in this folder, so that several evaluations can share them. By "
        "default they are kept in the output folder.",
    )
    add("--device", help=DEVICE_HELP)
    add("--device-map", metavar="MAP", help=DEVICE_MAP_HELP)
    add("--dtype", help=DTYPE_HELP)
    add_load_arguments(parser)
    add(
        "--json",
        action="store_true",
        default=None,
        help="Print the results, without the individual answers, as one JSON object.",
    )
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
