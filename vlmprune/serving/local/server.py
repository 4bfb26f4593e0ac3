"""Assembling transformers' server around a loaded model. Only this file knows that server's insides."""

import copy
import logging
import socket
import threading
from collections.abc import Callable
from contextlib import nullcontext
from multiprocessing import Pipe
from queue import Queue
from typing import Any

import uvicorn
from starlette.exceptions import HTTPException
from transformers.cli.serving.chat_completion import ChatCompletionHandler
from transformers.cli.serving.model_manager import EngineClient, ModelManager
from transformers.cli.serving.server import build_server
from transformers.cli.serving.utils import GenerationState

from vlmprune.api import last_report, plan_of
from vlmprune.errors import VLMPruneError
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import chat_inputs, placed
from vlmprune.io.loading import Checkpoint
from vlmprune.io.stopping import Stopping
from vlmprune.report import Report
from vlmprune.serving.local.auditor import Auditor
from vlmprune.serving.local.media import Media
from vlmprune.serving.local.messages import check_settings, read_chat
from vlmprune.serving.local.refusals import BodyLimit, on_error

# The others load models, reset the server, or open media in their own way.
ROUTES = ("/v1/chat/completions", "/v1/models", "/health", "/audit")
MOST_CONNECTIONS = 256
USAGE = "plan image_tokens_in image_tokens_out image_tokens_layer_average flop_ratio"
USAGE += " cache_bytes stock_cache_bytes"


class _Served:
    """Stands for the model in the server's engine, and for its loader."""

    def __init__(self, model: Any, checkpoint: Checkpoint, audit: float) -> None:
        self.model, self.checkpoint = model, checkpoint
        self.device, self.config = model.device, model.config
        self.decoder = Decoder(checkpoint.processor, model.generation_config)
        self.auditor = Auditor(model, self.decoder, audit) if audit else None

    def load_config(self, name: str) -> tuple[Any, Any]:
        return self.checkpoint.config, self.model.generation_config

    def load_processor(self, name: str) -> Any:
        return self.checkpoint.processor

    def generate(
        self, on_report: Callable[[Report], None], stopping: Stopping, name: str, **arguments: Any
    ) -> Any:
        cancellations = arguments.get("stopping_criteria", ())
        arguments["stopping_criteria"] = [*cancellations, stopping]
        arguments |= {"tokenizer": self.checkpoint.processor.tokenizer, "return_dict_in_generate": False}
        try:
            with nullcontext() if self.auditor is None else self.auditor.serving():
                sequences = self.model.generate(**arguments)
        except VLMPruneError as error:  # the server answers a ValueError with status 400
            raise ValueError(str(error)) from None
        if plan_of(self.model) is not None:
            on_report(last_report(self.model))
        if self.auditor is not None and not any(x(sequences, None).any() for x in cancellations):
            self.auditor.offer(name, arguments, sequences[0, arguments["input_ids"].shape[1] :].tolist())
        return sequences


class _Chat(ChatCompletionHandler):
    served: _Served
    media: Media
    report: Report | None = None
    stopping: Stopping
    request_id: str

    async def handle_request(self, body: dict[str, Any], request_id: str) -> Any:
        check_settings(body)
        # A handler for each request, to hold its report.
        own = copy.copy(self)
        own.request_id = request_id
        return await ChatCompletionHandler.handle_request(own, {"messages": None, **body}, request_id)

    def render_messages(self, engine: Any, messages: Any, body: dict[str, Any]) -> Any:
        checkpoint, model = self.served.checkpoint, self.served.model
        inputs = chat_inputs(checkpoint.processor, checkpoint.config, [read_chat(messages, self.media)])
        self.stopping = Stopping(self.served.decoder, checkpoint.config, inputs, None)
        return placed(inputs, model.device, model.dtype)

    def _build_generation_kwargs(self, body: dict[str, Any], model_generation_config: Any) -> dict[str, Any]:
        settings = super()._build_generation_kwargs(body, model_generation_config)
        if body.get("temperature"):  # it would be ignored on a model that ships as greedy
            settings["do_sample"] = True
        room = self.stopping.settings()["max_new_tokens"]
        asked = body.get("max_completion_tokens") or body.get("max_tokens") or room
        own = {"max_new_tokens": min(asked, room), "stopping": self.stopping, "name": self.request_id}
        return {**settings, **own, "on_report": lambda report: setattr(self, "report", report)}

    def _get_finish_reason(self, *args: Any, **kwargs: Any) -> Any:
        return "length" if self.stopping.has_cut else super()._get_finish_reason(*args, **kwargs)

    def _with_pruning(self, usage: Any) -> Any:
        if usage is not None and (report := self.report) is not None:
            notes = [*filter(None, [report.reason]), *report.notes]
            usage.pruning = {name: getattr(report, name) for name in USAGE.split()} | {"notes": notes}
        return usage

    def _build_completion(self, *args: Any, usage: Any = None, **kwargs: Any) -> Any:
        return super()._build_completion(*args, **{**kwargs, "usage": self._with_pruning(usage)})

    def _build_chunk_sse(self, *args: Any, usage: Any = None, **kwargs: Any) -> Any:
        return super()._build_chunk_sse(*args, **{**kwargs, "usage": self._with_pruning(usage)})


def build_app(model: Any, checkpoint: Checkpoint, name: str, media: Media, audit: float) -> Any:
    """The engine runs in a thread, as a process of its own would have to load the model again."""
    served, state, requests, results = (
        _Served(model, checkpoint, audit),
        GenerationState(),
        Queue[Any](),
        Queue[Any](),
    )
    reader, writer = Pipe(duplex=False)

    def load(on_progress: object) -> tuple[Any, Any]:
        return served, checkpoint.processor

    arguments = load, state, requests, [results], writer, False, logging.WARNING
    threading.Thread(target=EngineClient.run_engine, args=arguments, daemon=True).start()
    if (failure := reader.recv()) is not None:
        raise VLMPruneError(f"the server's engine did not start: {failure}")
    loader: Any = served
    manager = ModelManager(loader, state, force_model=name, engine_connection=(requests, results, 0))
    chat = _Chat(manager, state)
    chat.served, chat.media = served, media
    unused: Any = None
    app = build_server(manager, chat, unused, unused, unused, unused)
    if served.auditor is not None:
        app.add_api_route("/audit", served.auditor.summary)
    app.router.routes[:] = [route for route in app.router.routes if getattr(route, "path", None) in ROUTES]
    for kind in (ValueError, HTTPException):
        app.add_exception_handler(kind, on_error)
    app.add_middleware(BodyLimit, most_bytes=media.most_bytes)
    return app


def run(app: Any, listening: socket.socket) -> None:
    uvicorn.Server(uvicorn.Config(app, limit_concurrency=MOST_CONNECTIONS, log_level="info")).run([listening])
