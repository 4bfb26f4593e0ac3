"""`vlmprune save`"""

import argparse
import os
import shutil
import stat
from pathlib import Path

from vlmprune.apps.cli.arguments import Parser, add_plan_arguments, local_path
from vlmprune.apps.cli.output import say
from vlmprune.apps.cli.plans import plan_from
from vlmprune.errors import InputError, OptionError
from vlmprune.plan.saved import PLAN_FILE, write_saved_plan

DESCRIPTION = """
Store a plan, which is a choice of methods and their options, in a model's folder as `vlmprune.yaml`.
Commands that are given this folder as their model then use the plan, unless you name another method. In
Python, apply it with `prune(model, config=folder)`.

The weights are neither loaded nor changed, so the folder still loads as an unpruned model without vlmprune.
"""


def add_arguments(parser: Parser) -> None:
    parser.description = DESCRIPTION
    add = parser.add_argument
    add("model", metavar="MODEL", help="Name the model by its Hub id or its local folder.")
    add(
        "--out",
        type=local_path,
        metavar="DIR",
        help="Copy the model into this new folder, and store the plan there. By default the plan goes into "
        "the model's own folder, so a model from the Hub needs this option.",
    )
    add("--force", action="store_true", help="Replace a plan that is already in the model's own folder.")
    add_plan_arguments(parser, "to take the methods from --config")


def main(arguments: argparse.Namespace) -> None:
    if (arguments.method is None and arguments.config is None) or (plan := plan_from(arguments)) is None:
        raise OptionError("name the plan to save, with --method or --config")
    source, folder = local_path(arguments.model), arguments.out
    if folder is None and not source.is_dir():
        raise OptionError(f"{arguments.model} is not a folder, so name one for a copy of it with --out")
    is_in_place = folder is None or (source.is_dir() and folder.resolve() == source.resolve())
    if is_in_place and (source / PLAN_FILE).exists() and not arguments.force:
        raise InputError(f"{source} has a plan already: pass --force to replace it")
    if not is_in_place and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder: choose another --out")
    if not is_in_place and source.is_dir() and folder.resolve().is_relative_to(source.resolve()):
        raise InputError(f"{folder} is inside the model's folder: choose another --out")
    from vlmprune.io.loading import Checkpoint  # slow, so after the quick checks

    plan = Checkpoint.open(arguments.model).check(plan)
    if not is_in_place:
        _copy(arguments.model, folder)
    folder = source if is_in_place else folder
    (folder / PLAN_FILE).unlink(missing_ok=True)  # it may be a link into the Hub's cache
    write_saved_plan(folder, plan.to_config())
    say(f"Saved {plan} in {folder}. Commands that are given this folder as their model will use that plan.")


def _copy(model: str, folder: Path) -> None:
    """The files are copied as they are, so no weight is loaded or converted."""
    from huggingface_hub import snapshot_download

    source = os.path.expanduser(model)
    if not os.path.isdir(source):
        source = snapshot_download(model, ignore_patterns=["onnx/*", "*.gguf"])
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns(".git"), dirs_exist_ok=True)
    folder.chmod(folder.stat().st_mode | stat.S_IWUSR)  # the model's own folder may be read-only
