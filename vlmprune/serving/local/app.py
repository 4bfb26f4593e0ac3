"""The HTTP routes, and the way of a chat request from its body to its response."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from vlmprune.errors import VLMPruneError
from vlmprune.io.loading.devices import is_out_of_memory
from vlmprune.serving.local.connections import Admission
from vlmprune.serving.local.job import Delta, Job
from vlmprune.serving.local.prepare import Preparer
from vlmprune.serving.local.responses import Reply, error_body, event
from vlmprune.serving.local.scheduler import LOG, OUT_OF_MEMORY, Overloaded, Scheduler

# The requests whose images may be decoded while they wait. The others wait as files, which are far smaller.
DECODED_AHEAD = 2
CHECKING_THREADS = 8
RETRY_SECONDS = 2
DISCONNECTED = 499


class Completions:
    """The ASGI app of `/v1/chat/completions`."""

    def __init__(self, preparer: Preparer, scheduler: Scheduler, admission: Admission) -> None:
        self.preparer, self.scheduler, self.admission = preparer, scheduler, admission
        self._decoding = asyncio.Semaphore(DECODED_AHEAD)
        self._checkers = ThreadPoolExecutor(CHECKING_THREADS, "vlmprune-check")
        self._decoders = ThreadPoolExecutor(DECODED_AHEAD + 1, "vlmprune-decode")  # one is left for text

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        request, status = Request(scope, receive), 200
        try:
            async with self.admission.receiving(request) as body:
                await _until_disconnect(request, self._answer(request, body, send))
        except ClientDisconnect:
            status = DISCONNECTED
        except Exception as error:
            response = await refusal(request, error)
            await response(scope, receive, send)
            status = response.status_code
        self.scheduler.metrics.requests.labels(status).inc()

    async def _answer(self, request: Request, body: bytearray, send: Any) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()
        async with AsyncExitStack() as on_exit, AsyncExitStack() as until_started:
            checked = await loop.run_in_executor(self._checkers, self.preparer.check, body)
            if checked.uploads.files:
                await until_started.enter_async_context(self._decoding)
            name, api_key = f"chatcmpl-{uuid.uuid4().hex}", request.headers.get("authorization", "")
            job = await loop.run_in_executor(self._decoders, self.preparer.job, checked, name, api_key)
            del checked
            job.notify = _notifier(loop, changed, bool(job.request.stream))
            on_exit.callback(setattr, job, "is_cancelled", True)
            self.scheduler.submit(job)
            await changed.wait()
            await until_started.aclose()
            reply, updates = (
                Reply(job, self.preparer.model_name, self.scheduler.runner.has_plan),
                _updates(job, changed),
            )
            if job.request.stream and job.error is None:
                await _stream(reply, updates, send)
            else:
                deltas = [delta async for update in updates for delta in update]
                whole = await loop.run_in_executor(self._checkers, lambda: JSONResponse(reply.whole(deltas)))
                await whole(request.scope, request.receive, send)


def _notifier(
    loop: asyncio.AbstractEventLoop, changed: asyncio.Event, streams: bool
) -> Callable[[Job], None]:
    """Waking the event loop takes time from the model, so a whole response is woken only twice."""
    has_started = False

    def notify(job: Job) -> None:
        nonlocal has_started
        if streams or job.is_done or not has_started:
            has_started = True
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

    return notify


async def _updates(job: Job, changed: asyncio.Event) -> AsyncIterator[list[Delta]]:
    seen, is_done = 0, False
    while not is_done:
        await changed.wait()
        changed.clear()
        is_done, new = job.is_done, job.deltas[seen:]  # in this order, or the last tokens could be missed
        if job.error is not None:
            raise job.error
        seen += len(new)
        yield new


async def _stream(reply: Reply, updates: AsyncIterator[list[Delta]], send: Any) -> None:
    async def write(text: str, has_more: bool = True) -> None:
        await send({"type": "http.response.body", "body": text.encode(), "more_body": has_more})

    headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    try:
        async for deltas in updates:
            await write(reply.chunks(deltas))
        ending = reply.usage_chunk()
    except Exception as error:
        ending = event(error_body(*_explained(error)))
    await write(f"{ending}data: [DONE]\n\n", has_more=False)


async def _until_disconnect(request: Request, work: Any) -> None:
    """Run the `work`, and cancel it if the client goes away. The body must have been read."""
    answering, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not answering.done():
            raise ClientDisconnect
        answering.result()
    finally:
        answering.cancel()
        leaving.cancel()
        del answering  # or its exception, whose traceback holds this frame, would wait for the collector


def _explained(error: Exception) -> tuple[str, int, str | None]:
    """The message, the status and the field at fault."""
    if isinstance(error, HTTPException):
        return error.detail, error.status_code, None
    if isinstance(error, Overloaded):
        return str(error), 503, None
    if isinstance(error, VLMPruneError):
        return str(error), 400, getattr(error, "field", None)
    if is_out_of_memory(error):
        return OUT_OF_MEMORY, 503, None
    LOG.error("A request failed", exc_info=error)
    return "the request failed, and the server's log has the cause", 500, None


async def refusal(request: Request, error: Exception) -> Response:
    message, status, field = _explained(error)
    headers = {"Retry-After": str(RETRY_SECONDS)} if status in (429, 503) else None
    return JSONResponse(error_body(message, status, field), status, headers)


def build_app(preparer: Preparer, scheduler: Scheduler, admission: Admission) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        scheduler.start()
        yield
        scheduler.stop()

    app, metrics, running = FastAPI(lifespan=lifespan, openapi_url=None), scheduler.metrics, scheduler.running
    model = {"id": preparer.model_name, "object": "model", "created": 0, "owned_by": "vlmprune"}
    metrics.gauge("queue_length", "Requests that wait", lambda: max(0, admission.requests - len(running)))
    metrics.gauge("running_requests", "Requests in the batch", lambda: len(running))
    metrics.gauge("reserved_bytes", "Memory for their caches", lambda: sum(x.reserved_bytes for x in running))
    metrics.gauge("reuse_bytes", "Memory of the work kept for reuse", lambda: scheduler.runner.reuse.nbytes)
    app.add_exception_handler(HTTPException, refusal)
    completions: Any = Completions(preparer, scheduler, admission)
    app.router.add_route("/v1/chat/completions", completions, methods=["POST"])

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        if name != preparer.model_name:
            raise HTTPException(404, f"this server is pinned to {preparer.model_name}")
        return JSONResponse(model)

    @app.get("/health")
    async def health() -> Response:
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/audit")
    async def audit() -> Response:
        return JSONResponse(scheduler.auditor.summary())

    return app
