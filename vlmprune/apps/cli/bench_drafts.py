"""`vlmprune bench --drafts`"""

import argparse
import json
import time
from collections.abc import Iterator
from functools import partial
from typing import Any

from tqdm import tqdm

from vlmprune.apps.batch.pages import Page, list_pages, open_each
from vlmprune.apps.bench.drafts import (
    DraftRequest,
    Prediction,
    drafts_table,
    measure_drafts,
    summarise_drafts,
)
from vlmprune.apps.cli.output import printable, table
from vlmprune.apps.cli.request import ChosenModel
from vlmprune.errors import InputError
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import Turn, chat_inputs, placed
from vlmprune.io.folders import list_files
from vlmprune.io.images import SAMPLE_IMAGE
from vlmprune.io.loading.devices import describe_machine
from vlmprune.io.ocr import OCR, check_ocr
from vlmprune.io.stopping import Stopping
from vlmprune.io.video import DEFAULT_FRAMES, Video
from vlmprune.measure.runner import Runner

SHAPE_TOKENS = 128  # random weights never end an answer


def on_shape(arguments: argparse.Namespace, model: Any, inputs: Any) -> None:
    settings = {"max_new_tokens": arguments.max_new_tokens or SHAPE_TOKENS, "eos_token_id": None}
    runner, request = Runner(model), DraftRequest(arguments.shape, inputs, settings.copy)
    runner.warm_up(inputs)
    _show(arguments, model, [measure_drafts(runner, request, True) for _ in range(arguments.rounds)])


def on_files(arguments: argparse.Namespace) -> None:
    if arguments.ocr:
        check_ocr()
    pages = list_pages(list_files(arguments.images or [str(SAMPLE_IMAGE)]), arguments.pages)
    chosen = ChosenModel(arguments)
    model, processor = chosen.load(), chosen.checkpoint.processor
    runner, results = Runner(model, processor), []
    requests = _requests(arguments, chosen, model, pages)
    for request in tqdm(requests, total=-(-len(pages) // arguments.batch), leave=False, disable=None):
        runner.warm_up(request.inputs)
        results.append(measure_drafts(runner, request, arguments.controls or not request.predictions))
    _show(arguments, model, results)


def _requests(
    arguments: argparse.Namespace, chosen: ChosenModel, model: Any, pages: list[Page]
) -> Iterator[DraftRequest]:
    checkpoint, ocr = chosen.checkpoint, OCR() if arguments.ocr else None
    decoder, prompt = Decoder(checkpoint.processor, model.generation_config), chosen.prompt(arguments.prompt)
    for start in range(0, len(pages), arguments.batch):
        own, visuals, texts = pages[start : start + arguments.batch], [], []
        for visual, text in open_each(own, arguments.frames or DEFAULT_FRAMES, arguments.dpi):
            if isinstance(visual, str):
                raise InputError(visual)
            visuals.append(visual)
            texts.append(text)
        predictions = {"text layer": Prediction(texts)} if any(texts) else {}
        if ocr is not None:
            began = time.perf_counter()
            read = [None if isinstance(x, Video) else ocr.read(x) for x in visuals]
            predictions["ocr"] = Prediction(read, time.perf_counter() - began)
        chats = [(Turn("user", (visual, prompt)),) for visual in visuals]
        inputs = placed(
            chat_inputs(checkpoint.processor, checkpoint.config, chats), model.device, model.dtype
        )
        stopping = partial(Stopping, decoder, checkpoint.config, inputs, arguments.max_new_tokens)
        name = f"{own[0].file}, page {own[0].number}"
        yield DraftRequest(name, inputs, lambda: stopping().settings(), predictions)  # noqa: B023


def _show(arguments: argparse.Namespace, model: Any, requests: list[dict[str, Any]]) -> None:
    summary, machine = summarise_drafts(requests), describe_machine(model.device, model.dtype)
    name = arguments.shape or arguments.model
    if arguments.json:
        results = {"model": name, "environment": machine, "drafts": summary, "requests": requests}
        print(json.dumps({"version": 1, **results}))
        return
    tokens = sum(len(x["answer_ids"]) for x in requests)
    head = f"{name}; {tokens:,} tokens of answers, in batches of {arguments.batch}"
    setup = ", ".join(f"{key} {value}" for key, value in machine.items())
    print(printable(f"{head}\n{setup}\n\n{table(drafts_table(summary))}"))
