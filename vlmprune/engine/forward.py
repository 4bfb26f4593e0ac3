"""One forward of the decoder under a plan. This is the only place that chooses between prefill and decode."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

from vlmprune.engine.decode import decode
from vlmprune.engine.inputs.describe import describe
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.loop import can_loop, decode_in_loop
from vlmprune.engine.passes import Stock
from vlmprune.engine.prefill import prefill
from vlmprune.engine.reporting.counts import report_forward


def decoder_forward(
    request: Request, arguments: Mapping[str, Any], inputs: dict[str, Any], stock: Stock
) -> Any:
    """`arguments` are what the model was called with, and `inputs` what it passed to its `stock` decoder."""
    if can_loop(request, inputs):  # one more step like the last, which needs no describing
        return decode_in_loop(request, inputs, stock)
    context = describe(request, arguments, inputs)
    with nullcontext() if context.cache is None else context.cache.writing():
        context.state.advance(context.spans)
        output, work = decode(context, stock) if context.is_decode_step else prefill(context, stock)
    request.has_cut |= bool(context.pools)
    report_forward(context, work)
    request.note_forward(context.cache, context.embeds.shape[1])
    return output
