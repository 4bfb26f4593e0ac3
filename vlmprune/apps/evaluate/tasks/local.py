"""Files and generated items as lmms-eval tasks."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import datasets
from lmms_eval.api.task import ConfigurableTask
from lmms_eval.tasks import TaskManager

from vlmprune.apps.evaluate.extra import failing_the_run
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.apps.evaluate.tasks.generated import GENERATORS, ITEMS
from vlmprune.apps.evaluate.tasks.metrics import METRICS, instructed
from vlmprune.apps.evaluate.tasks.pages import page_rows
from vlmprune.apps.evaluate.tasks.rows import Row, read_rows
from vlmprune.errors import OptionError
from vlmprune.io.documents import resolution
from vlmprune.io.video import is_video
from vlmprune.io.visuals import VisualFile, split_pages, within_limits
from vlmprune.measure.agreement import AGREEMENT, LONG_ANSWER_TOKENS
from vlmprune.measure.responder import UNLESS_MARKUP


class LocalTask(ConfigurableTask):
    """`config` is an entry, or the mapping in a task's YAML file, whose `source` names what to load."""

    def __init__(
        self, config: TaskEntry | Mapping[str, Any], limit: int | None = None, needs_answers: bool = True
    ) -> None:
        """Only a sweep can do without answers, as only it has the unpruned model's to compare with."""
        with failing_the_run():
            entry = config if isinstance(config, TaskEntry) else _from_yaml(config)
            self._rows, images = (
                _from_files(entry, limit, needs_answers) if entry.is_local else _generated(entry, limit)
            )
        self.is_unlabelled = not self._rows[0].answers
        names = {row.metric for row in self._rows}
        label = next(iter(names)) if len(names) == 1 else "score"

        def text(doc: Mapping[str, Any]) -> str:
            default = "" if self.is_unlabelled else METRICS[doc["metric"]].instruction
            return instructed(doc["question"], default if entry.instruction is None else entry.instruction)

        def target(doc: Mapping[str, Any]) -> Any:
            return ", ".join(Path(x).name for x in doc["images"]) if self.is_unlabelled else doc["answers"]

        def score(doc: Mapping[str, Any], results: Sequence[str]) -> dict[str, Any]:
            return {label: METRICS[doc["metric"]].score(results[0], doc["answers"])}

        aggregate = METRICS[self._rows[0].metric].aggregate
        tokens = max(METRICS[name].max_new_tokens for name in names)
        reads_markup = self.is_unlabelled or all(METRICS[name].reads_markup for name in names)
        tags = {"skip_special_tokens": UNLESS_MARKUP} if reads_markup else {}
        if self.is_unlabelled:
            label, aggregate, tokens = AGREEMENT, fmean, LONG_ANSWER_TOKENS
        super().__init__(
            config={
                "task": entry.name or _default_name(entry),
                "test_split": "test",
                "output_type": "generate_until",
                "doc_to_visual": images,
                "doc_to_text": text,
                "doc_to_target": target,
                "process_results": score,
                "metric_list": [{"metric": label, "aggregation": aggregate, "higher_is_better": True}],
                "generation_kwargs": {
                    "max_new_tokens": entry.max_new_tokens or tokens,
                    "do_sample": False,
                    **tags,
                },
            }
        )

    def download(self, dataset_kwargs: Any = None) -> None:
        rows = datasets.Dataset.from_list([asdict(row) for row in self._rows])
        self.dataset = self.dataset_no_image = datasets.DatasetDict(test=rows)


Source = tuple[list[Row], Callable[[Mapping[str, Any]], list[Any]]]


def _from_files(entry: TaskEntry, limit: int | None, needs_answers: bool) -> Source:
    entry.refuse("seed", "data", *(("encoding",) if entry.files else ("pages",)))
    dpi = resolution(entry.dpi)
    if entry.files and entry.prompt is not None:
        if needs_answers and entry.metric is None:
            raise OptionError(
                f"task {entry.task} has no answers to score against: use vlmprune eval, which needs none"
            )
        rows = page_rows(entry.files, entry.prompt, entry.pages, entry.metric)
    else:
        read = partial(read_rows, Path(entry.task), entry.metric, limit, encoding=entry.encoding)
        rows = read(needs_answers=needs_answers or entry.metric is not None)
        if len({bool(row.answers) for row in rows}) > 1:
            read(needs_answers=True)  # it names the first line without one

    def files(names: Sequence[str]) -> list[VisualFile]:
        return within_limits(VisualFile(name, 1, dpi) for name in names)

    def visuals(doc: Mapping[str, Any]) -> list[Any]:
        return [
            x for own in files(doc["images"]) for x in ([own.path] if is_video(own.path) else own.decode())
        ]

    for row in rows[:limit] if not entry.files else ():  # now, rather than after the model has loaded
        files(row.images)
    return rows, visuals


def _generated(entry: TaskEntry, limit: int | None) -> Source:
    if entry.task not in GENERATORS:
        raise OptionError(f"{entry.task!r} is not a JSONL or CSV file, nor one of {', '.join(GENERATORS)}")
    entry.refuse("data", "encoding", "dpi", "pages", *(["metric"] if entry.metric != "contains" else []))
    items = [
        GENERATORS[entry.task](entry.seed or 0, number) for number in range(min(limit or ITEMS, 100 * ITEMS))
    ]
    rows = [Row(str(i), [], item.question, [item.answer], "contains") for i, item in enumerate(items)]
    return rows, lambda doc: items[int(doc["id"])].draw()


def _from_yaml(config: Mapping[str, Any]) -> TaskEntry:
    settings = {key: value for key, value in config.items() if key not in ("class", "source")}
    if "source" not in config:
        raise OptionError(f"task {config['task']} needs a source: a JSONL or CSV file, or a generated task")
    # Paths start from the task's file. Earlier releases started from the working folder, which still works.
    beside, here = (
        TaskEntry.parse({**settings, "task": config["source"]}, x) for x in (_folder_of(config["task"]), None)
    )
    entry = here if _exists(here) and not _exists(beside) else beside
    entry.refuse("limit")
    # A copy of a generated task's file may still have its `seed: 0`, which is the default.
    return replace(entry, name=config["task"], seed=entry.seed or None)


def _exists(entry: TaskEntry) -> bool:
    return all(Path(split_pages(name)[0]).exists() for name in entry.files or [entry.task])


def _folder_of(task: str) -> Path | None:
    """The folder of the task's YAML file. lmms-eval does not pass it, so the calling manager is asked."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if isinstance(manager := frame.f_locals.get("self"), TaskManager):
            path = manager.task_index.get(task, {}).get("yaml_path")
            return Path(path).parent if isinstance(path, str) else None
    return None


def _default_name(entry: TaskEntry) -> str:
    path = Path(entry.task)
    return (
        (path.parent.name or path.stem) if path.stem.lower() in ("questions", "data", "test") else path.stem
    )
