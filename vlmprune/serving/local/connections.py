"""The limits that apply before a request is read: on the queue, on bodies, and on idle connections."""

import asyncio
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from starlette.requests import Request
from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 5  # a connection that has been without a request for one to two times this long is closed
BODY_SECONDS = 120  # for all of a body to arrive
BODIES = 16  # all the requests together may be as large as this many of the largest


class Admission:
    def __init__(self, most_requests: int, most_bytes: int) -> None:
        """`most_requests` may wait or run at once, and one body may have `most_bytes`."""
        self.most_requests, self.most_bytes = most_requests, most_bytes
        self.requests = self._bytes = 0

    @asynccontextmanager
    async def receiving(self, request: Request) -> AsyncIterator[bytearray]:
        """Gives the body. A request joins the queue only then, so a stalled client takes no place."""
        body, size = bytearray(), 0
        try:
            self._check(int(request.headers.get("content-length", 0)))
            async with asyncio.timeout(BODY_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    size, self._bytes = size + len(chunk), self._bytes + len(chunk)
                    self._check(size)
            self.requests += 1
            try:
                yield body
            finally:
                self.requests -= 1
        except TimeoutError:
            raise HTTPException(408, f"the request's body did not arrive in {BODY_SECONDS} seconds") from None
        finally:
            self._bytes -= size

    def _check(self, size: int) -> None:
        if size > self.most_bytes:
            raise HTTPException(413, f"a request may be {self.most_bytes:,} bytes at most (--max-request-mb)")
        if self.requests >= self.most_requests or self._bytes > BODIES * self.most_bytes:
            raise HTTPException(503, "the server's queue is full: try again shortly")


class _Connection(H11Protocol):
    """uvicorn times a connection out only after a response, and only if nothing at all arrives."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _close_if_idle(self, finished: object) -> None:
        """`finished` is the last request, if it had been answered by the previous check."""
        if self.cycle is finished:
            self.transport.close()
        else:
            finished = self.cycle if self.cycle.response_complete else None
            self._timer = self.loop.call_later(IDLE_SECONDS, self._close_if_idle, finished)


def run(app: Any, listening: socket.socket) -> None:
    """Until a signal. SIGTERM lets the requests that have arrived finish first."""
    uvicorn.Server(uvicorn.Config(app, http=_Connection, ws="none", log_level="info")).run([listening])
