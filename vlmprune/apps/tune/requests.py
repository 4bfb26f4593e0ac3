"""Putting the rows of a user's files to the model."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.requests import user_turn
from vlmprune.apps.evaluate.tasks.metrics import METRICS, instructed
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import by_image
from vlmprune.io.chat import Chat
from vlmprune.io.loading import Checkpoint
from vlmprune.io.loading.devices import describe_machine
from vlmprune.io.visuals import open_request
from vlmprune.measure.calibration import calibrated
from vlmprune.measure.comparison import Comparison, Item
from vlmprune.measure.keys import digest, model_fingerprint, plan_key
from vlmprune.measure.measurer import Measurer, Treatment
from vlmprune.methods import Focus
from vlmprune.plan.plan import Plan


@cache
def _source_digest() -> str:
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[2].rglob("*.py"))])


def open_measurer(
    model: Any, checkpoint: Checkpoint, treatments: Sequence[Treatment], folder: Path
) -> Measurer:
    """Stored times are reused only on the same machine and code, and to compare the same treatments.

    Otherwise a plan that is timed today would be compared with stock as it was timed on another day.
    """
    compared = [(plan_key(x.plan), x.longest_edge) for x in treatments]
    machine = describe_machine(model.device, model.dtype)
    fingerprint = digest(model_fingerprint(model), machine, _source_digest(), compared)
    plans = [x.plan for x in treatments if x.plan]
    return Measurer(model, checkpoint.processor, plans, fingerprint, folder, warms_each_plan=True)


@dataclass(frozen=True)
class RequestSettings:
    by_labels: bool  # whether answers are scored against labels, rather than against stock's answers
    frames: int
    instruction: str | None = None
    max_new_tokens: int | None = None  # None for the metric's own
    dpi: int | None = None

    def chat(self, row: Row) -> Chat:
        default = METRICS[row.metric].instruction if self.by_labels else ""
        text = instructed(row.question, default if self.instruction is None else self.instruction)
        visuals = open_request(row.images, self.frames, self.dpi)
        return (user_turn(text, visuals, self.frames),)

    def comparison(self, measurer: Measurer, rows: Sequence[Row], name: str) -> Comparison:
        has_markup = measurer.responder.decoder.has_markup
        groups = [[self._item(row, has_markup) for row in group] for group in by_image(rows)]
        return Comparison(measurer, groups, self.by_labels, name)

    def with_calibrated_focus(
        self, measurer: Measurer, rows: Sequence[Row], plans: Sequence[Plan]
    ) -> list[Plan]:
        """Measure once where the model reads on these rows, and give that to the `focus` of each plan."""
        first = plans[0].cache
        assert isinstance(first, Focus)
        found = calibrated(first, measurer.runner, (measurer.responder.inputs([self.chat(x)]) for x in rows))
        options = {"layer_shares": found.layer_shares, "head_weights": found.head_weights}
        return [replace(plan, cache=plan.cache and plan.cache.with_options(options)) for plan in plans]

    def _item(self, row: Row, has_markup: bool) -> Item:
        metric = METRICS[row.metric]
        settings = {"max_new_tokens": self.max_new_tokens or metric.max_new_tokens, "do_sample": False}
        if has_markup and (metric.reads_markup or not self.by_labels):
            settings["skip_special_tokens"] = False
        chat = partial(self.chat, row)
        return Item(row.id, row.images, row.question, row.answers, chat, settings, metric.score)
