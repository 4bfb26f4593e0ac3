"""Answering a batch, in smaller ones if it fails."""

from typing import Any

import torch

from vlmprune.api import last_report
from vlmprune.batch.loader import Batch, Loader, Opened
from vlmprune.batch.pages import explained
from vlmprune.errors import InputError, first_line, warn
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import placed
from vlmprune.io.loading.devices import is_out_of_memory


class Answerer:
    def __init__(
        self, model: Any, is_pruned: bool, loader: Loader, decoder: Decoder, max_new_tokens: int
    ) -> None:
        self.model, self.is_pruned, self.loader, self.decoder = model, is_pruned, loader, decoder
        self.settings = {
            "max_new_tokens": max_new_tokens,
            "do_sample": False,
            "return_dict_in_generate": False,
        }

    def answer(self, batch: Batch) -> None:
        """Give each of its pages a result."""
        pages, size = batch.pages, self.loader.size
        if len(pages) > size:  # it was loaded before the size fell
            batch.inputs = None
            for start in range(0, len(pages), size):
                self.answer(Batch(pages[start : start + size]))
            return
        problem, lacks_memory = self._attempt(batch)
        if problem is None:
            return
        if len(pages) == 1:
            pages[0].result = {"error": problem}
            return
        half = (len(pages) + 1) // 2
        self.answer(Batch(pages[:half]))
        self.answer(Batch(pages[half:]))
        # If a page failed even alone, that page was at fault, and not the size.
        if lacks_memory and half < self.loader.size and not any("error" in page.result for page in pages):
            self.loader.size = half
            warn(f"out of memory with {len(pages)} pages at once: going on with {half}")

    def _attempt(self, batch: Batch) -> tuple[str | None, bool]:
        """What went wrong, as text: an exception would keep the failed batch's tensors alive."""
        inputs, batch.inputs = batch.inputs, None
        try:
            inputs = self.loader.inputs(batch.pages) if inputs is None else inputs
        except Exception as error:  # the processor's, on these pages
            return explained(error), is_out_of_memory(error)
        try:
            self._generate(batch.pages, placed(inputs, self.model.device, self.model.dtype))
        except InputError as error:
            return str(error), False
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            return f"it does not fit in memory, even alone: {first_line(error)}", True
        return None, False

    def _generate(self, pages: list[Opened], inputs: Any) -> None:
        with torch.no_grad():
            answers = self.model.generate(**inputs, **self.settings)[
                :, inputs["input_ids"].shape[1] :
            ].tolist()
        for page, tokens in zip(pages, answers, strict=True):
            page.result = {
                "answer": self.decoder.text(tokens),
                "truncated": self.decoder.was_cut(tokens),
                "answer_tokens": self.decoder.length(tokens),
            }
        if not self.is_pruned:
            return
        report = last_report(self.model)
        if report.reason:
            warn(f"the plan removed nothing from a batch: {report.reason}")
        for page, row in zip(pages, report.rows, strict=True):
            page.result["image_tokens_in"] = sum(image.tokens for image in row.images)
            page.result["image_tokens_out"] = sum(len(image.kept_indices) for image in row.images)
