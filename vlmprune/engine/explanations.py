"""Saying why a stage removed nothing, or less than was meant."""

from __future__ import annotations

import math
import warnings
from bisect import bisect_left
from dataclasses import replace
from typing import TYPE_CHECKING

from vlmprune.engine.history import Row
from vlmprune.errors import VLMPruneWarning
from vlmprune.methods import CacheMethod
from vlmprune.methods.cache.base import BUDGET_FLOOR
from vlmprune.report import Report
from vlmprune.spans import Kind

if TYPE_CHECKING:
    from vlmprune.engine.call import Call

WITHIN_BUDGET = "the cache is within its budget"


def explain(call: Call, report: Report, is_new: bool) -> Report:
    """The report with its `notes`, and its `reason` if no stage has removed anything."""
    evicted = call.history.evicted_at > call.first_column
    if not is_new:
        if not evicted:
            return report
        return replace(report, reason=None, notes=tuple(n for n in _all(report) if WITHIN_BUDGET not in n))
    encoder = report.encoder
    saves = encoder is not None and encoder.patches_layer_average < encoder.patches_in
    whys = (
        None if saves else _idle_vision(call, report),
        _idle_tokens(call, report),
        None if evicted else _idle_cache(call),
    )
    idle = list(dict.fromkeys(why for why in whys if why))
    notes = _floor_notes(call)
    if saves and encoder is not None and call.plan.vision is not None:
        notes += filter(
            None, [call.plan.vision.shortfall(encoder.patches_layer_average / encoder.patches_in)]
        )
    if call.selection.rows and (call.spans.image & ~call.spans.prompt).any():
        notes.append("images after the first label are part of the answer, and were kept whole")
    if saves or call.selection.removes or evicted:
        return replace(report, notes=(*idle, *notes))
    return replace(report, reason="; ".join(idle), notes=tuple(notes))


def _all(report: Report) -> list[str]:
    return [*(report.reason.split("; ") if report.reason else []), *report.notes]


def _no_image(call: Call) -> str:
    return "this turn holds no new image" if call.first_column else "the prompt holds no image"


def _idle_vision(call: Call, report: Report) -> str | None:
    if call.plan.vision is None:
        return None
    return call.plan.vision.why_idle() if report.image_tokens_in else _no_image(call)


def _idle_tokens(call: Call, report: Report) -> str | None:
    method = call.plan.tokens
    if method is None or call.selection.rows:
        return None
    if not report.image_tokens_in:
        return _no_image(call)
    most = int((call.selection.choosable & call.selection.encoded).sum(dim=1).max())
    if not most:
        return "every image comes after the first label, so it is part of the answer"
    return f"keep={method.keep} covers all {most} image tokens"


def _idle_cache(call: Call) -> str | None:
    method = call.plan.cache
    if method is None:
        return None
    if method.unbounded:
        return "budget=1.0 sets no bound"
    if not call.has_prompt and method.decode == "grow":
        return 'decode="grow" compresses prompts only, and this call has none'
    budgets = ", ".join(dict.fromkeys(str(row.budget) for row in call.history.rows))
    return f"{WITHIN_BUDGET} of {budgets} entries" + (" after the prompt" if method.decode == "grow" else "")


def _floor_notes(call: Call) -> list[str]:
    method = call.plan.bound
    if method is None or call.first_column or isinstance(method.budget, int):
        return []
    tokens = int(call.spans.prompt.sum(dim=1).min())
    if method.share_of(tokens) >= BUDGET_FLOOR:
        return []
    return [
        f"budget={method.budget} of {tokens} prompt tokens is {method.share_of(tokens)} entries, "
        f"raised to the floor of {BUDGET_FLOOR}"
    ]


def warn_of_shortfalls(call: Call) -> None:
    spans = call.spans
    if (call.plan.tokens or call.plan.cache) and (
        spans.image.any(dim=1) & ~(spans.image & spans.prompt).any(dim=1)
    ).any():
        _warn(
            "the labels begin before the first image, so the image counts as part of the answer and is not "
            "pruned: set the prompt's labels to -100"
        )
    method = call.plan.bound
    if method is None or call.history.warned or method.text_room(BUDGET_FLOOR) is None:
        return
    if short := _rows_that_lost_text(call):
        call.history.warned = True
        needed = max(_budget_for_text(method, row, call.depth) for row in short)
        _warn(
            f"{method.name} had to evict prompt text to stay within its budget; budget={needed} would hold it"
        )


def _rows_that_lost_text(call: Call) -> list[Row]:
    assert call.cache is not None
    longest = max(row.length for row in call.history.rows)  # a layer that slides loses text in any case
    held = [
        ((slots.kinds[:, 0] == Kind.TEXT) & slots.present()).sum(dim=1).tolist()
        for layer in call.cache.layers
        if (slots := layer.slots) is not None and (call.history.windows[layer.number] or math.inf) > longest
    ]
    rows = zip(call.history.rows, *held, strict=True)
    return [row for row, *counts in rows if any(count < len(row.text) for count in counts)]


def _budget_for_text(method: CacheMethod, row: Row, layers: int) -> int:
    def holds_text(budget: int) -> bool:
        recent, places = method.text_room(min(method.layer_budgets(budget, layers))) or (0, 0)
        return bisect_left(row.text, row.length - recent) <= places

    candidates = range(max(2, method.fixed_parts()[0] + 1), 4 * row.length + method.fixed_parts()[0])
    return candidates.start + bisect_left(candidates, True, key=holds_text)


def _warn(message: str) -> None:
    warnings.warn(message, VLMPruneWarning, stacklevel=2)
