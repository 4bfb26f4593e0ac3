"""From a list of files to a file of answers."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from tqdm import tqdm

from vlmprune.apps.batch.answerer import Answerer
from vlmprune.apps.batch.answers_file import AnswersFile, line_for
from vlmprune.apps.batch.exports import Export, store_for
from vlmprune.apps.batch.generation import Generator
from vlmprune.apps.batch.job import OPTIONAL_SETTINGS, Job
from vlmprune.apps.batch.loader import Loader, Opened
from vlmprune.apps.batch.pages import Page, list_pages, path_from
from vlmprune.apps.batch.workers import Workers
from vlmprune.io.answers import FLAGS, Decoder, end_tokens
from vlmprune.io.loading import Checkpoint
from vlmprune.io.schema import schema_tokenizer
from vlmprune.measure.audit import AuditTally, is_audited
from vlmprune.measure.keys import digest, weights_digest
from vlmprune.measure.store import Record, as_line

MOST_LOADER_THREADS = 4
LOG_SECONDS = 30  # between lines of progress, where they go to a file


@dataclass
class Tally:
    pages: int = 0
    answered_before: int = 0
    answered: int = 0
    errors: int = 0
    flags: dict[str, int] = field(default_factory=dict)  # the answers of this run that have each flag
    seconds: float = 0.0
    audit: AuditTally = field(default_factory=AuditTally)  # with the audits of earlier runs
    unaudited: int = 0  # answers that this run would audit, which an earlier one stored without

    def add_audits(self, lines: Iterable[Record], share: float) -> None:
        for line in (x for x in lines if "answer" in x):
            if "audit" in line:
                self.audit.add(line["answer"], line["audit"]["answer"])
            else:
                self.unaudited += is_audited(share, line["sha256"], line["page"], line["settings"]["prompt"])


def answer_each(
    job: Job, checkpoint: Checkpoint, load: Callable[[], Any], workers: Workers, say: Callable[[str], None]
) -> Tally | None:
    """With several processes, all but the first get None."""
    schema_tokens = job.schema and _schema_tokenizer(checkpoint)  # it may refuse, so before the weights load
    file = AnswersFile(store_for(job.out)) if job.out and workers.rank == 0 else None
    with ExitStack() as stack:
        pages = list_pages(job.files, job.pages) if workers.rank == 0 else []
        pages = [replace(page, prompt=prompt) for page in pages for prompt in job.prompts]
        if file:
            stack.enter_context(file.claimed())
            file.check(job.settings(), job.prompts)
        export = None
        if file and job.out and job.out != file.name:
            export = Export(job.out, job.schema.definition if job.schema else None)
            export.check(file.read())
        model = load()
        decoder = Decoder(checkpoint.processor, model.generation_config, job.keeps_tags)
        identity = {"model": checkpoint.name, "weights": digest(weights_digest(model), checkpoint.settings())}
        settings = {**identity, **job.settings(), "tags": decoder.keeps_tags}
        todo = pages
        if file:
            file.check(settings, job.prompts)
            todo = file.resume(pages)
        if file and export:  # also after an interruption, so that it holds what has been answered
            paths = [path_from(file.path.parent, name) for name in dict.fromkeys(x.file for x in pages)]
            stack.callback(lambda: export.write(list(file.read()), paths, job.prompts))
        tally = Tally(len(pages), len(pages) - len(todo))
        tally.add_audits(file.read() if file and job.audit else (), job.audit)
        chunks = workers.share(_chunks(todo, job.batch_size), {**settings, "prompts": list(job.prompts)})

        loader = Loader(checkpoint, job)
        answerer = Answerer(Generator(model, job, loader, decoder, schema_tokens))
        # On a CPU more threads would only take cores from the model.
        threads = 1 if model.device.type == "cpu" else min(MOST_LOADER_THREADS, os.cpu_count() or 1)
        began = time.perf_counter()

        def write(lines: list[Record]) -> None:
            file.add(lines) if file else print("".join(map(as_line, lines)), end="", flush=True)
            _count(lines, tally, say)
            tally.add_audits(lines, job.audit)
            progress.update(len(lines))

        with (
            _progress(tally, is_shown=workers.rank == 0) as progress,
            workers.delivering(write) as deliver,
            closing(loader.ahead(chunks, threads)) as loaded,
        ):
            for opened, batches in loaded:
                for batch in batches:
                    answerer.answer(batch)
                deliver([_line(page, settings, len(job.prompts) > 1) for page in opened])
        tally.seconds = time.perf_counter() - began
    return tally if workers.rank == 0 else None


def _schema_tokenizer(checkpoint: Checkpoint) -> Any:
    tokenizer = checkpoint.processor.tokenizer
    ends = end_tokens(tokenizer, checkpoint.generation_config())
    return schema_tokenizer(tokenizer, checkpoint.config.get_text_config().vocab_size, ends)


def _chunks(asked: Sequence[Page], size: int) -> list[list[Page]]:
    """Runs of `size` pages, each with all the prompts that it still lacks an answer to."""
    pages = [list(own) for _, own in groupby(asked, lambda page: (page.file, page.number))]
    return [[x for own in pages[i : i + size] for x in own] for i in range(0, len(pages), size)]


def _line(opened: Opened, settings: dict[str, Any], names_prompt: bool) -> Record:
    asked = {"prompt": opened.page.prompt}
    warned = {"warnings": opened.warnings} if opened.warnings else {}
    settings = {
        name: x for name, x in settings.items() if x is not None or name not in OPTIONAL_SETTINGS
    } | asked
    made: dict[str, Any] = {"settings": settings} if "answer" in opened.result else {}
    made |= {"sha256": opened.sha256} if opened.sha256 else {}
    return line_for(opened.page, **(asked if names_prompt else {}), **opened.result, **warned, **made)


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
