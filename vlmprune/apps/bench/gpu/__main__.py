"""`python -m vlmprune.apps.bench.gpu`"""

import argparse
import hashlib
import multiprocessing
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from vlmprune.apps.bench.gpu.parts import CHECKOUT, PARTS, TESTS, work
from vlmprune.apps.bench.gpu.record import PartRecord
from vlmprune.apps.bench.gpu.summary import judge, summary
from vlmprune.apps.bench.gpu.supervisor import run_part
from vlmprune.errors import InputError, OptionError, VLMPruneError, suggestion
from vlmprune.requirements import check_transformers

PART_SECONDS = 450
FAILED_STATUS, ERROR_STATUS, UNFINISHED_STATUS = 1, 2, 3


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m vlmprune.apps.bench.gpu",
        description="Run the CUDA tests, and the benchmark at true size. Run it again to resume.",
        epilog="parts:\n" + "\n".join(f"  {name:<18}{meaning}" for name, meaning in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    add("--out", type=Path, metavar="JSON", help="default: build/gpu.json, or build/gpu-rehearsal.json")
    add("--seconds", type=float, default=PART_SECONDS, help="each part's limit (default: %(default)s)")
    add("--again", action="store_true", help="replace what the file holds of these parts")
    add("--rehearse", action="store_true", help="on the CPU, at a tiny size, with one case of each test")
    arguments = parser.parse_args(argv)
    path = (arguments.out or CHECKOUT / "build" / f"gpu{'-rehearsal' * arguments.rehearse}.json").expanduser()
    try:
        _check(arguments)
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            return _run(list(dict.fromkeys(arguments.parts or PARTS)), path, arguments)
    except (VLMPruneError, OSError) as error:
        message = f"another run is writing to {path}" if isinstance(error, Timeout) else error
        print(f"vlmprune: error: {message}", file=sys.stderr)
        return ERROR_STATUS
    except KeyboardInterrupt:
        return 130


def _check(arguments: argparse.Namespace) -> None:
    check_transformers()
    if unknown := next((name for name in arguments.parts if name not in PARTS), None):
        raise OptionError(f"unknown part {unknown!r}; {suggestion(unknown, PARTS)}")
    if not 0 < arguments.seconds <= 86_400:
        raise OptionError(f"--seconds must be above 0, and a day at most, not {arguments.seconds}")
    if not TESTS.exists():
        raise InputError(f"this runs from a checkout, and there is no {TESTS}")


def _run(names: list[str], path: Path, arguments: argparse.Namespace) -> int:
    setup, context = _setup(arguments.rehearse), _context(arguments.rehearse)
    for name in () if arguments.again else names:  # all of them, before any time is spent
        PartRecord(path, name).check_setup(setup)
    records = []
    for name in names:
        record = PartRecord(path, name)
        if arguments.again:
            record.forget()
        record.check_setup(setup)
        if not record.is_complete or record.has_failed:
            record.save()
            record = run_part(context, path, name, partial(work, arguments.rehearse), arguments.seconds)
            judge(record)
        records.append(record)
        if "error" in record.fields and "hardware" not in record.fields["setup"]:
            raise VLMPruneError(record.fields["error"])  # no other part could start either
    print("\n".join(["", *(line for record in records for line in summary(record)), f"Saved in {path}"]))
    if arguments.rehearse:
        print("This was a rehearsal on the CPU: its figures say nothing of a GPU.")
    if unfinished := [record.name for record in records if not record.is_complete]:
        print(f"Run it again to resume: {' '.join(unfinished)}")
    return FAILED_STATUS if any(x.has_failed for x in records) else UNFINISHED_STATUS * bool(unfinished)


def _setup(is_rehearsal: bool) -> dict[str, Any]:
    source = hashlib.sha256()
    for path in (*sorted((CHECKOUT / "vlmprune").rglob("*.py")), TESTS):
        source.update(path.read_bytes())
    versions = {name: version(name) for name in ("torch", "transformers")}
    return {"rehearsal": is_rehearsal, **versions, "source": source.hexdigest()[:12]}


def _context(is_rehearsal: bool) -> Any:
    """A rehearsal is mostly imports, so it makes them once. CUDA does not survive a fork."""
    if not is_rehearsal or "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["vlmprune.apps.bench.gpu.steps", "transformers.models.llava_next.modeling_llava_next"]
    )
    return context


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a part's process ends with this one
    sys.exit(main())
