"""The CUDA tests as steps."""

import os
from itertools import groupby
from pathlib import Path
from typing import Any

import pytest
import torch

from vlmprune.apps.bench.gpu.record import DONE, FAILED, SKIPPED, PartRecord
from vlmprune.errors import VLMPruneError


def run_tests(record: PartRecord, file: Path, selection: str, is_rehearsal: bool) -> None:
    os.environ["VLMPRUNE_TEST_DEVICE"] = "cpu" if is_rehearsal else "cuda"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # those of a strange machine may not even import
    flags = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider", "-k", selection]
    status = pytest.main([*flags, str(file)], plugins=[_Recorder(record, is_rehearsal)])
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise VLMPruneError(f"pytest ended with status {int(status)}: see its output")


class _Recorder:
    """A pytest plug-in that runs only the pending tests, and notes how each ends."""

    def __init__(self, record: PartRecord, is_rehearsal: bool) -> None:
        self.record, self.is_rehearsal = record, is_rehearsal
        self.outcome: dict[str, str] = {}

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items: list[Any]) -> None:
        if self.is_rehearsal:  # the first case of each test
            items[:] = [next(cases) for _, cases in groupby(items, lambda item: item.originalname)]
        named = {item.name: item for item in items}
        self.record.expect(named)
        items[:] = [named[name] for name in self.record.pending()]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: Any) -> Any:
        self.record.begin(item.name)
        self.outcome = {"status": DONE}
        result = yield
        self.record.end(item.name, **self.outcome)
        if self.outcome["status"] == FAILED and _has_lost_the_gpu():
            pytest.exit("the rest need a new process", pytest.ExitCode.TESTS_FAILED)
        return result

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.failed:
            self.outcome = {"status": FAILED, "error": report.longreprtext}
        elif report.skipped:
            self.outcome = {"status": SKIPPED, "reason": report.longrepr[2]}


def _has_lost_the_gpu() -> bool:
    try:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
