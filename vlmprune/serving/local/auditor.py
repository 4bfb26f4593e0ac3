"""Auditing a share of the server's answers, in a thread that runs only while no request does."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from queue import Full, Queue
from typing import Any, NamedTuple

import torch

from vlmprune.io.answers import Decoder
from vlmprune.io.stopping import Stopping
from vlmprune.measure.audit import AuditTally, is_audited
from vlmprune.measure.keys import tensor_bytes

MOST_WAITING = 16  # each holds its request's pixels, so on a busy server further audits are skipped
IDLE_SECONDS = 0.5  # since the last request, before an audit starts
LOG = logging.getLogger("uvicorn.error")


class _Interrupted(Exception):
    """A request has arrived."""


class _Job(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    answer: list[int]


class Auditor:
    def __init__(self, model: Any, decoder: Decoder, share: float) -> None:
        self.model, self.decoder, self.share = model, decoder, share
        self.tally, self.skipped = AuditTally(), 0
        self._jobs: Queue[_Job] = Queue(MOST_WAITING)
        self._busy_until = 0.0
        self._thread = threading.Thread(target=self._work, name="vlmprune-audit", daemon=True)
        for layers in (x for x in model.modules() if isinstance(x, torch.nn.ModuleList)):
            for layer in layers:
                layer.register_forward_pre_hook(self._give_way)
        self._thread.start()

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Around each request. A running audit stops at its next layer, and starts again later."""
        self._busy_until = float("inf")
        try:
            yield
        finally:
            self._busy_until = time.monotonic() + IDLE_SECONDS

    def offer(self, name: str, arguments: Mapping[str, Any], answer: list[int]) -> None:
        """`arguments` are those of `generate`. A sampled answer differs by chance, and is not audited."""
        tensors = {key: x.cpu() for key, x in arguments.items() if isinstance(x, torch.Tensor)}
        identity = [hashlib.sha256(tensor_bytes(tensors[key])).hexdigest() for key in sorted(tensors)]
        if arguments.get("do_sample") or not is_audited(self.share, identity):
            return
        own = {key: x for key, x in arguments.items() if key not in ("streamer", "stopping_criteria")}
        try:
            self._jobs.put_nowait(_Job(name, own | tensors, answer))
        except Full:
            self.skipped += 1

    def summary(self) -> dict[str, Any]:
        return self.tally.to_dict() | {"waiting": self._jobs.unfinished_tasks, "skipped": self.skipped}

    def _give_way(self, *_: object) -> None:
        if threading.current_thread() is self._thread and time.monotonic() < self._busy_until:
            raise _Interrupted

    def _work(self) -> None:
        while job := self._jobs.get():
            try:
                while not self._audit(job):
                    pass
            except Exception:  # such as a lack of memory, which must not end the audits
                self.skipped += 1
                LOG.exception("the audit of request %s failed", job.name)
            self._jobs.task_done()

    def _audit(self, job: _Job) -> bool:
        """False if a request interrupted it."""
        while time.monotonic() < self._busy_until:
            time.sleep(IDLE_SECONDS / 10)
        device = self.model.device
        arguments = {
            key: x.to(device) if isinstance(x, torch.Tensor) else x for key, x in job.arguments.items()
        }
        stopping = Stopping(self.decoder, self.model.config, arguments, None)
        try:
            output = self.model.generate(
                **arguments, stopping_criteria=[stopping], pruning="exact", prediction=[job.answer]
            )
        except _Interrupted:
            return False
        served, unpruned = map(self.decoder.text, (job.answer, output[0, arguments["input_ids"].shape[1] :]))
        self.tally.add(served, unpruned)
        # The answers themselves are the client's, and stay out of the log.
        LOG.info(
            "Audit of request %s: %s. %s",
            job.name,
            "the same" if served == unpruned else "changed",
            self.tally,
        )
        return True
