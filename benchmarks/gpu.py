"""Run the CUDA tests, and the benchmark at true size. Run it again to resume.

Each part runs in a process of its own, and writes PART.json in the output folder.
"""

import argparse
import hashlib
import json
import os
import signal
import subprocess
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest

from benchmarks.gpu_summary import summary, verdict
from vlmprune.errors import InputError, UnsupportedError, VLMPruneError, suggestion
from vlmprune.io.files import write_text
from vlmprune.requirements import check_transformers

CHECKOUT = Path(__file__).resolve().parents[1]
TESTS = CHECKOUT / "tests" / "conformance" / "test_cuda.py"
# The most informative parts come first. Compiling 32 layers is slow, so each compiled plan is its own part.
PARTS = {
    "tests": "the CUDA tests, except those of CUDA graphs",
    "first-token": "each token method on LLaVA-NeXT-7B, against its FLOP ratio",
    "pages": "a page on Qwen3-VL-8B and Qwen3.5-9B, against the FLOP ratio of encoder and decoder together",
    "decoding": "each cache method on a ragged batch of 8, against its limit",
    "drafts": "whole answers under exact, from a good prediction, a useless one and none",
    "graph-tests": "the tests of CUDA graphs",
    "compiled-snapkv": "compiled decoding over requests of four lengths, on a bounded cache",
    "compiled-fastv": "the same with a token method alone",
    "compiled-h2o": "the same with a method that scores at each step",
    "compiled-stock": "the same for the stock model, on a static cache",
    "prefill": "the first token under each cache and vision method",
    "shapes": "the first token on LLaVA-1.5 and OneVision, in ragged batches, and on 64 frames",
}
TEST_SELECTIONS = {"tests": "not graphs", "graph-tests": "graphs"}
FINISHED = ("done", "skipped")
EXIT_FAILED, EXIT_CANNOT_RUN, EXIT_UNFINISHED = 1, 2, 3


class PartFile:
    """The results of one part. Every change is saved at once, because the process can be killed."""

    def __init__(self, path: Path, setup: Mapping[str, Any]) -> None:
        self.path, self.setup, self.steps = path, setup, read_steps(path, setup)

    def pending(self, names: Iterable[str]) -> list[str]:
        """Return the unfinished steps. Untried ones come first, so that a bad step cannot block them."""
        self.steps = {name: self.steps.get(name, {"status": "waiting"}) for name in names}
        unfinished = [name for name, step in self.steps.items() if step["status"] not in FINISHED]
        return sorted(unfinished, key=lambda name: self.steps[name]["status"] != "waiting")

    def save(self, name: str, status: str, **fields: Any) -> None:
        self.steps[name] = {"status": status, **fields}
        write_text(self.path, json.dumps({"setup": self.setup, "steps": self.steps}, indent=1) + "\n")


