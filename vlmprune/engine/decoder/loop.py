"""The decode loop: the steps of `generate` in which nothing changes but the count.

Decoding is bound by bookkeeping, so the loop does none between steps. The cache flushes it when `generate`
returns, and before anything else changes the cache.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.nn.functional import pad

from vlmprune.engine.compat import CACHE_KEYWORD, given_cache
from vlmprune.engine.decoder.base import OBSERVER, Backend, Stock, stock_inputs
from vlmprune.engine.decoder.masks import mask_format, step_mask
from vlmprune.engine.decoder.shortcuts import allows_shortcuts
from vlmprune.engine.decoder.static import StaticDecode
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.layer import Memo, PrunedLayer
from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.request import Request
from vlmprune.engine.scores import attend_once


def can_loop(request: Request, inputs: Mapping[str, Any]) -> bool:
    cache, embeds = given_cache(inputs), inputs.get("inputs_embeds")
    if (
        not isinstance(cache, PrunedCache)
        or cache not in request.caches
        or embeds is None
        or embeds.shape[1] != 1
    ):
        return False
    if cache.loop is not None:
        return True
    state, plan = cache.state, request.plan
    return (
        request.prompt is not None
        and state.columns >= request.prompt.end
        and len(embeds) == len(state.rows)
        and inputs.get("position_ids") is not None
        and not (plan.renumbers or any(layer.slides for layer in state.layers) or OBSERVER.get())
        and allows_shortcuts(request.family.decoder, inputs)
        and all(layer.is_croppable or _is_full(layer) for layer in cache.layers)
    )


def _is_full(layer: PrunedLayer) -> bool:
    return layer.has_free_slot and list(layer.slots.counts) == layer.state.budgets(layer.spec.index)


def decode_in_loop(request: Request, inputs: Mapping[str, Any], stock: Stock) -> Any:
    cache = given_cache(inputs)
    if not isinstance(loop := cache.loop, AppendingDecode | StaticDecode):
        kind = AppendingDecode if cache.layers[0].is_croppable else StaticDecode
        backend = request.family.decoder.config._attn_implementation
        loop = cache.loop = kind(cache.layers, backend, inputs["inputs_embeds"])
    with cache.writing():
        cache.state.columns += 1
        cache.state.unflushed += 1
        if request.compiled_step is not None and isinstance(loop, StaticDecode):
            output = loop.step_compiled(request.compiled_step, stock, inputs)
            output[CACHE_KEYWORD] = cache
        else:
            cache.writer = loop
            output = loop.step(stock, stock_inputs(inputs, cache, loop))
    request.note_forward(cache, 1)
    if cache.state.is_watched:  # so that its reader gets views, not copies
        cache.flush()
        request.report(cache.last_report)
    return output


class AppendingDecode:
    """Steps that evict nothing."""

    def __init__(self, layers: list[PrunedLayer], backend: str, like: Tensor) -> None:
        self.layers, self.backend, self.like, state = layers, backend, like, layers[0].state
        # A request that has lost nothing stays identical to stock, rounding included.
        self.is_direct = backend == "sdpa" and (state.evicted_at > 0 or any(row.gone for row in state.rows))
        self.present = {x.slots: x.slots.present() for x in layers if x.slots.has_padding}
        self.masks: dict[Slots, Tensor] = {}

    def step(self, stock: Stock, inputs: dict[str, Any]) -> Any:
        for slots, present in self.present.items():
            self.present[slots] = present = pad(present, (0, 1), value=True)
            self.masks[slots] = step_mask(present, mask_format(self.backend), self.like)
        return stock(**inputs)

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer].write(key, value)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        mask = self.masks.get(self.layers[module.layer_idx].slots)
        mask = mask if mask is None else mask.to(query.device)
        if self.is_direct:
            return attend_once(query, key, value, mask, scale), None
        return backend(self.backend)(query, key, value, mask)

    def flush(self) -> None:
        memo: Memo = {}
        for layer in self.layers:
            layer.flush(memo)
