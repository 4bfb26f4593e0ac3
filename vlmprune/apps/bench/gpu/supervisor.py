"""Running a part in a process of its own, which can be stopped even inside a kernel or the compiler."""

import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from vlmprune.apps.bench.gpu.record import DONE, FAILED, RUNNING, STOPPED, PartRecord
from vlmprune.errors import VLMPruneError

Work = Callable[[PartRecord], None]
Step = Callable[[], Iterator[dict[str, Any]]]
"""It yields its result so far, whenever it has more."""


def run_part(context: Any, path: Path, name: str, work: Work, seconds: float) -> PartRecord:
    """`context` is multiprocessing's. A process that ends early is replaced, while that gets steps done."""
    deadline, record = time.monotonic() + seconds, PartRecord(path, name)
    record.fields["runs"] += 1
    record.fields.pop("error", None)
    _end_running(record, STOPPED)  # left by a run that was killed
    record.save()
    while True:
        before = record.pending() if record.steps else None
        process = context.Process(target=_work, args=(path, name, work))
        process.start()
        try:
            process.join(max(0, deadline - time.monotonic()))
        finally:
            is_late = process.is_alive()
            process.kill()
            process.join()
        record = PartRecord(path, name)
        if is_late:
            _end_running(record, STOPPED)
            return record
        ending = f"its process ended with status {process.exitcode}"
        _end_running(record, FAILED, error=ending)
        if not record.steps or record.pending() == before:
            record.fields.setdefault("error", ending)
            record.save()
        if "error" in record.fields or not record.pending():
            return record


def _end_running(record: PartRecord, status: str, **fields: Any) -> None:
    for name in record.having(RUNNING):
        record.end(name, status, **fields)


def _work(path: Path, name: str, work: Work) -> None:
    record = PartRecord(path, name)
    try:
        work(record)
    except Exception as error:
        record.fields["error"] = str(error) if isinstance(error, VLMPruneError) else traceback.format_exc()
        record.save()


def run_steps(record: PartRecord, steps: Mapping[str, Step]) -> None:
    """Until one fails: a CUDA error spoils its process, so the rest are left to a new one."""
    record.expect(steps)
    for name in record.pending():
        record.begin(name)
        print(f"{record.name}: {name}", flush=True)
        try:
            for result in steps[name]():
                record.note(name, result=result)
        except Exception:
            record.end(name, FAILED, error=traceback.format_exc())
            return
        record.end(name, DONE)
