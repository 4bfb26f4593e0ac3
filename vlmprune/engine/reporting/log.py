"""Each model's last report, by thread. Kept beside the model, so that it outlives `unprune`."""

import threading
from weakref import WeakKeyDictionary

from torch import nn

from vlmprune.report import Report


class ReportLog:
    def __init__(self) -> None:
        self._local = threading.local()
        self._latest: Report | None = None

    def publish(self, report: Report) -> None:
        self._local.report = self._latest = report

    def last(self) -> Report | None:
        return getattr(self._local, "report", self._latest)


_LOGS: WeakKeyDictionary[nn.Module, ReportLog] = WeakKeyDictionary()


def report_log(model: nn.Module) -> ReportLog:
    return _LOGS.setdefault(model, ReportLog())
