"""What a sweep runs, and the file that says so."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

import yaml

from vlmprune.apps.evaluate.sweep.published import checked_published
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.errors import OptionError, suggestion
from vlmprune.io.load_options import AS_SHIPPED, LOAD_OPTIONS, LoadOptions
from vlmprune.io.video import DEFAULT_FRAMES, frame_count
from vlmprune.io.visuals import split_pages
from vlmprune.plan.config import read_settings
from vlmprune.plan.options import Amount, amount, choice, switch, whole_number
from vlmprune.plan.plan import Plan, make_plan
from vlmprune.plan.plugins import known_methods
from vlmprune.plan.saved import config_file

SWEEP_VERSION = 1
CONTROLS = ("random", "resize", "no_image")
LISTS = ("tasks", "methods", "budgets", "tokens", "controls")
# A flag for one of a pair replaces the other in a config.
RIVALS = (("load_in_4bit", "load_in_8bit"), ("longest_edge", "max_pixels"))
# Settings of a task that may be given for the whole sweep, and the tasks that each then applies to.
TASK_SETTINGS: dict[str, Callable[[TaskEntry], bool]] = {
    "max_new_tokens": lambda task: True,
    "data": lambda task: task.is_milebench,
    "dpi": lambda task: task.is_local,
    "encoding": lambda task: task.is_file,
    "pages": lambda task: task.files is not None,
    "metric": lambda task: task.is_local,
}
# These say where and how a sweep runs, and not what it measures, so its saved config leaves them out.
RUN_SETTINGS = ("out", "cache_dir", "device", "device_map", "json")


@dataclass(frozen=True)
class Sweep:
    model: str
    tasks: tuple[TaskEntry, ...]
    methods: tuple[Mapping[str, Any], ...]  # each holds `method` and its own options
    budgets: tuple[Amount, ...]
    tokens: tuple[int, ...]
    controls: tuple[str, ...]
    options: Mapping[str, Any]  # for every method that has them
    limit: int | None = None
    longest_edge: int | None = None
    frames: int = DEFAULT_FRAMES
    dtype: str = "auto"
    include_path: str | None = None
    system_prompt: str | None = None
    doc_to_text: bool | None = None
    published: tuple[Mapping[str, Any], ...] = ()
    plugin: tuple[str, ...] = ()  # only a record: a config never runs code
    loading: LoadOptions = AS_SHIPPED  # a file names each of these beside the settings above
    running: Mapping[str, Any] = field(default_factory=dict)  # and likewise each of the RUN_SETTINGS

    @classmethod
    def build(
        cls,
        config: str | Path | None,
        overrides: Mapping[str, Any],
        default_model: str,
        saved_plan: Callable[[str, Mapping[str, Any]], Plan | None] = lambda model, options: None,
    ) -> Sweep:
        """`config` is a sweep's file or a plan's. `saved_plan` is asked if nothing names a method."""
        path = config and Path(config_file(config)).expanduser()
        settings = _read(path, overrides) if path else {}
        if "tasks" in overrides:
            prompt = overrides.get("prompt", settings.get("prompt"))
            given = _tasks(_as_list(overrides["tasks"]), prompt, Path(), "prompt" in overrides)
            overrides = {**overrides, "tasks": given}
        is_plan = settings.pop("method", None) is not None
        options = {**settings.get("options", {}), **overrides.get("options", {})}
        if overrides.keys() & {"budgets", "tokens"}:  # the two together say how hard to cut
            settings.update(budgets=None, tokens=None)
        for rivals in RIVALS:
            if overrides.keys() & rivals:
                settings.update(dict.fromkeys(rivals))
        settings = {key: value for key, value in {**settings, **overrides}.items() if value is not None}
        if not settings.get("tasks"):
            raise OptionError("name the tasks, with --tasks or in a --config")

        model = str(settings.get("model", default_model))
        if is_plan or "methods" not in settings:
            lists = {key: value for key, value in options.items() if isinstance(value, list)}
            single = {key: value for key, value in options.items() if key not in lists}
            plan = (
                make_plan(settings.get("methods"), path or None, single)
                if is_plan
                else saved_plan(model, single)
            )
            if plan is not None:
                is_swept = bool(settings.keys() & {"budgets", "tokens"})
                own = {
                    key: x
                    for key, x in _as_method(plan, is_swept).items()
                    if not {key, key.rpartition(".")[2]} & lists.keys()
                }
                settings["methods"], options = [own], lists

        def listed(name: str, default: tuple[Any, ...] = ()) -> tuple[Any, ...]:
            return tuple(_as_list(settings.get(name, default)))

        def count(name: str) -> int | None:
            return whole_number(name, settings[name], least=1) if name in settings else None

        controls = [choice("controls", name, *CONTROLS, "none") for name in listed("controls", CONTROLS)]
        return cls(
            model=model,
            tasks=_with_task_settings(settings, overrides),
            methods=tuple(_method(method) for method in listed("methods", ("fastv",)) if method != "none"),
            budgets=tuple(amount("budgets", budget) for budget in listed("budgets")),
            tokens=tuple(whole_number("tokens", target, least=1) for target in listed("tokens")),
            controls=tuple(name for name in CONTROLS if name in controls),
            options=options,
            limit=count("limit"),
            longest_edge=count("longest_edge"),
            frames=frame_count(settings.get("frames", DEFAULT_FRAMES)),
            dtype=str(settings.get("dtype", "auto")),
            include_path=settings.get("include_path"),
            system_prompt=None if "system_prompt" not in settings else str(settings["system_prompt"]),
            doc_to_text=switch("doc_to_text", settings.get("doc_to_text", False)) or None,
            published=tuple(map(checked_published, listed("published"))),
            plugin=listed("plugin"),
            loading=LoadOptions.among(settings),
            running={name: settings[name] for name in RUN_SETTINGS if name in settings},
        )

    def to_config(self, folder: Path) -> dict[str, Any]:
        """What `read` takes back from a file in `folder`."""
        settings: dict[str, Any] = {
            **{name: list(value) if name in LISTS else value for name, value in vars(self).items()},
            "tasks": [task.to_config(folder) for task in self.tasks],
            "methods": [dict(method) if len(method) > 1 else method["method"] for method in self.methods],
            "options": dict(self.options),
            "published": [dict(row) for row in self.published] or None,
            "plugin": [os.path.relpath(file, folder) for file in self.plugin] or None,
            "running": None,
        }
        settings |= settings.pop("loading").given()
        for name in ("model", "include_path"):
            if settings[name] is not None and os.path.isdir(settings[name]):
                settings[name] = os.path.join(os.curdir, os.path.relpath(settings[name], folder))
        return {
            "version": SWEEP_VERSION,
            **{key: value for key, value in settings.items() if value is not None},
        }

    def to_yaml(self, folder: Path) -> str:
        return yaml.safe_dump(
            self.to_config(folder), sort_keys=False, allow_unicode=True, default_flow_style=None
        )


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _method(given: object) -> Mapping[str, Any]:
    if isinstance(given, str):
        return {"method": given}
    if not isinstance(given, Mapping) or "method" not in given:
        raise OptionError(
            f"a method is a name, or a mapping with a 'method' key and its options, not {given!r}"
        )
    return given


def _as_method(plan: Plan, is_swept: bool) -> dict[str, Any]:
    """Without its sizes, if the sweep sets them."""
    entry: dict[str, Any] = {"method": plan.name}
    for method in plan.methods:
        for name, value in method.changed_options().items():
            if not (is_swept and name in (method.sized_by, "r")):
                entry[name if len(plan.methods) == 1 else f"{method.name}.{name}"] = value
    return entry


def _tasks(given: Sequence[Any], prompt: str | None, folder: Path, needs_images: bool) -> list[TaskEntry]:
    """With a `prompt`, the images, documents and folders among them become one task."""
    paths = [str(x) for x in given if os.path.exists(folder / os.path.expanduser(split_pages(str(x))[0]))]
    if prompt is not None and (files := [path for path in paths if not TaskEntry(path).is_file]):
        name = (folder / files[0]).resolve().stem if len(files) == 1 else "images"
        given = [*(x for x in given if str(x) not in files), {"task": name, "files": files, "prompt": prompt}]
    elif prompt is not None and needs_images:
        raise OptionError("--prompt is asked of images, PDFs or folders, and --tasks names none that exists")
    return [x if isinstance(x, TaskEntry) else TaskEntry.parse(x, folder) for x in given]


def _with_task_settings(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> tuple[TaskEntry, ...]:
    """Each must fit a task. A flag replaces a task's own value, and a config's setting is its default."""
    tasks: list[TaskEntry] = settings["tasks"]
    for name, fits in TASK_SETTINGS.items():
        if name not in settings:
            continue
        if not any(map(fits, tasks)) and (name in flags or "tasks" not in flags):
            raise OptionError(f"{'--' * (name in flags)}{name} applies to none of these tasks")
        checked = {name: getattr(TaskEntry.parse({"task": "any", name: settings[name]}), name)}
        tasks = [
            replace(x, **checked) if fits(x) and (name in flags or getattr(x, name) is None) else x
            for x in tasks
        ]
    return tuple(tasks)


def _read(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """A config takes the name of any flag, with hyphens or underscores."""
    options = {
        x
        for name, kind in known_methods().items()
        for key in kind().options()
        for x in (key, f"{name}.{key}")
    }
    nested = (*LISTS, "options", "method", "published", "plugin", "seeds", *options)
    written = read_settings(path, SWEEP_VERSION, nested)
    known = [*(x.name for x in fields(Sweep) if x.name not in ("loading", "running")), *LOAD_OPTIONS]
    known += [x for x in (*TASK_SETTINGS, *RUN_SETTINGS, "prompt", "seeds") if x not in options]
    if "method" in written and not any(key.replace("-", "_") in known for key in written):
        return {"method": written["method"]}  # it is a plan
    try:
        if not isinstance(shared := written.pop("options", {}), dict):
            raise OptionError("options must be a mapping, such as {k: 2}")
        settings: dict[str, Any] = {"options": shared}
        for key, value in written.items():
            name = {"method": "methods", "seeds": "seed"}.get(key, key.replace("-", "_"))
            if name not in known and name not in options:
                raise OptionError(f"a sweep has no setting {key!r}; {suggestion(key, [*known, *options])}")
            if name in (target := settings if name in known else shared):
                raise OptionError(f"{name} is set twice")
            if value is not None:
                target[name] = _as_list(value) if key == "seeds" else value
        prompt = settings.get("prompt") if "tasks" in flags else flags.get("prompt", settings.get("prompt"))
        tasks = _as_list(settings.get("tasks") or [])
        settings["tasks"] = _tasks(tasks, prompt, path.parent, needs_images="tasks" not in flags)
        if "json" in settings:
            settings["json"] = switch("json", settings["json"])
    except OptionError as error:
        raise OptionError(f"{path}: {error}") from None

    def located(file: object) -> str:
        return os.path.abspath(path.parent / os.path.expanduser(str(file)))

    settings["plugin"] = [located(file) for file in _as_list(settings.get("plugin", []))]
    if str(settings.get("model")).startswith("."):
        settings["model"] = os.path.abspath(path.parent / settings["model"])
    folders = ("include_path", "data", "out", "cache_dir")
    return settings | {x: located(settings[x]) for x in folders if x in settings}
