"""Visitors' work on the one model: one at a time, in a thread of its own, and stoppable."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

from torch import nn

from vlmprune.errors import VLMPruneError, first_line

REFRESH_SECONDS = 0.25


class _Stopped(Exception):
    pass


class Job:
    """The worker writes `status`, and its own results; the page reads them."""

    def __init__(self) -> None:
        self.status, self.error = "Starting", ""
        self.stop, self.done = threading.Event(), threading.Event()

    def check(self, *_: object) -> None:
        if self.stop.is_set():
            raise _Stopped


class Jobs:
    def __init__(self, model: nn.Module) -> None:
        # Checked before each block of the encoder and the decoder, so a stop waits for one block at most.
        self._blocks = [block for x in model.modules() if isinstance(x, nn.ModuleList) for block in x]
        self._turn = threading.Lock()
        self._by_visitor: dict[Any, Job] = {}

    def stop(self, visitor: Any) -> None:
        if job := self._by_visitor.get(visitor):
            job.stop.set()

    def run(self, visitor: Any, work: Callable[[Job], None]) -> Iterator[Job]:
        """The job, again and again while it runs, and once more when it is over."""
        self.stop(visitor)
        job = self._by_visitor[visitor] = Job()
        threading.Thread(target=self._work, args=(job, work), daemon=True).start()
        try:
            yield job
            while not job.done.wait(REFRESH_SECONDS):
                yield job
            yield job
        finally:
            job.stop.set()  # nobody is left to see it
            if self._by_visitor.get(visitor) is job:
                del self._by_visitor[visitor]

    def _work(self, job: Job, work: Callable[[Job], None]) -> None:
        try:
            with ExitStack() as held:
                while not self._turn.acquire(timeout=REFRESH_SECONDS):
                    job.status = "Waiting for the model, which is busy with another request"
                    job.check()
                held.callback(self._turn.release)
                job.check()
                for block in self._blocks:
                    held.enter_context(block.register_forward_pre_hook(job.check))
                work(job)
            job.status = "Done"
        except _Stopped:
            job.status = "Stopped"
        except VLMPruneError as error:
            job.error = str(error)
        except Exception as error:  # the page must say so, and the server live on
            logging.getLogger(__name__).exception("a request failed")
            job.error = f"The request failed: {type(error).__name__}: {first_line(error)}"
        finally:
            job.done.set()
