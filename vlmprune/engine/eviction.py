"""The cache stage for a pass of any length: scoring a layer's entries, and holding it to its budget."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from vlmprune.engine.attention import Attention
from vlmprune.engine.feed import Feed
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.slots import Slots
from vlmprune.methods import CacheMethod
from vlmprune.methods.cache.base import ALL_QUERIES, Entries
from vlmprune.spans import Kind

EXPIRED = torch.finfo(torch.float32).min  # the priority of an entry that has left its sliding window


@dataclass
class Evictor:
    """Bounds each layer in one pass through the decoder, as soon as it has attended."""

    method: CacheMethod
    is_prompt: bool
    full: Feed  # the pass's tokens, before the token stage
    end: int  # columns seen once this pass is over
    notes: dict[str, Tensor] = field(default_factory=dict)  # the method's, from layer to layer

    def scores_every_query(self) -> bool:
        return self.method.observers(0, self.is_prompt) == ALL_QUERIES

    def bound(self, layer: PrunedLayer, feed: Feed, attention: Attention) -> None:
        slots = layer.slots
        assert slots is not None
        budgets = layer.history.budgets(layer.number)
        entries = Entries(slots.index, slots.kinds, slots.scores_or_index, feed.given, budgets, self.notes)
        self._score(slots, entries, feed, attention)

        history = layer.history
        rows = zip(slots.counts, budgets, self.full.slots.counts, strict=True)
        bounded = tuple(min(count, budget) if new else count for count, budget, new in rows)
        if (counts := history.shrink(layer.number, slots.counts, bounded, self.end)) == slots.counts:
            return
        priority, kinds = self.method.priority(entries), slots.kinds
        if (expired := history.expired(layer.number, slots.index, self.full.given)) is not None:
            # They go first, and as text they are merged into nothing.
            priority, kinds = priority.masked_fill(expired, EXPIRED), kinds.masked_fill(expired, Kind.TEXT)
        self._compress(layer, slots, priority, kinds, counts)

    def _score(self, slots: Slots, entries: Entries, feed: Feed, attention: Attention) -> None:
        observers = [self.method.observers(budget, self.is_prompt) for budget in entries.budgets]
        observing = [min(count, new) for count, new in zip(observers, feed.slots.counts, strict=True)]
        if not any(observing):
            return
        from_end = feed.present.flip(1).cumsum(1).flip(1)
        wanted = feed.present & (from_end <= torch.tensor(observing)[:, None])
        scores = self.method.rescore(
            entries, attention.received(wanted * self.method.query_weights(from_end))
        )
        if not all(observing):
            has_queries = torch.tensor(observing, device=scores.device)[:, None, None] > 0
            scores = torch.where(has_queries, scores, entries.scores)
        slots.scores = entries.scores = scores

    def _compress(
        self, layer: PrunedLayer, slots: Slots, priority: Tensor, kinds: Tensor, counts: tuple[int, ...]
    ) -> None:
        # Ranked from position order, so that ties fall the same way whatever the padding.
        in_order = slots.index.argsort(dim=2)
        priority = priority.masked_fill(slots.index < 0, -math.inf).gather(2, in_order)
        ranked = in_order.gather(2, priority.argsort(dim=2, descending=True, stable=True))
        chosen, survivors = slots.packed(ranked, counts)
        keys, values = layer.buffers
        layer.take(chosen, survivors)
        for row, (before, after) in enumerate(zip(slots.counts, counts, strict=True)):
            if before > after and self.full.slots.counts[row] > 1:
                kept, evicted = chosen[row, :, -after:], ranked[row, :, after:before]
                merged = self.method.merge_evicted(keys[row], values[row], kept, evicted, kinds[row])
                for buffer, states in zip(layer.buffers, merged or (), strict=False):
                    buffer[row, :, -after:] = states
