"""Counting what a forward did, for its report."""

from dataclasses import replace
from itertools import zip_longest

from vlmprune.engine.inputs.context import Context
from vlmprune.engine.kv.slots import Counts
from vlmprune.engine.reporting.notes import explain, warn_of_shortfalls
from vlmprune.engine.vision.outputs import EncoderOutput
from vlmprune.engine.vision.retiling import as_drawn
from vlmprune.models.layers import LayerSpec
from vlmprune.report import EncoderReport, ImageReport, Report, RowReport
from vlmprune.spans import ImageSpan, View

Work = list[tuple[LayerSpec, Counts, Counts]]
"""For each layer in each chunk: the tokens that it ran, and the entries that they met."""


def report_forward(context: Context, work: Work) -> None:
    """A prompt begins a report. Later steps only bring its cache figures up to date."""
    request, cache, column = context.request, context.cache, context.past.columns
    if cache is None:
        is_new = not request.started
    else:
        is_turn = not request.started and context.embeds.shape[1] > 1
        is_new = cache.last_report is None or is_turn or bool(context.spans.prompt.any())
    if is_new:
        counted = _counted(context, work)
        report = replace(counted, **explain(context, counted, evicted=False))
        if cache is None:
            request.report(report)
        else:
            cache.begin_report(report, column, explain(context, counted, evicted=True)["notes"])
    if cache is not None:
        cache.refresh_report()
        request.report(cache.last_report)
    if is_new:
        warn_of_shortfalls(context)


def _counted(context: Context, work: Work) -> Report:
    state, past, spans, view = context.state, context.past, context.spans, context.request.family.image_view()
    prompts = range(0, len(state.rows), context.request.copies(len(state.rows)))  # beams are counted once
    rows, stock_flops = [], 0
    for i in prompts:
        dropped, by_layer = set(state.rows[i].gone), [0] * len(state.layers)
        for layer, new, _ in work:
            by_layer[layer.index] += new[i]
        pairs = zip_longest(spans.images[i], context.encoder_outputs[i])
        images = tuple(_image_report(span, dropped, view, output) for span, output in pairs)
        encoder = _encoder_report(list(context.encoder_outputs[i])) if context.plan.vision else None
        rows.append(RowReport(tuple(by_layer), state.rows[i].budget, images, encoder))
        length, before = state.lengths[i], past.lengths[i]
        stock_flops += sum(layer.flops(length - before, before) for layer in state.layers)
    images_in = sum(image.tokens for row in rows for image in row.images)
    per_layer = tuple(map(sum, zip(*(row.tokens_per_layer for row in rows), strict=True)))
    others = int(spans.real[list(prompts)].sum()) - images_in
    outputs = [output for i in prompts for output in context.encoder_outputs[i]]
    return Report(
        plan=str(context.plan),
        image_tokens_in=images_in,
        image_tokens_out=sum(len(image.kept_positions) for row in rows for image in row.images),
        image_tokens_layer_average=sum(per_layer) / len(per_layer) - others,
        tokens_per_layer=per_layer,
        flops=sum(layer.flops(new[i], stored[i]) for layer, new, stored in work for i in prompts),
        stock_flops=stock_flops,
        rows=tuple(rows),
        encoder=_encoder_report(outputs) if context.plan.vision else None,
    )


def _encoder_report(outputs: list[EncoderOutput]) -> EncoderReport:
    return EncoderReport(
        tiles_in=sum(output.tiles for output in outputs),
        tiles_encoded=sum(output.tiles_encoded for output in outputs),
        patches_in=sum(output.patches for output in outputs),
        patches_layer_average=round(sum(output.patches_layer_average for output in outputs), 2),
    )


def _image_report(
    span: ImageSpan, dropped: set[int], view: View, output: EncoderOutput | None
) -> ImageReport:
    span = as_drawn(span, output.mosaic) if output and output.mosaic else span
    positions = span.positions()
    indices = tuple(i for i, position in enumerate(positions) if position not in dropped)
    kept, effort = tuple(positions[i] for i in indices), tuple(output.effort.tolist()) if output else None
    return ImageReport(len(positions), kept, indices, span.frame, span, view, effort)
