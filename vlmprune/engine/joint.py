"""Decoding several unrelated caches in one pass, so that a server's requests can join and leave a batch.

The new tokens of all the caches are laid end to end in one row, so the linear layers read their weights once
and nothing is padded. Each cache keeps its own `DecodeStep`, which writes and attends for its own tokens.
Joining or leaving therefore copies nothing, and every kind of cache layer works as it does alone.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmprune.engine.attention.recurrence import replacing_call
from vlmprune.engine.attention.step import Backend
from vlmprune.engine.compat import RECURRENT_CACHE_KEYWORD
from vlmprune.engine.decode import DecodeStep
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.passes import Stock, stock_inputs
from vlmprune.models.layers import RECURRENCE


class Member(NamedTuple):
    cache: PrunedCache  # of one row
    tokens: int  # its new tokens in this pass


class JointStep:
    """One pass. Its tokens become part of each conversation through that cache's `advance`."""

    def __init__(self, members: Sequence[Member]) -> None:
        self.caches, self.counts = [x.cache for x in members], [x.tokens for x in members]
        self.specs = self.caches[0].state.layers
        self._entries: dict[int | None, list[tuple[Tensor, Tensor]]] = {}  # by layer, and then by cache
        self._exits = ExitStack()

    def run(self, request: Request, inputs: Mapping[str, Any], stock: Stock) -> Any:
        self.decoder, device = request.family.decoder, inputs["inputs_embeds"].device
        with self._exits:
            for cache, count in zip(self.caches, self.counts, strict=True):
                self._exits.enter_context(cache.writing())
                step = cache.step = cache.step or DecodeStep(request, cache, inputs, expects_more=True)
                step.take_back([cache.state.unflushed])  # the drafts that the last pass rejected
                step.begin(step.place(self.decoder, cache, count, device))
            self.caches[0].writer = self
            output = stock(**stock_inputs(inputs, self.caches[0], self))
            for cache in self.caches:
                cache.step.end()
        return output

    # The decoder's layers call these three.

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        if self.specs[layer].is_recurrent:
            for cache, own in zip(self.caches, hidden.split(self.counts, dim=1), strict=True):
                cache.step.enter_layer(layer, own, inputs)
            if len(self.caches) > 1:
                module = self.decoder.layers[layer].get_submodule(RECURRENCE)
                self._exits.enter_context(replacing_call(module, partial(self._recur, module)))
        return hidden

    def _recur(self, module: Any, hidden: Tensor, kwargs: dict[str, Any]) -> Tensor:
        parts = zip(self.caches, hidden.split(self.counts, dim=1), strict=True)
        return torch.cat(
            [module.forward(own, **{**kwargs, RECURRENT_CACHE_KEYWORD: cache}) for cache, own in parts], dim=1
        )

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        parts = zip(self.caches, key.split(self.counts, dim=2), value.split(self.counts, dim=2), strict=True)
        self._entries[layer] = [cache.step.update(keys, values, layer) for cache, keys, values in parts]
        return key, value

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        entries = self._entries[self.specs[module.layer_idx].source]
        outputs = [
            cache.step.attend(module, backend, queries, *own, scale)[0]
            for cache, queries, own in zip(self.caches, query.split(self.counts, dim=2), entries, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=1), None
