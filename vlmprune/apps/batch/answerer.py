"""Answering a batch, in smaller ones if it fails."""

from typing import Any

from vlmprune.apps.batch.generation import Generator
from vlmprune.apps.batch.loader import Batch, Opened
from vlmprune.apps.batch.pages import explained
from vlmprune.errors import InputError, first_line, warn
from vlmprune.io.chat import placed
from vlmprune.io.loading.devices import is_out_of_memory


class Answerer:
    def __init__(self, generator: Generator) -> None:
        self.generator, self.model, self.loader = generator, generator.model, generator.loader

    def answer(self, batch: Batch) -> None:
        """Give each of its pages a result."""
        pages, size = batch.pages, self.loader.size
        if len(pages) > size and not batch.shares_a_page:  # it was loaded before the size fell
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
        generate = (
            self.generator.answer_prompts if Batch(pages).shares_a_page else self.generator.answer_pages
        )
        generate(pages, inputs)
