"""Files and generated items as lmms-eval tasks."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import datasets
from lmms_eval.api.task import ConfigurableTask

from vlmprune.errors import OptionError
from vlmprune.evaluate.tasks.entry import TaskEntry
from vlmprune.evaluate.tasks.generated import GENERATORS, ITEMS
from vlmprune.evaluate.tasks.metrics import METRICS, instructed
from vlmprune.evaluate.tasks.rows import Row, read_rows
from vlmprune.io.images import open_picture
from vlmprune.io.video import is_video


class LocalTask(ConfigurableTask):
    """`config` is an entry, or the mapping in a task's YAML file, whose `source` names what to load."""

    def __init__(self, config: TaskEntry | Mapping[str, Any], limit: int | None = None) -> None:
        entry = config if isinstance(config, TaskEntry) else _from_yaml(config)
        self._rows, images = _from_file(entry, limit) if entry.is_file else _generated(entry, limit)
        names = {row.metric for row in self._rows}
        label = next(iter(names)) if len(names) == 1 else "score"

        def text(doc: Mapping[str, Any]) -> str:
            instruction = (
                METRICS[doc["metric"]].instruction if entry.instruction is None else entry.instruction
            )
            return instructed(doc["question"], instruction)

        def score(doc: Mapping[str, Any], results: Sequence[str]) -> dict[str, Any]:
            return {label: METRICS[doc["metric"]].score(results[0], doc["answers"])}

        aggregate = METRICS[self._rows[0].metric].aggregate
        tokens = entry.max_new_tokens or max(METRICS[name].max_new_tokens for name in names)
        super().__init__(
            config={
                "task": entry.name or _default_name(entry),
                "test_split": "test",
                "output_type": "generate_until",
                "doc_to_visual": images,
                "doc_to_text": text,
                "doc_to_target": lambda doc: doc["answers"],
                "process_results": score,
                "metric_list": [{"metric": label, "aggregation": aggregate, "higher_is_better": True}],
                "generation_kwargs": {"max_new_tokens": tokens, "do_sample": False},
            }
        )

    def download(self, dataset_kwargs: Any = None) -> None:
        rows = datasets.Dataset.from_list([asdict(row) for row in self._rows])
        self.dataset = self.dataset_no_image = datasets.DatasetDict(test=rows)


Source = tuple[list[Row], Callable[[Mapping[str, Any]], list[Any]]]


def _from_file(entry: TaskEntry, limit: int | None) -> Source:
    entry.refuse("seed", "data")
    return read_rows(Path(entry.task), entry.metric, limit), lambda doc: [
        x if is_video(x) else open_picture(x) for x in doc["images"]
    ]


def _generated(entry: TaskEntry, limit: int | None) -> Source:
    if entry.task not in GENERATORS:
        raise OptionError(f"{entry.task!r} is not a JSONL or CSV file, nor one of {', '.join(GENERATORS)}")
    entry.refuse("data", *(["metric"] if entry.metric != "contains" else []))
    items = [
        GENERATORS[entry.task](entry.seed or 0, number) for number in range(min(limit or ITEMS, 100 * ITEMS))
    ]
    rows = [Row(str(i), [], item.question, [item.answer], "contains") for i, item in enumerate(items)]
    return rows, lambda doc: items[int(doc["id"])].draw()


def _from_yaml(config: Mapping[str, Any]) -> TaskEntry:
    settings = {key: value for key, value in config.items() if key not in ("class", "source")}
    if "source" not in config:
        raise OptionError(f"task {config['task']} needs a source: a JSONL or CSV file, or a generated task")
    entry = TaskEntry.parse({**settings, "task": config["source"]})
    entry.refuse("limit")
    return replace(entry, name=config["task"])


def _default_name(entry: TaskEntry) -> str:
    path = Path(entry.task)
    return (
        (path.parent.name or path.stem) if path.stem.lower() in ("questions", "data", "test") else path.stem
    )