def read_steps(path: Path, setup: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Return the steps that a file holds, unless they were measured with other code or hardware."""
    if not path.exists():
        return {}
    try:
        saved = json.loads(path.read_bytes())
        changed = [name for name, value in setup.items() if saved["setup"][name] != value]
        steps = dict(saved["steps"])
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is not a file of these results: choose another --out") from None
    if changed:
        raise InputError(
            f"{path} was measured with another {' and '.join(changed)}: "
            "pass --again to replace it, or choose another --out"
        )
    return steps


def run_measurements(file: PartFile, steps: Mapping[str, Callable[[], Iterator[dict[str, Any]]]]) -> None:
    """Each step yields its result so far, so a step that is stopped leaves what it had measured."""
    for name in file.pending(steps):
        print(f"{file.path.stem}: {name}", flush=True)
        file.save(name, "stopped")  # This status stays only if the process is killed.
        try:
            for result in steps[name]():
                file.save(name, "stopped", result=result)
        except Exception:
            file.save(name, "failed", error=traceback.format_exc())
        else:
            meets_aim = None if file.setup["rehearsal"] else verdict(file.path.stem, result)
            file.save(name, "done", result=result, meets_aim=meets_aim)


class PytestRecorder:
    """A pytest plug-in that runs only the unfinished tests, and saves how each one ends."""

    def __init__(self, file: PartFile) -> None:
        self.file = file

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self.file.setup["rehearsal"]:  # A rehearsal runs the first case of each test.
            items[:] = [next(cases) for _, cases in groupby(items, lambda item: item.originalname)]
        by_name = {item.name: item for item in items}
        items[:] = [by_name[name] for name in self.file.pending(by_name)]

    def pytest_runtest_logreport(self, report: Any) -> None:
        name = report.nodeid.partition("::")[2]
        if report.failed:
            self.file.save(name, "failed", error=report.longreprtext)
        elif report.skipped:
            self.file.save(name, "skipped", reason=report.longrepr[2])
        elif report.when != "teardown":
            self.file.save(name, "done" if report.when == "call" else "stopped")


def run_part(path: Path, is_rehearsal: bool) -> None:
    """Run one part in this process. No other process imports torch, so no other holds GPU memory."""
    check_transformers()
    import torch

    from benchmarks.gpu_measurements import Measurements
    from vlmprune.io.loading.devices import describe_machine

    if not is_rehearsal and not torch.cuda.is_available():
        raise UnsupportedError("there is no CUDA GPU; --rehearse runs every part on the CPU, at a tiny size")
    measurements = Measurements(torch.device("cpu" if is_rehearsal else "cuda"), is_rehearsal)
    machine = describe_machine(measurements.device, measurements.dtype)
    source = b"".join(x.read_bytes() for x in (*sorted((CHECKOUT / "vlmprune").rglob("*.py")), TESTS))
    setup = {name: machine[name] for name in ("hardware", "dtype", "torch", "transformers")}
    setup |= {"rehearsal": is_rehearsal, "source": hashlib.sha256(source).hexdigest()[:12]}
    file, part = PartFile(path, setup), path.stem
    if part not in TEST_SELECTIONS:
        return run_measurements(file, measurements.steps(part))
    os.environ["VLMPRUNE_TEST_DEVICE"] = measurements.device.type
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # A rented machine's plug-ins may fail to import.
    flags = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-k", TEST_SELECTIONS[part]]
    status = pytest.main([*flags, str(TESTS)], plugins=[PytestRecorder(file)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise RuntimeError(f"pytest ended with status {int(status)}: see its output")


def run_parts(paths: Sequence[Path], arguments: argparse.Namespace) -> int:
    """Start a process for each part, print the results, and return the exit status."""
    lines: list[str] = []
    unfinished, has_failed = [], False
    for path in paths:
        read_steps(path, {})  # This refuses to replace a file that is not ours.
        if arguments.again:
            path.unlink(missing_ok=True)
        command = [sys.executable, "-m", "benchmarks.gpu", path.stem, "--out", str(path.parent), "--worker"]
        command += ["--rehearse"] if arguments.rehearse else []
        try:
            status = subprocess.run(command, cwd=CHECKOUT, timeout=arguments.seconds).returncode
        except subprocess.TimeoutExpired:
            status = 0
        if status == EXIT_CANNOT_RUN:
            return status
        steps = read_steps(path, {})
        lines += summary(path.stem, steps, arguments.rehearse)
        if status:
            lines.append(f"  FAILED: its process ended with status {status}")
        has_failed |= bool(status) or any(step["status"] == "failed" for step in steps.values())
        if not steps or any(step["status"] not in FINISHED for step in steps.values()):
            unfinished.append(path.stem)
    print("", *lines, f"Saved in {paths[0].parent}", sep="\n")
    if arguments.rehearse:
        print("This was a rehearsal on the CPU: its figures say nothing of a GPU.")
    if unfinished:
        print(f"Run it again to resume: {' '.join(unfinished)}")
    return EXIT_FAILED if has_failed else EXIT_UNFINISHED if unfinished else 0


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.gpu",
        description=__doc__,
        epilog="parts:\n" + "\n".join(f"  {name:<18}{meaning}" for name, meaning in PARTS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("parts", nargs="*", metavar="PART", help="default: all, in the order below")
    add("--out", type=Path, metavar="FOLDER", help="default: build/gpu, or build/gpu-rehearsal")
    add("--seconds", type=float, default=450, help="each part's limit (default: %(default)s)")
    add("--again", action="store_true", help="replace the earlier results of these parts")
    add("--rehearse", action="store_true", help="on the CPU, at a tiny size, with one case of each test")
    add("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; {suggestion(unknown[0], PARTS)}")
    if not 0 < arguments.seconds <= 86_400:
        parser.error(f"--seconds must be above 0, and a day at most, not {arguments.seconds}")
    default = CHECKOUT / "build" / ("gpu-rehearsal" if arguments.rehearse else "gpu")
    folder = (arguments.out or default).expanduser().resolve()
    paths = [folder / f"{name}.json" for name in dict.fromkeys(arguments.parts or PARTS)]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not arguments.worker:
            return run_parts(paths, arguments)
        run_part(paths[0], arguments.rehearse)
        return 0
    except (VLMPruneError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return EXIT_CANNOT_RUN
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # The running part then ends with this process.
    sys.exit(main())
