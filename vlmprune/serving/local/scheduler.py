"""The one thread that runs the model. It admits jobs, decodes them together, and audits when it is idle."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from vlmprune.errors import InputError, VLMPruneError
from vlmprune.io.loading.devices import is_out_of_memory
from vlmprune.serving.local.auditor import IDLE_SECONDS, Auditor
from vlmprune.serving.local.job import Job
from vlmprune.serving.local.metrics import Metrics
from vlmprune.serving.local.runner import Runner

RESERVED_TOKENS = 256  # of each answer at a time, because most end long before their limit
OUT_OF_MEMORY = "the server ran out of memory: try again, or send fewer or smaller images"
LOG = logging.getLogger("uvicorn.error")


class Overloaded(VLMPruneError):
    """The server cannot take this request now, and may later."""


class _Interrupted(Exception):
    """The job that is running is no longer wanted."""


class Scheduler:
    """Running jobs reserve memory for their caches. When it runs short, only the oldest goes on growing."""

    def __init__(
        self, runner: Runner, metrics: Metrics, auditor: Auditor, most_answers: int, most_bytes: int
    ) -> None:
        self.runner, self.metrics, self.auditor = runner, metrics, auditor
        self.most_answers, self.most_bytes = most_answers, most_bytes
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []
        self._arrival, self._is_stopping = threading.Event(), False
        lists = [x for x in runner.model.modules() if isinstance(x, torch.nn.ModuleList)]
        self._layers = [layer for layers in lists for layer in layers]
        self._thread = threading.Thread(target=self._work, name="vlmprune-scheduler", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopping = True
        self._arrival.set()
        self._thread.join()

    def submit(self, job: Job) -> None:
        if len(job.drafters) > 1 and self._first_bytes(job) > self.most_bytes:
            raise InputError(f"the caches of {len(job.drafters)} answers do not fit in memory: lower n")
        self.waiting.append(job)
        self._arrival.set()

    def _work(self) -> None:
        while not self._is_stopping:
            self._arrival.clear()
            if self.waiting or self.running:
                self.advance()
            elif not self._arrival.wait(IDLE_SECONDS if self.auditor.waiting else None):
                self._audit()

    def advance(self) -> None:
        """Run at most one prompt and one decode step, so that neither kind of work starves the other."""
        for job in [x for x in (*self.running, *self.waiting.copy()) if x.is_cancelled]:
            self._end(job)
        if self.waiting and self._has_room_for(job := self.waiting[0]):
            self.running.append(self.waiting.popleft())
            with self._failing([job]), self._interruptible(lambda: job.is_cancelled):
                self.runner.start(job)
                self.metrics.first_token.observe(time.monotonic() - job.arrival)
                self.auditor.choose(job)
                job.inputs = None
                self._settle(job)
        if jobs := [job for job in self.running if self._reserve(job)]:
            with self._failing(jobs):
                answers = [x for job in jobs for x in job.continuations if not x.has_ended]
                for first in range(0, len(answers), self.most_answers):  # one job's `n` may exceed it
                    batch = answers[first : first + self.most_answers]
                    self.metrics.batch_size.observe(len(batch))
                    self.runner.batcher.step(batch)
                for job in jobs:
                    self._settle(job)

    def _first_bytes(self, job: Job) -> int:
        tokens = job.prompt_tokens + min(job.limit, RESERVED_TOKENS)
        return len(job.drafters) * tokens * self.runner.bytes_per_token

    def _has_room_for(self, job: Job) -> bool:
        answers = sum(not x.has_ended for own in self.running for x in own.continuations) + len(job.drafters)
        size = self._first_bytes(job) + sum(x.reserved_bytes for x in self.running)
        is_paused = any(self._length(x) >= x.reserved_until > 0 for x in self.running)
        return not self.running or (
            answers <= self.most_answers and size <= self.most_bytes and not is_paused
        )

    @staticmethod
    def _length(job: Job) -> int:
        return max(len(x.answer) for x in job.continuations)

    def _reserve(self, job: Job) -> bool:
        """Whether the job has memory for its next tokens. A pruned cache counts at its real size."""
        if (length := self._length(job)) < job.reserved_until:
            return True
        ahead = min(job.limit - length, RESERVED_TOKENS)
        size = sum(x.cache.nbytes() + ahead * self.runner.bytes_per_token for x in job.continuations)
        others = sum(x.reserved_bytes for x in self.running if x is not job)
        if size + others > self.most_bytes and job.reserved_until and job is not self.running[0]:
            return False
        job.reserved_bytes, job.reserved_until = size, length + ahead
        return True

    def _settle(self, job: Job) -> None:
        """Pass on what the job has gained, and end it if its answers have."""
        job.error = next((x.error for x in job.choices if x.error), None)
        if job.error is not None:
            self._end(job)
        elif all(x.has_ended for x in job.continuations):
            self.runner.finish(job)
            self.auditor.offer(job)
            self.metrics.count(job)
            self._end(job)
        else:
            job.notify(job)

    def _end(self, job: Job) -> None:
        (self.running if job in self.running else self.waiting).remove(job)
        job.inputs, job.audit_inputs, job.continuations, job.is_done = None, None, [], True
        job.notify(job)

    @contextmanager
    def _failing(self, jobs: list[Job]) -> Iterator[None]:
        """An error ends these jobs, and the server goes on."""
        try:
            yield
        except Exception as error:
            # A new exception, because the traceback would keep the failed pass's tensors alive.
            failure: Exception = RuntimeError("the model failed, and the server's log has the cause")
            if isinstance(error, VLMPruneError):
                failure = InputError(str(error))
            elif is_out_of_memory(error):
                failure = Overloaded(OUT_OF_MEMORY)
            elif not isinstance(error, _Interrupted):
                LOG.exception("Request %s failed", ", ".join(job.name for job in jobs))
            for job in (x for x in jobs if not x.is_done):
                job.error = failure
                self._end(job)

    @contextmanager
    def _interruptible(self, is_unwanted: Callable[[], bool]) -> Iterator[None]:
        """A prompt can take many seconds, so each layer of the encoder and the decoder checks first."""

        def check(*_: Any) -> None:
            if self._is_stopping or is_unwanted():
                raise _Interrupted

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_pre_hook(check))
            yield

    def _audit(self) -> None:
        """An audit that a request interrupts starts again when the server is next idle."""
        while self.auditor.waiting:
            job = self.auditor.next_job(self.runner.batcher)
            try:
                with self._interruptible(self._arrival.is_set):
                    self.runner.start(job, is_audit=True)
                    while not job.continuations[0].has_ended:
                        self.runner.batcher.step(job.continuations)
                job.error = job.choices[0].error
            except _Interrupted:
                return
            except Exception as error:  # such as a lack of memory, which must not end the audits
                job.error = error
            self.auditor.record(job)
