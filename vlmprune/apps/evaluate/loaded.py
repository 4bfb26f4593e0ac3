"""Evaluating a model that the caller has loaded."""

import os
import warnings
from argparse import Namespace
from collections.abc import Mapping, Sequence
from typing import Any

from vlmprune.apps.evaluate.extra import require_lmms_eval
from vlmprune.errors import OptionError
from vlmprune.io.video import DEFAULT_FRAMES
from vlmprune.plan.options import whole_number


def evaluate_model(
    model: Any,
    processor: Any,
    tasks: Sequence[str | os.PathLike[str] | Mapping[str, Any]] | str | os.PathLike[str],
    *,
    limit: int | None = None,
    batch_size: int = 1,
    frames: int = DEFAULT_FRAMES,
    include_path: str | None = None,
) -> dict[str, Any] | None:
    """Evaluate a loaded model with lmms-eval, under its current plan if it has one.

    It needs the `eval` extra. The model is left as it was.

    Args:
        model: A pruned or stock model.
        processor: The model's processor.
        tasks: One task or a list, as `vlmprune eval` takes them: the name of an lmms-eval task, the path of a
            question file, or in a list also a dict of a task's settings.
        limit: The most items to take from each task. `None` takes them all.
        batch_size: The items to answer at a time.
        frames: The frames to take from each video.
        include_path: A folder with further lmms-eval task definitions. `None` adds none.

    Returns:
        lmms-eval's results. With several processes, all but the first get `None`.
    """
    require_lmms_eval()
    with warnings.catch_warnings():  # tasks, and the libraries that they import, add filters of their own
        return _evaluate(model, processor, tasks, limit, batch_size, frames, include_path)


def _evaluate(
    model: Any,
    processor: Any,
    tasks: Any,
    limit: int | None,
    batch_size: int,
    frames: int,
    include_path: str | None,
) -> dict[str, Any] | None:
    from lmms_eval.evaluator import simple_evaluate

    from vlmprune.apps.evaluate.plugin import VLMPrune
    from vlmprune.apps.evaluate.tasks.catalogue import Catalogue
    from vlmprune.apps.evaluate.tasks.entry import TaskEntry

    limit = None if limit is None else whole_number("limit", limit, least=1)
    catalogue = Catalogue(include_path, lambda: processor.tokenizer)
    entries = [TaskEntry.parse(task) for task in ([tasks] if isinstance(tasks, str | os.PathLike) else tasks)]
    if any(entry.limit is not None for entry in entries):
        raise OptionError("a task cannot have a limit of its own here: pass limit=")
    results: dict[str, Any] | None = simple_evaluate(
        model=VLMPrune(model, processor=processor, batch_size=batch_size, frames=frames),
        tasks=[task for entry in entries for task in catalogue.load(entry, limit)],
        task_manager=catalogue.manager(with_stock=False),
        limit=limit,
        bootstrap_iters=1000,
        cli_args=Namespace(output_path=None, process_with_media=True),
        # It would otherwise reseed the caller's generators.
        random_seed=None,
        numpy_random_seed=None,
        torch_random_seed=None,
    )
    return results
