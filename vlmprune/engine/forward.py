"""One forward of the decoder under a plan. Start reading here, and go on to prefill.py and decode.py."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import given_cache
from vlmprune.engine.decode import can_decode, decode
from vlmprune.engine.inputs.describe import describe
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.passes import Stock
from vlmprune.engine.prefill import prefill
from vlmprune.engine.reporting.counts import Work, report_forward


def decoder_forward(
    request: Request, arguments: Mapping[str, Any], inputs: dict[str, Any], stock: Stock
) -> Any:
    """`arguments` are what the model was called with, and `inputs` what it passed to its `stock` decoder."""
    if request.joint is not None:  # see joint.py
        return request.joint.run(request, inputs, stock)
    cache = given_cache(inputs)
    if request.is_drafting:  # see speculative.py
        return decode(request, cache, inputs, stock, expects_more=True)
    if continues_answer(request, cache, inputs, inputs.get("inputs_embeds")):
        output = decode(request, cache, inputs, stock, expects_more=not cache.state.is_watched)
        accept_token(request, cache)
        return output

    context, work = describe(request, arguments, inputs), Work()
    if (
        context.cache is not None
        and context.is_one_token
        and can_decode(context.state, context.decoder, inputs)
    ):
        if inputs.get("position_ids") is None:
            inputs["position_ids"] = torch.full((1, 1), context.state.columns, device=context.embeds.device)
        output = decode(request, context.cache, inputs, stock, expects_more=False)
        context.cache.advance(flushes=True)
    else:
        with nullcontext() if context.cache is None else context.cache.writing():
            context.state.advance(context.spans)
            output, work = prefill(context, stock)
    request.has_cut |= bool(context.pools)
    report_forward(context, work)
    request.note_forward(context.cache, context.embeds.shape[1])
    return output


def accept_token(request: Request, cache: PrunedCache) -> None:
    """Add the token that `generate` has fed to the conversation."""
    # A caller that reads the cache between steps gets views of it after a flush, and otherwise copies.
    cache.advance(flushes=cache.state.is_watched)
    request.note_forward(cache, 1)
    if cache.state.is_watched:
        request.report(cache.last_report)


def continues_answer(request: Request, cache: Any, inputs: Mapping[str, Any], fed: Tensor | None) -> bool:
    """Whether `generate` is feeding the next token of its answer, which needs no checks."""
    if not isinstance(cache, PrunedCache) or cache not in request.caches:
        return False
    if fed is None or fed.shape[:2] != (len(cache.state.rows), 1):
        return False
    return cache.step is not None or (
        request.prompt is not None
        and cache.state.columns >= request.prompt.end
        and inputs.get("position_ids") is not None
        and can_decode(cache.state, request.family.decoder, inputs)
    )
