"""From a list of files to a file of answers."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from vlmprune.api import prune
from vlmprune.apps.batch.answerer import Answerer
from vlmprune.apps.batch.answers_file import AnswersFile, line_for
from vlmprune.apps.batch.loader import Loader, Opened
from vlmprune.apps.batch.pages import list_pages
from vlmprune.apps.batch.workers import Workers
from vlmprune.io.answers import FLAGS, Decoder
from vlmprune.io.load_options import LOAD_OPTIONS, LoadOptions
from vlmprune.io.loading import Checkpoint
from vlmprune.measure.keys import digest, plan_text, weights_digest
from vlmprune.measure.store import Record, as_line
from vlmprune.plan.plan import Plan

MOST_LOADER_THREADS = 4
LOG_SECONDS = 30  # between lines of progress, where they go to a file


@dataclass(frozen=True)
class Job:
    files: Sequence[str]
    pages: str | None
    out: Path | None  # None prints the lines
    batch_size: int
    stops_loops: bool
    # All that follows decides an answer.
    prompt: str
    plan: Plan | None
    max_new_tokens: int | None
    keeps_tags: bool | None
    dtype: str
    longest_edge: int | None
    frames: int
    dpi: int | None
    loading: LoadOptions

    def settings(self) -> dict[str, Any]:
        names = ("prompt", "max_new_tokens", "dtype", "longest_edge", "frames", "dpi")
        # An unset option is None, which is also how it reads in a line from before it existed.
        loading = dict.fromkeys(LOAD_OPTIONS) | self.loading.given()
        return {"plan": plan_text(self.plan), **{name: getattr(self, name) for name in names}, **loading}


@dataclass
class Tally:
    pages: int = 0
    answered_before: int = 0
    answered: int = 0
    errors: int = 0
    flags: dict[str, int] = field(default_factory=dict)  # the answers of this run that have each flag
    seconds: float = 0.0


def answer_each(
    job: Job, checkpoint: Checkpoint, load: Callable[[], Any], workers: Workers, say: Callable[[str], None]
) -> Tally | None:
    """With several processes, all but the first get None."""
    file = AnswersFile(job.out) if job.out and workers.rank == 0 else None
    with file.claimed() if file else nullcontext():
        if file:
            file.check(job.settings())  # what can be refused before the weights load
        pages = list_pages(job.files, job.pages) if workers.rank == 0 else []
        model = load()
        decoder = Decoder(checkpoint.processor, model.generation_config, job.keeps_tags)
        identity = {"model": checkpoint.name, "weights": digest(weights_digest(model), checkpoint.settings())}
        settings = {**identity, **job.settings(), "tags": decoder.keeps_tags}
        todo = pages
        if file:
            file.check(settings)
            todo = file.resume(pages, job.prompt)
        tally = Tally(len(pages), len(pages) - len(todo))
        size = job.batch_size
        chunks = workers.share([todo[i : i + size] for i in range(0, len(todo), size)], settings)

        if job.plan is not None:
            prune(model, job.plan.methods, processor=checkpoint.processor)
        loader = Loader(checkpoint, job.prompt, job.frames, job.dpi, size)
        answerer = Answerer(model, loader, decoder, job.max_new_tokens, job.stops_loops)
        # On a CPU more threads would only take cores from the model.
        threads = 1 if model.device.type == "cpu" else min(MOST_LOADER_THREADS, os.cpu_count() or 1)
        began = time.perf_counter()

        def write(lines: list[Record]) -> None:
            file.add(lines) if file else print("".join(map(as_line, lines)), end="", flush=True)
            _count(lines, tally, say)
            progress.update(len(lines))

        with (
            _progress(tally, is_shown=workers.rank == 0) as progress,
            workers.delivering(write) as deliver,
            closing(loader.ahead(chunks, threads)) as loaded,
        ):
            for opened, batches in loaded:
                for batch in batches:
                    answerer.answer(batch)
                deliver([_line(page, settings) for page in opened])
        tally.seconds = time.perf_counter() - began
    return tally if workers.rank == 0 else None


def _line(opened: Opened, settings: dict[str, Any]) -> Record:
    warned = {"warnings": opened.warnings} if opened.warnings else {}
    settings = {name: x for name, x in settings.items() if x is not None or name not in LOAD_OPTIONS}
    made: dict[str, Any] = {"settings": settings} if "answer" in opened.result else {}
    made |= {"sha256": opened.sha256} if opened.sha256 else {}
    return line_for(opened.page, **opened.result, **warned, **made)


def _count(lines: Sequence[Record], tally: Tally, say: Callable[[str], None]) -> None:
    for line in lines:
        place = f"{line['file']}, page {line['page']}"
        if "error" in line:
            say(
                f"error: {line['error']}"
                if line["file"] in line["error"]
                else f"error: {place}: {line['error']}"
            )
        for flag in line.get("flags", ()):
            if flag not in tally.flags:  # now, and not only after hours of flagged answers
                say(f"warning: the answer for {place} {FLAGS[flag]}")
            tally.flags[flag] = tally.flags.get(flag, 0) + 1
        tally.errors += "error" in line
        tally.answered += "answer" in line


def _progress(tally: Tally, is_shown: bool) -> Any:
    interval = 0.1 if sys.stderr.isatty() else LOG_SECONDS
    done = tally.answered_before
    return tqdm(total=tally.pages, initial=done, unit="page", disable=not is_shown, mininterval=interval)
