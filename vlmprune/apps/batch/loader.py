"""Opening pages and making the model's inputs, in threads, while the model works on earlier ones."""

import copy
import threading
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from PIL import Image

from vlmprune.apps.batch.job import Job
from vlmprune.apps.batch.pages import Page, content_digest, open_each
from vlmprune.errors import InputError, collecting_warnings, first_line, warn
from vlmprune.io.chat import Chat, Turn, chat_inputs, with_other_ending
from vlmprune.io.loading import Checkpoint
from vlmprune.io.ocr import OCR
from vlmprune.io.video import Video
from vlmprune.measure.blank import is_blank


@dataclass(eq=False)
class Opened:
    page: Page
    visual: Image.Image | Video | None = None
    layer: str | None = None  # a PDF's own text
    text: str | None = None  # what the answer is expected to resemble: that, or else what OCR has read
    is_blank: bool = False
    sha256: str = ""
    warnings: list[str] = field(default_factory=list)
    tokens: Sequence[int] = ()  # of its answer
    result: dict[str, Any] = field(default_factory=dict)  # its answer or its error, once it has one


@dataclass
class Batch:
    pages: list[Opened]
    inputs: Any = None  # None if the processor refused them together, or has yet to run

    @property
    def shares_a_page(self) -> bool:
        """Whether these are several prompts about one page. Its `inputs` are then for the first alone."""
        return len(self.pages) > 1 and self.pages[0].visual is self.pages[-1].visual


Chunk = tuple[list[Opened], list[Batch]]
"""Some pages, and the batches of those that opened."""


class Loader:
    def __init__(self, checkpoint: Checkpoint, job: Job) -> None:
        self.checkpoint, self.job, self.ocr = checkpoint, job, OCR() if job.uses_ocr else None
        self.size = job.batch_size  # it falls when memory runs out
        self._own = threading.local()

    def ahead(self, chunks: Sequence[Sequence[Page]], threads: int) -> Generator[Chunk, None, None]:
        """In order. Only `threads` chunks wait in memory."""
        # A tokenizer may not be set to pad while another thread uses it, so each has a copy.
        copies = [copy.deepcopy(self.checkpoint.processor) for _ in range(threads)]
        cores = torch.get_num_threads()

        def start() -> None:
            self._own.processor = copies.pop()
            torch.set_num_threads(1)  # for this thread; a second team of threads would hold up the model's

        pool = ThreadPoolExecutor(threads, "vlmprune-loader", start)
        waiting: deque[Future[Chunk]] = deque()
        try:
            for chunk in chunks:
                waiting.append(pool.submit(self._load, chunk))
                if len(waiting) > threads:
                    yield waiting.popleft().result()
            while waiting:
                yield waiting.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
            torch.set_num_threads(cores)  # or threads that start later would get one too

    def inputs(self, pages: Sequence[Opened]) -> Any:
        chats = [_chat(x) for x in (pages[:1] if Batch(list(pages)).shares_a_page else pages)]
        processor = getattr(self._own, "processor", self.checkpoint.processor)
        return chat_inputs(processor, self.checkpoint.config, chats)

    def inputs_like(self, inputs: Any, first: Opened, other: Opened) -> Any:
        """The inputs for another prompt about the page that `first` and its `inputs` show."""
        checkpoint = self.checkpoint
        return with_other_ending(checkpoint.processor, checkpoint.config, inputs, _chat(first), _chat(other))

    def _load(self, chunk: Sequence[Page]) -> Chunk:
        pages = [Opened(page) for page in chunk]
        has_prompts = len(self.job.prompts) > 1
        alike: dict[object, list[Opened]] = {}
        visuals = iter(open_each(chunk, self.job.frames, self.job.dpi))
        for opened in pages:
            with collecting_warnings() as opened.warnings:
                visual, opened.layer = next(visuals)
            for message in opened.warnings:  # a warning is shown, and also goes into the page's line
                warn(message)
            try:
                if opened.page.error is None:
                    opened.sha256 = content_digest(opened.page.file)
                if isinstance(visual, str):
                    raise InputError(visual)
                opened.visual = visual
                own = alike.setdefault(id(visual) if has_prompts else _shape(visual), [])
                if own and own[0].visual is visual:  # another prompt about the same page
                    opened.text, opened.is_blank = own[0].text, own[0].is_blank
                elif not isinstance(visual, Video):
                    opened.text, opened.is_blank = opened.layer or self._read(visual), is_blank(visual)
                own.append(opened)
            except InputError as error:
                opened.result = {"error": str(error)}
        size = len(chunk) if has_prompts else self.size
        groups = [group[i : i + size] for group in alike.values() for i in range(0, len(group), size)]
        return pages, [self._batch(group) for group in groups]

    def _read(self, image: Image.Image) -> str | None:
        try:
            return None if self.ocr is None else self.ocr.read(image)
        except Exception as error:  # the page is only answered more slowly
            warn(f"OCR failed on a page, which is answered without a prediction: {first_line(error)}")
            return None

    def _batch(self, pages: list[Opened]) -> Batch:
        try:
            return Batch(pages, self.inputs(pages))
        except Exception:  # it is raised again when the pages are tried in smaller batches, and named there
            return Batch(pages)


def _chat(opened: Opened) -> Chat:
    assert opened.visual is not None
    return (Turn("user", (opened.visual, opened.page.prompt)),)


def _shape(visual: Image.Image | Video) -> object:
    """In one batch, a shorter or smaller video would be padded, and answered differently than alone."""
    return (len(visual.frames), visual.frames[0].size) if isinstance(visual, Video) else None
