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


def explained(error: Exception) -> str:
    """What to tell the visitor. An unexpected error is also logged."""
    if isinstance(error, VLMPruneError):
        return str(error)
    logging.getLogger(__name__).error("a request failed", exc_info=error)
    return f"The request failed: {type(error).__name__}: {first_line(error)}"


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
        self._running: dict[Job, tuple[Any, str]] = {}

    def stop(self, visitor: Any, view: str | None = None) -> None:
        """Stop the visitor's job in one view, or their jobs in all."""
        for job, owner in self._running.copy().items():
            if owner[0] == visitor and view in (None, owner[1]):
                job.stop.set()

    def run(self, visitor: Any, view: str, work: Callable[[Job], None]) -> Iterator[Job]:
        """The job, again and again while it runs, and once more when it is over."""
        self.stop(visitor, view)
        job = Job()
        self._running[job] = visitor, view
        threading.Thread(target=self._work, args=(job, work), daemon=True).start()
        try:
            yield job
            while not job.done.wait(REFRESH_SECONDS):
                yield job
            yield job
        finally:
            job.stop.set()  # nobody is left to see it
            del self._running[job]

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
        except Exception as error:  # the page must say so, and the server live on
            job.error = explained(error)
        finally:
            job.done.set()
