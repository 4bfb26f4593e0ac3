"""What happens when a visitor presses a button. Each view yields the page's parts as they change."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from PIL import Image

from vlmprune.demo import markup
from vlmprune.demo.jobs import Job, Jobs
from vlmprune.demo.studio import Asked, Column, Studio
from vlmprune.errors import InputError
from vlmprune.inspection import Inspection
from vlmprune.io.images import open_picture
from vlmprune.methods import METHODS

MAX_IMAGES, MAX_QUESTION = 8, 4000


@dataclass(frozen=True)
class Form:
    visitor: Any
    paths: Sequence[str]
    question: str
    k: int
    max_new_tokens: int

    def images(self) -> list[Image.Image]:
        """Once all of the form is found to be in order."""
        if not self.paths:
            raise InputError("add an image, or pick an example")
        if len(self.paths) > MAX_IMAGES:
            raise InputError(f"there are {len(self.paths)} images, and the limit is {MAX_IMAGES}")
        if not self.question.strip():
            raise InputError("the question is empty")
        if len(self.question) > MAX_QUESTION:
            raise InputError(
                f"the question has {len(self.question):,} characters, and the limit is {MAX_QUESTION:,}"
            )
        return [_opened(path) for path in self.paths]

    def column(self, title: str, method: str, percent: int) -> Column:
        plan: dict[str, Any] = {"method": method}
        for name in method.split("+"):
            plan |= {"k": self.k} if name == "fastv" else {}
            plan[METHODS[name].sized_by] = percent / 100
        return Column(title, plan, percent / 100)


def _opened(path: str) -> Image.Image:
    try:
        return open_picture(path)
    except InputError as error:  # the server's folders are no business of a visitor's
        raise InputError(
            f"this upload cannot be used: {str(error).replace(path, os.path.basename(path))}"
        ) from None


class Views:
    def __init__(self, studio: Studio) -> None:
        self.studio, self.jobs = studio, Jobs(studio.model)

    def _run(self, form: Form, work: Callable[[Job, Asked], None]) -> Iterator[Job]:
        def whole(job: Job) -> None:
            work(job, self.studio.ask(form.images(), form.question, job))

        return self.jobs.run(form.visitor, whole)

    def budgets(self, form: Form, method: str, percents: Sequence[int]) -> Iterator[tuple[str, ...]]:
        columns = [form.column(f"{method} at {x}%", method, x) for x in sorted(set(percents), reverse=True)]
        return self._compare(form, columns, "budget", markup.Sheet.cost_chart)

    def methods(self, form: Form, methods: Sequence[str], percent: int) -> Iterator[tuple[str, ...]]:
        columns = [form.column(method, method, percent) for method in dict.fromkeys(methods)]
        return self._compare(form, columns, "method", markup.Sheet.split_charts)

    def _compare(
        self, form: Form, pruned: list[Column], varied: str, chart: Callable[[markup.Sheet], str]
    ) -> Iterator[tuple[str, ...]]:
        """The status, the columns, the chart, and the code."""
        sheet = markup.Sheet([Column("Unpruned"), *pruned])

        def work(job: Job, asked: Asked) -> None:
            for number, column in enumerate(sheet.columns, 1):
                job.status = f"Answering {number} of {len(sheet.columns)}: {column.title}"
                self.studio.answer(asked, column, form.max_new_tokens)

        if not pruned:
            yield markup.problem(f"tick at least one {varied}"), "", "", ""
            return
        code = "\n".join(map(markup.prune_line, pruned))
        for job in self._run(form, work):
            is_over = job.done.is_set()
            if job.error and sheet.columns[0].measures is None:
                yield markup.status(job), "", "", ""
            else:  # a chart waits for the end, as drawing it would disturb the times
                yield markup.status(job), sheet.cards(), chart(sheet) if is_over else "", code

    def inspect(self, form: Form, percent: int) -> Iterator[tuple[str, tuple[Inspection, Asked] | None]]:
        found: list[tuple[Inspection, Asked]] = []

        def work(job: Job, asked: Asked) -> None:
            job.status = "Following the model's attention"
            found.append((self.studio.inspect(asked, percent / 100, form.max_new_tokens), asked))

        for job in self._run(form, work):
            yield markup.status(job), found[0] if found else None

    def attention(self, inspection: Inspection, shown: list[Image.Image], layer: int) -> str:
        heat = inspection.attention_map(shown, self.studio.checkpoint.processor, layer)
        return markup.charts([markup.img_tag(heat, f"Attention over the image in layer {layer}")])
