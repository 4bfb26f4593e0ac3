"""What happens when a visitor presses a button. Each view yields the page's parts as they change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from PIL import Image

from vlmprune.apps.demo import markup
from vlmprune.apps.demo.form import Form, in_range, share_of
from vlmprune.apps.demo.jobs import Job, Jobs
from vlmprune.apps.demo.menu import Menu
from vlmprune.apps.demo.sheet import Sheet
from vlmprune.apps.demo.studio import Asked, Column, Studio
from vlmprune.apps.demo.uploads import Uploads
from vlmprune.apps.inspection import Inspection, nearest_with_attention
from vlmprune.errors import InputError


@dataclass(frozen=True)
class Found:
    """What the attention map of any layer is drawn from."""

    inspection: Inspection
    shown: list[Image.Image]


class Parts(NamedTuple):
    """A status that comes alone leaves the earlier results on the page."""

    status: str
    results: str = ""
    details: str = ""
    found: Found | None = None


class Views:
    def __init__(self, studio: Studio, uploads: Uploads) -> None:
        self.studio, self.uploads = studio, uploads
        self.jobs, self.menu = Jobs(studio.model), Menu(studio.checkpoint)

    def budgets(self, form: Form, method: str, percents: Sequence[int]) -> Iterator[Parts]:
        columns = self.menu.at_budgets(method, percents, form.k)
        return self._compare(form, "budgets", columns, Sheet.cost_chart)

    def methods(self, form: Form, methods: Sequence[str], percent: int) -> Iterator[Parts]:
        columns = self.menu.at_one_budget(methods, percent, form.k)
        return self._compare(form, "methods", columns, Sheet.split_charts)

    def inspect(self, form: Form, percent: int) -> Iterator[Parts]:
        found: list[Found] = []
        budget = share_of(percent)

        def work(job: Job, asked: Asked) -> None:
            job.status = "Following the model's attention"
            found.append(Found(self.studio.inspect(asked, budget, form.max_new_tokens), asked.shown))

        for job in self._run(form, "inspect", work):
            if not (job.done.is_set() and found):
                yield Parts(markup.status(job))
                continue
            plots = [
                markup.img_tag(
                    found[0].inspection.plot_image_share(), "Attention that the image gets, by layer"
                ),
                markup.img_tag(found[0].inspection.plot_hit_rate(), "SnapKV's hit rate, by layer"),
            ]
            yield Parts(markup.status(job), details=markup.charts(plots), found=found[0])

    def attention(self, found: Found | None, layer: Any) -> str:
        try:
            layer = in_range("the layer", layer, 0, self.studio.layers - 1)
        except InputError as error:
            return markup.problem(str(error))
        if found is None:
            return ""
        layer = nearest_with_attention(found.inspection, layer)
        heat = found.inspection.attention_map(found.shown, self.studio.checkpoint.processor, layer)
        return markup.attention_figure(heat, layer, found.inspection.image_share[layer] or 0)

    def _run(self, form: Form, view: str, work: Callable[[Job, Asked], None]) -> Iterator[Job]:
        def whole(job: Job) -> None:
            images = self.uploads.open(form.pages, self.studio.checkpoint)
            work(job, self.studio.ask(images, form.question, job))

        return self.jobs.run(form.visitor, view, whole)

    def _compare(
        self, form: Form, view: str, pruned: list[Column], chart: Callable[[Sheet], str]
    ) -> Iterator[Parts]:
        sheet = Sheet([Column("Unpruned", size="unpruned"), *pruned])
        for job in self._run(
            form, view, lambda _, x: self.studio.compare(x, sheet.columns, form.max_new_tokens)
        ):
            if not sheet.columns[0].has_begun:
                yield Parts(markup.status(job))
            elif not job.done.is_set():  # a chart waits for the end, as drawing it would disturb the times
                yield Parts(markup.status(job), sheet.cards())
            else:
                cards = sheet.cards("failed" if job.error else "stopped")
                yield Parts(
                    markup.status(job), cards, f'<div class="vp-details">{chart(sheet)}{sheet.code()}</div>'
                )
