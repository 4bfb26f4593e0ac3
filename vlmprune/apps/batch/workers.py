"""Several processes on one job. The first alone writes, so only it needs to reach the file of answers."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from vlmprune.apps.batch.answers_file import NOT_COMPARED
from vlmprune.errors import VLMPruneError, first_line
from vlmprune.io.loading.processes import PATIENCE


class Workers:
    """The processes that share one job, as one of them sees them."""

    def __init__(self, state: Any) -> None:
        """`state` is accelerate's, or None if there is only one process."""
        self.rank: int = 0 if state is None else state.process_index
        self.size: int = 1 if state is None else state.num_processes
        self._state = state
        # Only text is sent, and NCCL would hold up a GPU while it waits.
        self._group: Any = dist.new_group(backend="gloo", timeout=PATIENCE) if self.size > 1 else None

    def share(self, chunks: Sequence[Any], settings: Any) -> Sequence[Any]:
        """This process's part of the first one's chunks. All must have the same settings."""
        if self.size == 1:
            return chunks
        parts = [(chunks[rank :: self.size], settings) for rank in range(self.size)]
        received: list[Any] = [None]
        with _reporting_a_stopped_worker():
            dist.scatter_object_list(received, parts if self.rank == 0 else None, src=0, group=self._group)
        own, agreed = received[0]
        if differing := [
            name for name in agreed if name not in NOT_COMPARED and agreed[name] != settings[name]
        ]:
            raise VLMPruneError(f"process {self.rank} differs from the first in its {', '.join(differing)}")
        return list(own)

    @contextmanager
    def delivering(self, write: Callable[[Any], None]) -> Iterator[Callable[[Any], None]]:
        """Gives a function that hands a result to the first process's `write`. That one ends last."""
        if self.rank:
            yield self._send
            self._send(None)
        else:
            lock, errors = threading.Lock(), list[Exception]()

            def write_in_turn(result: Any) -> None:
                with lock:
                    write(result)
                if errors:
                    raise errors[0]

            def collect(rank: int) -> None:
                try:
                    while (result := self._receive(rank)) is not None:
                        write_in_turn(result)
                except Exception as error:  # raised by the main thread
                    errors.append(error)

            threads = [threading.Thread(target=collect, args=(x,), daemon=True) for x in range(1, self.size)]
            for thread in threads:
                thread.start()
            yield write_in_turn
            for thread in threads:
                thread.join()
            if errors:
                raise errors[0]
        if self._state is not None:
            with _reporting_a_stopped_worker():
                dist.barrier(self._group)
            self._state.destroy_process_group()

    def _send(self, result: Any) -> None:
        with _reporting_a_stopped_worker():
            dist.send_object_list([result], dst=0, group=self._group)

    def _receive(self, rank: int) -> Any:
        received: list[Any] = [None]
        with _reporting_a_stopped_worker():
            dist.recv_object_list(received, src=rank, group=self._group)
        return received[0]


@contextmanager
def _reporting_a_stopped_worker() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise VLMPruneError(
            f"another process has stopped; run again to resume: {first_line(error)}"
        ) from None
