"""A run of generated tokens in which nothing changes but the count.

Decoding is bound by bookkeeping, so a stride keeps none from step to step. It brings the cache's records and
its report up to date when it ends: when `generate` returns, or as soon as anyone looks at the cache.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.engine.accounting import refresh_report
from vlmprune.engine.attention import attend_once
from vlmprune.engine.cache import PrunedCache
from vlmprune.engine.compat import CACHE_KEYWORD, given_cache
from vlmprune.engine.fixed import FixedStep, is_full
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.masks import mask_format, step_mask
from vlmprune.engine.request import Request
from vlmprune.engine.shortcuts import allows_shortcuts
from vlmprune.engine.slots import Slots
from vlmprune.engine.tap import STEP_KEYWORD
from vlmprune.spans import Kind


def stride_for(request: Request, decoder: Any, inputs: Mapping[str, Any]) -> Stride | None:
    """The stride that this call of the decoder continues or begins, if it can be part of one."""
    cache, embeds = request.cache, inputs.get("inputs_embeds")
    if cache is None or given_cache(inputs) is not cache or embeds is None or embeds.shape[1] != 1:
        return None
    history = cache.history
    if history.stride is None and inputs.get("position_ids") is not None:
        is_answer = request.prompt_end is not None and history.columns >= request.prompt_end
        if is_answer and len(embeds) == len(history.rows) and _is_plain(cache, decoder, inputs):
            history.stride = Stride(request, cache, decoder.config._attn_implementation, embeds)
    stride: Stride | None = history.stride
    return stride


def _is_plain(cache: PrunedCache, decoder: Any, inputs: Mapping[str, Any]) -> bool:
    plan = cache.history.plan
    if any(cache.history.windows) or plan.renumbers or not allows_shortcuts(decoder, inputs):
        return False
    return plan.bound is None or plan.bound.decode == "grow" or all(map(is_full, cache.layers))


class Stride:
    def __init__(self, request: Request, cache: PrunedCache, backend: str, like: Tensor) -> None:
        self.request, self.cache, self.history = request, cache, cache.history
        self.thread, self.steps = threading.get_ident(), 0
        self.no_mask = like.new_empty(0, 0, 0, 0)
        bound = self.history.plan.bound
        self.step: FixedStep | GrowingStep
        if bound is not None and bound.decode == "bounded":
            self.step = FixedStep(bound, cache.layers, backend, like)
        else:
            self.step = GrowingStep(cache.layers, backend, like)

    def run(self, forward: Callable[..., Any], inputs: Mapping[str, Any]) -> Any:
        compiled, cache = self.request.compiled_step, self.cache
        own = {"attention_mask": self.no_mask, "use_cache": True, "return_dict": True}
        with cache.writing():
            self.history.columns += 1
            self.steps += 1
            if compiled is not None and isinstance(self.step, FixedStep):
                output = self.step.run_compiled(compiled, forward, {**inputs, **own})
                output[CACHE_KEYWORD] = cache
            else:
                self.step.begin()
                output = forward(**{**inputs, **own, CACHE_KEYWORD: cache, STEP_KEYWORD: self.step})
                self.step.finish()
        return output if inputs.get("return_dict", True) else output.to_tuple()

    def end(self) -> None:
        # An onlooker, in another thread or in the middle of a step, must not move anything.
        if self.cache.is_busy or threading.get_ident() != self.thread:
            return
        history = self.history
        history.stride = None
        self.step.settle(self.steps)
        history.lengthen(self.steps)
        if isinstance(self.step, FixedStep):
            history.evicted_at = history.columns
        refresh_report(self.request, self.cache)


class GrowingStep:
    """Decoding that evicts nothing."""

    def __init__(self, layers: list[PrunedLayer], backend: str, like: Tensor) -> None:
        self.layers, self.backend, self.like = layers, backend, like
        history = layers[0].history
        # A request that has lost nothing stays identical to stock, rounding included.
        self.is_direct = backend == "sdpa" and history.has_lost_tokens
        self.present = {x.slots: x.slots.present() for x in layers if x.slots and x.slots.has_filler}
        self.masks: dict[Slots | None, Tensor] = {}

    def begin(self) -> None:
        for slots, present in self.present.items():
            self.present[slots] = present = pad(present, (0, 1), value=True)
            self.masks[slots] = step_mask(present, mask_format(self.backend), self.like)

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(self, key: Tensor, value: Tensor, number: int) -> tuple[Tensor, Tensor]:
        return self.layers[number].append(key, value)

    def attend(
        self, module: Any, backend: Any, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        mask = self.masks.get(self.layers[module.layer_idx].slots)
        mask = mask if mask is None else mask.to(query.device)
        if self.is_direct:
            return attend_once(query, key, value, mask, scale), None
        return backend(self.backend)(query, key, value, mask)

    def finish(self) -> None:
        pass

    def settle(self, steps: int) -> None:
        longer: dict[tuple[Slots, int], Slots] = {}
        for layer in self.layers:
            assert layer.slots is not None
            key = layer.slots, layer.history.cuts_before(layer.number)
            if key not in longer:
                given = torch.tensor(layer.history.tokens_given(layer.number), dtype=torch.int32)
                index = given[:, None, None] + torch.arange(steps, dtype=torch.int32)
                kinds = torch.full_like(index, Kind.ANSWER, dtype=torch.int8)
                longer[key] = layer.slots.followed_by(Slots(index, kinds, (steps,) * len(index)))
            layer.slots = longer[key]
