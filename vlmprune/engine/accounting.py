"""Counting what a call did, for its report."""

from __future__ import annotations

from dataclasses import replace
from itertools import zip_longest
from typing import TYPE_CHECKING, Any

from vlmprune.engine.cache import PrunedCache
from vlmprune.engine.explanations import explain, warn_of_shortfalls
from vlmprune.engine.request import Request
from vlmprune.engine.trace import Trace
from vlmprune.report import EncoderReport, ImageReport, Report, RowReport
from vlmprune.spans import ImageSpan, View

if TYPE_CHECKING:
    from vlmprune.engine.call import Call
    from vlmprune.engine.step import Step


def layer_flops(config: Any, tokens: int, stored: int = 0) -> int:
    """Multiply-adds of one decoder layer: 4nd² + n²d + 3ndf, less for grouped keys, more for a cache."""
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    queries, keys = config.num_attention_heads * head_dim, config.num_key_value_heads * head_dim
    linear = config.hidden_size * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return int(tokens * linear + tokens * (tokens + 2 * stored) * queries)


def key_value_bytes(cache: Any) -> int:
    """Of any transformers cache, without bookkeeping or spare slots."""
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


class Tally:
    """The tokens that each layer ran for each row, and the entries that they met, step by step."""

    def __init__(self, call: Call) -> None:
        self.call = call
        self.rows = len(call.earlier)
        earlier = call.request.report or (
            None if call.cache is None or call.has_prompt else call.cache.report
        )
        # Decoding goes on with its prompt's report, unless labels make a request of it.
        self.continued = earlier if call.request.started or call.embeds.shape[1] == 1 else None
        self.steps: list[list[tuple[tuple[int, ...], tuple[int, ...]]]] = []
        self._stored: list[tuple[int, ...]] = []

    def begin_step(self) -> None:
        if self.continued is None:
            cache, empty = self.call.cache, (0,) * self.rows
            held = [None] * self.call.depth if cache is None else [layer.slots for layer in cache.layers]
            self._stored = [empty if slots is None else slots.counts for slots in held]

    def end_step(self, step: Step) -> None:
        if self.continued is None:
            self.steps.append([(step.feed(i).slots.counts, stored) for i, stored in enumerate(self._stored)])

    def tokens_per_layer(self, row: int) -> tuple[int, ...]:
        return tuple(sum(step[layer][0][row] for step in self.steps) for layer in range(self.call.depth))

    def flops(self, row: int) -> int:
        config = self.call.decoder.config
        # Layers mostly agree, and reading a transformers config is slow.
        runs = [(new[row], stored[row]) for step in self.steps for new, stored in step]
        return sum(layer_flops(config, *run) * runs.count(run) for run in set(runs))


def report_call(call: Call, tally: Tally) -> None:
    report = tally.continued or _prompt_report(call, tally)
    if call.cache is not None:
        report = replace(report, **_cache_figures(call.cache))
    report = explain(call, report, is_new=tally.continued is None)
    _publish(report, call.request, call.cache)
    if tally.continued is None:
        warn_of_shortfalls(call)


def refresh_report(request: Request, cache: PrunedCache) -> None:
    assert request.report is not None
    _publish(replace(request.report, **_cache_figures(cache)), request, cache)


def _publish(report: Report, request: Request, cache: PrunedCache | None) -> None:
    request.report = report
    if cache is not None:
        cache.report = report
    if request.publish is not None:
        request.publish(report)


def _prompt_report(call: Call, tally: Tally) -> Report:
    batch = tally.rows
    # Beams and samples repeat each prompt, which is counted once.
    numbers = range(0, batch, max(1, batch // (call.request.prompts or batch)))
    rows, stock_flops = [], 0
    for i in numbers:
        row, before = call.history.rows[i], call.earlier[i]
        dropped = set(row.gone)
        images = tuple(
            _image_report(span, dropped, call.family.image_view(), trace)
            for span, trace in zip_longest(call.spans.images[i], call.traces[i])
        )
        rows.append(RowReport(tally.tokens_per_layer(i), row.budget, images))
        stock_flops += call.depth * layer_flops(
            call.decoder.config, row.length - before.length, before.length
        )
    images_in = sum(image.tokens for row in rows for image in row.images)
    images_out = sum(len(image.kept_positions) for row in rows for image in row.images)
    per_layer = tuple(map(sum, zip(*(row.tokens_per_layer for row in rows), strict=True)))
    others = int(call.spans.real[list(numbers)].sum()) - images_in
    return Report(
        plan=str(call.plan),
        image_tokens_in=images_in,
        image_tokens_out=images_out,
        image_tokens_layer_average=sum(per_layer) / call.depth - others,
        tokens_per_layer=per_layer,
        flops=sum(map(tally.flops, numbers)),
        stock_flops=stock_flops,
        rows=tuple(rows),
        encoder=_encoder_report([x for i in numbers for x in call.traces[i]]) if call.plan.vision else None,
    )


def _encoder_report(traces: list[Trace]) -> EncoderReport:
    return EncoderReport(
        tiles_in=sum(trace.squares for trace in traces),
        tiles_encoded=sum(trace.squares_encoded for trace in traces),
        patches_in=sum(trace.patches for trace in traces),
        patches_layer_average=round(sum(trace.patches_layer_average for trace in traces), 2),
    )


def _image_report(span: ImageSpan, dropped: set[int], view: View, trace: Trace | None) -> ImageReport:
    positions = span.positions()
    indices = tuple(i for i, position in enumerate(positions) if position not in dropped)
    kept, effort = tuple(positions[i] for i in indices), tuple(trace.effort.tolist()) if trace else None
    return ImageReport(len(positions), kept, indices, span.frame, span, view, effort)


def _cache_figures(cache: PrunedCache) -> dict[str, Any]:
    history, entries, stock_bytes = cache.history, [], 0
    for layer, window in zip(cache.layers, history.windows, strict=True):
        keys, values = layer.buffers
        width = keys.shape[2]
        entries.append(width - layer.has_spare)
        stock_width = history.columns if window is None else min(history.columns, window - 1)
        stock_bytes += (keys.nbytes + values.nbytes) // (width or 1) * stock_width
    return {
        "cache_entries": tuple(entries),
        "cache_bytes": cache.nbytes(),
        "stock_cache_bytes": stock_bytes,
    }
