"""`vlmprune run --each`"""

from __future__ import annotations

import argparse
import json
import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING

from vlmprune.apps.batch.exports import EXPORT_SUFFIXES, STORE_SUFFIXES
from vlmprune.apps.cli.output import say
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.errors import OptionError
from vlmprune.io.answers import FLAGS
from vlmprune.io.folders import list_files
from vlmprune.io.ocr import check_ocr
from vlmprune.io.video import DEFAULT_FRAMES, frame_count, is_video

if TYPE_CHECKING:
    from vlmprune.plan.plan import Plan

DEFAULT_BATCH, MOST_BATCH = 8, 1024


def main(arguments: argparse.Namespace, plan: Plan | None) -> int:
    _check_flags(arguments)
    if arguments.ocr and (plan is None or plan.evicts_while_decoding):
        raise OptionError(
            "--ocr speeds up an answer by guessing several tokens at once, which is not possible with "
            "--method none or a method that evicts while decoding: leave out --ocr, or use --method exact"
        )
    frames = frame_count(arguments.frames or DEFAULT_FRAMES)
    files = list_files(arguments.images)
    from vlmprune.io.schema import Schema

    schema = arguments.schema and Schema.read(arguments.schema)
    chosen = ChosenModel(arguments, small=all(map(is_video, files)), joins_processes=True)
    from vlmprune.apps.batch.job import Job
    from vlmprune.apps.batch.run import answer_each
    from vlmprune.apps.batch.workers import Workers
    from vlmprune.io.chat import Turn, check_text
    from vlmprune.measure.audit import NOISE_ADVICE

    checkpoint = chosen.checkpoint
    prompts = tuple(dict.fromkeys(arguments.prompt or [chosen.prompt(None)]))
    check_text(checkpoint.processor, [(Turn("user", prompts),)])
    job = Job(
        files=files,
        pages=arguments.pages,
        out=arguments.out,
        batch_size=arguments.batch_size or DEFAULT_BATCH,
        stops_loops=not arguments.allow_loops,
        audit=arguments.audit,
        uses_ocr=arguments.ocr,
        prompts=prompts,
        schema=schema,
        plan=plan and checkpoint.check(plan),
        max_new_tokens=arguments.max_new_tokens,
        keeps_tags=arguments.tags,
        dtype=chosen.describe()["dtype"],
        longest_edge=chosen.longest_edge,
        frames=frames,
        dpi=arguments.dpi,
        loading=chosen.options,
    )
    if (tally := answer_each(job, checkpoint, chosen.load, Workers(chosen.processes), say)) is None:
        return 0
    unit = "pages" if len(prompts) == 1 else "questions"
    parts = [f"Answered {tally.answered:,} of {tally.pages:,} {unit} in {tally.seconds:,.0f} s"]
    parts += [f"{tally.answered_before:,} were answered before"] * bool(tally.answered_before)
    parts += [f"{tally.errors:,} failed, and are tried again by the next run"] * bool(tally.errors)
    say("; ".join(parts) + (f". Saved in {arguments.out}" if arguments.out else "."))
    for flag, count in tally.flags.items():
        say(f'{count:,} flagged "{flag}": such an answer {FLAGS[flag]}.')
    if job.audit:
        say(f"{tally.audit} {NOISE_ADVICE if tally.audit.changed else ''}".strip())
    if tally.unaudited:
        say(
            f"{tally.unaudited:,} answers that were chosen for the audit were not audited, because the audit "
            "failed or an earlier run had already stored them."
        )
    if arguments.out and (tally.flags or tally.audit.changed):
        say(
            f"To see these answers beside their pages, run: vlmprune report {shlex.quote(str(arguments.out))}"
        )
    if arguments.json and arguments.out:
        counts = asdict(tally) | {"truncated": tally.flags.get("truncated", 0)}
        counts["audit"] = tally.audit.to_dict() if job.audit else None
        print(json.dumps({**counts, **chosen.describe(), "plan": job.settings()["plan"]}))
    return int(tally.errors > 0)


def _check_flags(arguments: argparse.Namespace) -> None:
    if not arguments.images:
        raise OptionError("--each needs files or folders to answer")
    if arguments.compare or arguments.overlay:
        raise OptionError(
            "--compare and --overlay are for one request, so they cannot be used with --each. To compare a "
            "method with the unpruned model on many files, use vlmprune check"
        )
    if arguments.out and arguments.out.suffix.lower() not in (*STORE_SUFFIXES, *EXPORT_SUFFIXES):
        raise OptionError(
            f"--out must name a JSON Lines (.jsonl), Markdown (.md) or .csv file, not {arguments.out}"
        )
    if arguments.ocr:
        check_ocr()
    if (arguments.batch_size or 0) > MOST_BATCH:
        raise OptionError(f"--batch-size may be {MOST_BATCH:,} at most")
