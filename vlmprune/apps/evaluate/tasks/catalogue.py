"""From a task's name to lmms-eval's task objects."""

import os
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

from lmms_eval.api.task import ConfigurableTask
from lmms_eval.tasks import TaskManager
from lmms_eval.utils import load_yaml_config

from vlmprune.apps.evaluate.tasks import milebench
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.apps.evaluate.tasks.generated import GENERATORS
from vlmprune.apps.evaluate.tasks.local import LocalTask
from vlmprune.apps.evaluate.tasks.preflight import check_login, check_scoring, metric_names
from vlmprune.errors import InputError, OptionError, VLMPruneError, first_line, suggestion

DATA_FORMATS = {".parquet": "parquet", ".json": "json", ".jsonl": "json", ".arrow": "arrow"}


class Catalogue:
    def __init__(self, include_path: str | None = None, tokenizer: Callable[[], Any] | None = None) -> None:
        """`tokenizer` gives that of the model. Only MileBench calls it, to truncate its prompts."""
        if include_path is not None and not os.path.isdir(include_path):
            raise InputError(f"include_path {include_path} is not a folder")
        self.include_path, self.tokenizer = include_path, None if tokenizer is None else cache(tokenizer)
        self._managers: dict[bool, Any] = {}

    def manager(self, with_stock: bool) -> Any:
        """Reading the stock tasks' two thousand files takes a while, so it is done only for one of them."""
        if with_stock not in self._managers:
            self._managers[with_stock] = TaskManager(
                "ERROR", include_path=self.include_path, include_defaults=with_stock, model_name="vlmprune"
            )
        return self._managers[with_stock]

    def configs(self, name: str) -> dict[str, Mapping[str, Any]]:
        """The settings of a task, or of each in a group, without running any of their code."""
        index = self._index_with(name)
        item = index[name]
        config = {} if item["yaml_path"] == -1 else load_yaml_config(item["yaml_path"], mode="simple")
        if item["type"] in ("task", "python_task"):
            return {name: config}
        members = item["task"] if item["type"] == "tag" else config["task"]
        if not all(isinstance(member, str) for member in members):
            raise OptionError(
                f"the group {name} changes the settings of its tasks: name those tasks one by one"
            )
        return {task: settings for member in members for task, settings in self.configs(member).items()}

    def _index_with(self, name: str) -> Mapping[str, Any]:
        index: Mapping[str, Any] = self.manager(with_stock=False).task_index
        if name not in index:
            index = self.manager(with_stock=True).task_index
        if name not in index:
            nearest = suggestion(name, [*index, *GENERATORS, *milebench.TASKS])
            hint = (
                nearest
                if nearest.startswith("did")
                else "give an lmms-eval task, a file of questions, or images and a --prompt"
            )
            raise OptionError(f"unknown task {name!r}; {hint}")
        return index

    def check(self, entry: TaskEntry) -> None:
        """Fail now for whatever an lmms-eval task would lack later."""
        if entry.is_local or entry.task in GENERATORS:
            return entry.refuse("settings")
        if entry.is_milebench:
            return milebench.check_entry(entry)
        entry.refuse("instruction", "seed", "encoding", "dpi", "pages")
        configs = self.configs(entry.task)
        if len(configs) > 1:
            entry.refuse("name", "data")
        for name, config in configs.items():
            check_scoring(name, config.get("metric_list"))
            if entry.data is None:
                check_login(name, config)
            names = metric_names(config.get("metric_list"))
            for metric in entry.metric.split("+") if entry.metric else ():
                if metric not in names:
                    raise OptionError(f"task {name} has no metric {metric!r}; {suggestion(metric, names)}")

    def load(self, entry: TaskEntry, limit: int | None, needs_answers: bool = True) -> Iterator[Any]:
        if entry.is_local or entry.task in GENERATORS:
            yield LocalTask(entry, limit, needs_answers)
            return
        self.check(entry)
        if entry.is_milebench:
            assert self.tokenizer is not None
            yield from milebench.load_columns(entry, limit, self.tokenizer)
            return
        for name in self.configs(entry.task):
            try:
                task = self._load_stock(name, entry)
            except VLMPruneError:
                raise
            except Exception as error:  # a task runs its own code, and downloads, so it may raise anything
                cause = error.last_attempt.exception() if hasattr(error, "last_attempt") else error
                raise InputError(f"cannot load task {name}: {first_line(cause)}") from error
            if entry.max_new_tokens is not None:
                task.set_config("generation_kwargs", {"max_new_tokens": entry.max_new_tokens}, update=True)
            if entry.settings:
                task.lmms_eval_specific_kwargs = {**(task.lmms_eval_specific_kwargs or {}), **entry.settings}
            yield task

    def _load_stock(self, name: str, entry: TaskEntry) -> Any:
        config = load_yaml_config(self._index_with(name)[name]["yaml_path"], mode="full")
        if "class" in config:
            return self.manager(name not in self.manager(False).task_index).load_task_or_group(name)[name]
        if entry.data is not None:
            kind = DATA_FORMATS.get(os.path.splitext(entry.data)[1].lower())
            if kind is None or not os.path.isfile(entry.data):
                raise InputError(f"data must be a {', '.join(DATA_FORMATS)} file, and {entry.data} is not")
            split = config.get("test_split") or config["validation_split"]
            config.update(
                dataset_path=kind, dataset_name=None, dataset_kwargs={"data_files": {split: entry.data}}
            )
        return ConfigurableTask(config=config, model_name="vlmprune")
