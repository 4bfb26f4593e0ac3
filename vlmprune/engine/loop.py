"""The decode loop: the steps of `generate` in which nothing changes but the count.

Decoding is bound by bookkeeping, so the loop does none between steps. The cache flushes it when `generate`
returns, and before anything else changes the cache.
"""

from collections.abc import Mapping
from typing import Any

from vlmprune.engine.appending import SLIDING_STEPS, AppendingDecode, StaticAppending
from vlmprune.engine.compat import CACHE_KEYWORD, given_cache
from vlmprune.engine.compiled import StaticLoop, run_compiled
from vlmprune.engine.cuts.shortcuts import allows_shortcuts
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.passes import OBSERVER, Stock, stock_inputs
from vlmprune.engine.static import StaticDecode


def can_loop(request: Request, inputs: Mapping[str, Any]) -> bool:
    cache, embeds = given_cache(inputs), inputs.get("inputs_embeds")
    if (
        not isinstance(cache, PrunedCache)
        or cache not in request.caches
        or embeds is None
        or embeds.shape[1] != 1
    ):
        return False
    if cache.loop is not None and not cache.loop.has_capacity:
        cache.flush()
    if cache.loop is not None:
        return True
    state, plan = cache.state, request.plan
    return (
        request.prompt is not None
        and state.columns >= request.prompt.end
        and len(embeds) == len(state.rows)
        and inputs.get("position_ids") is not None
        and not (plan.renumbers or OBSERVER.get())
        and not (state.has_lost and state.cut_after_source())
        and allows_shortcuts(request.family.decoder, inputs)
        and all(_can_append(layer) if layer.is_croppable else _is_full(layer) for layer in cache.kv_layers)
    )


def _can_append(layer: PrunedLayer) -> bool:
    """Hiding what has left a window rounds otherwise than stock, and needs all heads to hold the same."""
    state = layer.state
    forgets = layer.spec.forgets(max(state.lengths) + SLIDING_STEPS)
    return not forgets or (state.has_lost and state.plan.bound is None)


def _is_full(layer: PrunedLayer) -> bool:
    most = map(layer.spec.retained, layer.state.budgets(layer.spec.index))
    return layer.has_free_slot and layer.slots.counts == tuple(most)


def decode_in_loop(request: Request, inputs: Mapping[str, Any], stock: Stock) -> Any:
    cache, decoder = given_cache(inputs), request.family.decoder
    with cache.writing():
        loop = cache.loop = cache.loop or _new_loop(request, cache, inputs["inputs_embeds"])
        cache.state.columns += 1
        cache.state.unflushed += 1
        if request.compiled_step is not None and isinstance(loop, StaticLoop):
            output = run_compiled(request.compiled_step, loop, decoder, stock, inputs)
            output[CACHE_KEYWORD], request.has_compiled = cache, True
        else:
            cache.writer = loop
            output = loop.step(stock, stock_inputs(inputs, cache, loop))
    request.note_forward(cache, 1)
    if cache.state.is_watched:  # so that its reader gets views, not copies
        cache.flush()
        request.report(cache.last_report)
    return output


def _new_loop(request: Request, cache: PrunedCache, like: Any) -> AppendingDecode | StaticLoop:
    decoder, is_compiled = request.family.decoder, request.compiled_step is not None
    backend, layers = decoder.config._attn_implementation, cache.kv_layers
    if not layers[0].is_croppable:
        return StaticDecode(cache, backend, like, decoder if is_compiled else None)
    for layer in layers:
        layer.leave_group()
    return StaticAppending(cache, decoder, like) if is_compiled else AppendingDecode(layers, backend, like)
