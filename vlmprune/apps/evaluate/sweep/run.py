"""Running a sweep from start to files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import groupby
from pathlib import Path
from typing import Any

from accelerate.utils import gather_object
from filelock import FileLock, Timeout
from tqdm import tqdm

from vlmprune.apps.evaluate.requests import Prompting, Question, respond
from vlmprune.apps.evaluate.sweep.arms import Arm, list_arms
from vlmprune.apps.evaluate.sweep.outputs import FILES, RESULTS_VERSION, write_outputs
from vlmprune.apps.evaluate.sweep.scoring import Answered, Loaded
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.evaluate.sweep.summary import summarise
from vlmprune.apps.evaluate.sweep.view import model_name
from vlmprune.apps.evaluate.tasks.catalogue import Catalogue
from vlmprune.errors import InputError, OptionError, VLMPruneError
from vlmprune.io.chat import images_in
from vlmprune.io.loading import Checkpoint
from vlmprune.io.loading.devices import describe_machine
from vlmprune.io.loading.processes import join_processes
from vlmprune.measure.keys import digest, model_fingerprint
from vlmprune.measure.measurer import Measured, Measurer, MeasuringResponder, image_key
from vlmprune.models.layers import describe_layers


def run_sweep(
    sweep: Sweep, folder: Path, cache_folder: Path | None, device_name: str, device_map: str | None = None
) -> dict[str, Any] | None:
    """The results, once they are written. With several processes, all but the first get None."""
    state, device = join_processes(device_name)
    process, processes = (0, 1) if state is None else (state.process_index, state.num_processes)
    tasks = list(_load_tasks(sweep))
    checkpoint = Checkpoint.open(sweep.model, sweep.longest_edge, sweep.loading)
    prompting = Prompting.of(sweep.frames, sweep.system_prompt, bool(sweep.doc_to_text))
    checkpoint.processor = prompting.templated(checkpoint.processor)
    dtype = checkpoint.dtype_for(sweep.dtype, device)
    arms = list_arms(sweep, checkpoint.family.resizable, checkpoint.check)

    with _claim(folder, process):
        model = checkpoint.load(device, dtype, device_map)
        fingerprint = model_fingerprint(model)
        plans = [arm.plan for arm in arms if arm.plan]
        measurer = Measurer(model, checkpoint.processor, plans, fingerprint, folder, cache_folder, process)
        if process == 0 and not (folder / "results.json").exists():
            write_outputs(sweep.to_yaml(folder), None, folder)  # so that a killed sweep can resume from it

        share = [(task, doc_id) for task in tasks for doc_id in task.requests][process::processes]
        progress = tqdm(share, desc=f"{len(arms)} arms", unit="item", disable=process != 0)
        done = [(task.name, _answer(measurer, task, doc_id, arms, prompting)) for task, doc_id in progress]
        if state is not None:
            done = gather_object(done)
            state.destroy_process_group()
        if process != 0:
            return None

        done.sort(key=lambda pair: pair[1].doc_id)
        answered = {task.name: [document for name, document in done if name == task.name] for task in tasks}
        results = {
            "version": RESULTS_VERSION,
            "config": sweep.to_config(folder),
            "environment": {
                **describe_machine(device, dtype),
                "model": model_name(sweep.model),
                "processes": processes,
                "lmms_eval": version("lmms_eval"),
            },
            **summarise(tasks, answered, arms, folder),
        }
        if loaded := ", ".join(f"{name}={value}" for name, value in sweep.loading.given().items()):
            results["notes"].append(f"The model was loaded with {loaded}.")
        if "resize" in sweep.controls and not checkpoint.family.resizable:
            results["notes"].append("There is no resize control: this model chooses its own image size.")
        write_outputs(sweep.to_yaml(folder), results, folder)
        return results


def _load_tasks(sweep: Sweep) -> Iterator[Loaded]:
    catalogue = Catalogue(sweep.include_path, lambda: Checkpoint.open(sweep.model).processor.tokenizer)
    names = set()
    for entry in sweep.tasks:
        catalogue.check(entry)  # all of them, before the first download
    for entry in sweep.tasks:
        limit = min(filter(None, (entry.limit, sweep.limit)), default=None)
        for task in catalogue.load(entry, limit, needs_answers=False):
            metrics = list(task.aggregation())
            metric = (
                entry.metric if entry.metric and set(entry.metric.split("+")) <= set(metrics) else metrics[0]
            )
            name = entry.name or task.config.task
            name = f"{name} {metric}" if name in names and entry.metric else name
            if name in names:
                raise OptionError(f"two tasks are called {name}: give one a name of its own, in a --config")
            if metric == "submission":
                raise OptionError(
                    f"task {name} has no public answers to score against: use its validation split"
                )
            names.add(name)
            task.build_all_requests(limit=limit)
            requests = {doc_id: list(group) for doc_id, group in groupby(task.instances, lambda x: x.doc_id)}
            yield Loaded(name, task, metric, requests)


@contextmanager
def _claim(folder: Path, process: int) -> Iterator[None]:
    """Hold the output folder, and name any failure to write in it."""
    answers = folder / "answers"
    try:
        if found := [name for name in FILES if (folder / name).exists() and not answers.is_dir()]:
            raise InputError(f"{folder} holds a {found[0]} that no sweep here wrote: choose another --out")
        answers.mkdir(parents=True, exist_ok=True)
        with FileLock(answers / f"process-{process}.lock", timeout=0):
            yield
    except Timeout:
        raise InputError(f"another sweep is writing to {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {error.filename or folder}: {error.strerror or error}") from error


def _answer(
    measurer: Measurer, task: Loaded, doc_id: int, arms: Sequence[Arm], prompting: Prompting
) -> Answered:
    """Every arm on one document, back to back, so that a drift in the machine's speed hits them alike."""
    measurer.next_question()
    questions = [
        Question(request, {task.task.config.task: task.task.dataset}, prompting)
        for request in task.requests[doc_id]
    ]
    layers = describe_layers(measurer.runner.decoder)
    try:
        images = digest([image_key(image) for image in images_in(questions[0].chat)] or doc_id)
        document = Answered(doc_id, images, {}, {})
        measured: dict[str, Measured] = {}
        for name, arm in ((x.name, run) for x in arms for run in x.runs()):
            treatment = arm.treatment(measured, layers)
            count = questions[0].instance.repeats or 1
            responders = [MeasuringResponder(measurer, treatment, repeat) for repeat in range(count)]
            repeats = [respond(questions, responder) for responder in responders]
            document.responses[arm.name] = [list(responses) for responses in zip(*repeats, strict=True)]
            document.costs[arm.name] = [cost for responder in responders for cost in responder.costs]
            measured.setdefault(name, responders[0].costs[0])
    except VLMPruneError as error:
        raise type(error)(f"task {task.name}, item {doc_id}: {error}") from error
    return document
