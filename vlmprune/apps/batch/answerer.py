"""Answering a batch, in smaller ones if it fails."""

from dataclasses import asdict
from functools import partial
from typing import Any

from vlmprune.api import last_report, plan_of
from vlmprune.apps.batch.loader import Batch, Loader, Opened
from vlmprune.apps.batch.pages import explained
from vlmprune.errors import InputError, first_line, warn
from vlmprune.io.answers import Decoder
from vlmprune.io.chat import placed
from vlmprune.io.loading.devices import is_out_of_memory
from vlmprune.io.stopping import Stopping


class Answerer:
    def __init__(
        self, model: Any, loader: Loader, decoder: Decoder, max_new_tokens: int | None, stops_loops: bool
    ) -> None:
        self.model, self.loader = model, loader
        self._stopping = partial(
            Stopping,
            decoder,
            loader.checkpoint.config,
            max_new_tokens=max_new_tokens,
            stops_loops=stops_loops,
        )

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
        stopping = self._stopping(inputs)
        sequences = self.model.generate(
            **inputs, **stopping.settings(), do_sample=False, return_dict_in_generate=False
        )
        for page, answer, work in zip(pages, stopping.answers(sequences), self._work(inputs), strict=True):
            page.result = answer.to_dict() | work

    def _work(self, inputs: Any) -> list[dict[str, Any]]:
        """For each row: its image tokens before and after the plan, the encoder's work, and any notes."""
        if plan_of(self.model) is None:
            marks = {getattr(self.model.config, f"{kind}_token_id", None) for kind in ("image", "video")}
            counts = [sum(token in marks for token in row) for row in inputs["input_ids"].tolist()]
            return [{"image_tokens_in": count, "image_tokens_out": count} for count in counts]
        report = last_report(self.model)
        notes = list(report.notes)
        if report.reason:
            warn(f"the plan removed nothing from a batch: {report.reason}")
            notes.append(f"the plan removed nothing: {report.reason}")
        return [
            {
                "image_tokens_in": sum(image.tokens for image in row.images),
                "image_tokens_out": sum(len(image.kept_indices) for image in row.images),
                **({"encoder": asdict(row.encoder)} if row.encoder else {}),
                **({"notes": notes} if notes else {}),
            }
            for row in report.rows
        ]
