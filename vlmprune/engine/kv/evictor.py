"""The only caller of a cache method: in bulk during prefill, or for one entry a step while decoding."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from vlmprune.engine.kv.group import EXPIRED, LayerGroup
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.kv.tokens import ActiveTokens
from vlmprune.engine.scores import Attention
from vlmprune.methods.cache.base import ALL_QUERIES, CacheMethod, Entries
from vlmprune.spans import Kind


class Evictor:
    def __init__(self, method: CacheMethod, is_prompt: bool, budget: int) -> None:
        self.method, self.is_prompt = method, is_prompt
        self.evicts = is_prompt or method.decode == "bounded"
        window = method.observation_window(budget, is_prompt) if self.evicts else 0
        self.needs_attention, self.scores_every_query = window > 0, window == ALL_QUERIES
        self.step_weight = float(method.query_weights(torch.ones(1, 1, dtype=torch.long)))
        self.shared: dict[str, Tensor] = {}

    def _entries(self, slots: Slots, tokens_seen: Tensor, budgets: list[int], layers: int = 1) -> Entries:
        """Views of the slots, in which each of these stacked `layers` is a row of its own."""
        # A method that keeps no scores never reads them.
        tensors = [slots.index, slots.kinds, slots.index if slots.scores is None else slots.scores]
        if layers > 1:
            tensors = [x.view(len(x) * layers, -1, x.shape[2]) for x in tensors]
            tokens_seen = tokens_seen.expand(-1, layers, -1).reshape(-1, 1, 1)
            budgets = [budget for budget in budgets for _ in range(layers)]
        return Entries(tensors[0], tensors[1], tensors[2], tokens_seen, budgets, self.shared)

    def evict_one(self, groups: Sequence[LayerGroup], masses: Sequence[Tensor]) -> None:
        """After a decoding step. `masses` are by group, and shaped as its slots, if it `needs_attention`."""
        for number, group in enumerate(groups):
            self._evict_from(group, masses[number] if self.needs_attention else None)
        self.shared.clear()

    def _evict_from(self, group: LayerGroup, mass: Tensor | None) -> None:
        entries = self._entries(group.slots, group.tokens_seen, group.budgets, group.depth)
        if mass is not None:
            mass = mass if self.step_weight == 1 else mass * self.step_weight
            entries.scores.copy_(self.method.rescore(entries, mass.view_as(entries.index)))
        group.evict(lambda: self.method.priority(entries).reshape_as(group.slots.index))

    def compress(
        self,
        layer: PrunedLayer,
        tokens: ActiveTokens,
        inputs: ActiveTokens,
        attention: Attention,
        column: int,
    ) -> None:
        """Hold a layer to its budget once it has attended. `tokens` are those of `inputs` that it ran."""
        slots, state, index = layer.slots, layer.state, layer.spec.index
        entries = self._entries(slots, tokens.seen_on_device.to(slots.index.device), state.budgets(index))
        self._rescore(entries, tokens, attention)
        rows = zip(slots.counts, entries.budgets, inputs.slots.counts, strict=True)
        bounded = tuple(min(count, budget) if new else count for count, budget, new in rows)
        if (counts := state.record_shrinking(index, slots.counts, bounded, column)) == slots.counts:
            return
        priority, kinds = self.method.priority(entries), slots.kinds
        if (expired := state.expired(index, slots.index, inputs.seen)) is not None:
            # They go first, and as text they are merged into nothing.
            priority, kinds = priority.masked_fill(expired, EXPIRED), kinds.masked_fill(expired, Kind.TEXT)
        # Ranked from position order, so that ties fall the same way whatever the padding.
        in_order = slots.index.argsort(dim=2)
        priority = priority.masked_fill(slots.index < 0, -math.inf).gather(2, in_order)
        ranked = in_order.gather(2, priority.argsort(dim=2, descending=True, stable=True))
        (chosen, survivors), (keys, values) = slots.packed(ranked, counts), layer.buffers
        layer.keep(chosen, survivors)
        for row, (before, after) in enumerate(zip(slots.counts, counts, strict=True)):
            if before > after and inputs.slots.counts[row] > 1:
                kept, evicted = chosen[row, :, -after:], ranked[row, :, after:before]
                if merged := self.method.merge_evicted(keys[row], values[row], kept, evicted, kinds[row]):
                    layer.overwrite(row, *merged)

    def _rescore(self, entries: Entries, tokens: ActiveTokens, attention: Attention) -> None:
        windows = [
            min(self.method.observation_window(budget, self.is_prompt), new)
            for budget, new in zip(entries.budgets, tokens.slots.counts, strict=True)
        ]
        if not any(windows):
            return
        from_end = tokens.present.flip(1).cumsum(1).flip(1)
        in_window = tokens.present & (from_end <= torch.tensor(windows)[:, None])
        scores = self.method.rescore(entries, attention.mass(in_window * self.method.query_weights(from_end)))
        if not all(windows):
            has_queries = torch.tensor(windows, device=scores.device)[:, None, None] > 0
            scores = torch.where(has_queries, scores, entries.scores)
        entries.scores.copy_(scores)
