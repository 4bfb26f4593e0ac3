"""The only caller of a cache method: in bulk during prefill, or for one entry a step while decoding."""

import math
from functools import partial
from typing import cast

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.scores import Attention, QueryWeights
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.tokens import ActiveTokens
from vlmprune.methods.cache.base import ALL_QUERIES, CacheMethod, Entries
from vlmprune.spans import Kind

EXPIRED = torch.finfo(torch.float32).min  # the priority of an entry that has left its sliding window


class Evictor:
    def __init__(self, method: CacheMethod, is_prompt: bool, budget: int) -> None:
        self.method, self.is_prompt = method, is_prompt
        self.evicts = is_prompt or method.decode == "bounded"
        window = method.observation_window(budget, is_prompt) if self.evicts and method.scored else 0
        self.needs_attention, self.scores_every_query = window > 0, window == ALL_QUERIES
        self.step_weight = float(method.query_weights(torch.ones(1, 1, dtype=torch.long)))
        self.shared: dict[str, Tensor] = {}
        self._weights: dict[object, QueryWeights] = {}
        self._starts: dict[object, dict[tuple[int, ...], Tensor]] = {}
        self._nans: list[Tensor] = []  # what a compiled step could not read for itself

    def _checked(self, function: str, result: object, entries: Entries) -> Tensor:
        """Looking for NaN waits for the device, so it is for users' methods alone."""
        if self.method.is_builtin:
            return cast(Tensor, result)
        scores = self.method.checked(function, result, entries.index.shape, entries.index.device).float()
        self._nans.append((scores.isnan() & (entries.index >= 0)).any())
        if not torch.compiler.is_compiling():
            self.refuse_nan(function)
        return scores.nan_to_num(0.0, math.inf).clamp_(min=EXPIRED / 2)  # what is lower marks dead slots

    def refuse_nan(self, function: str = "score") -> None:
        found, self._nans = self._nans, []
        if any(map(bool, found)):
            raise self.method.nan_error(function)

    def score(self, entries: Entries) -> Tensor:
        return self._checked("score", self.method.score(entries), entries)

    def _rescored(self, entries: Entries, mass: Tensor) -> Tensor:
        return self._checked("rescore", self.method.rescore(entries, mass), entries)

    def observe_step(self, entries: Entries, mass: Tensor) -> None:
        """Give the entries the attention mass that they have received in a decode step."""
        mass = mass if self.step_weight == 1 else mass * self.step_weight
        entries.attention.copy_(self._rescored(entries, mass.view_as(entries.index)))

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
        seen, budgets = tokens.seen_on_device.to(slots.index.device), state.budgets(index)
        entries = Entries(slots.index, slots.kinds, slots.scores, seen, budgets, self.shared, slots.in_order)
        entries.most_seen, entries.read = max(tokens.seen), partial(_read, layer)
        entries.starts = self._starts.setdefault((tokens, seen.device), {})
        entries.layer, entries.values_are_normalised = layer.spec.rank, layer.spec.normalises_values
        entries.may_hold_answers = not self.is_prompt or slots.counts != tokens.slots.counts
        if self.method.scored:
            self._rescore(entries, tokens, attention, budgets)
        rows = zip(slots.counts, budgets, inputs.slots.counts, strict=True)
        bounded = tuple(min(count, budget) if new else count for count, budget, new in rows)
        if (counts := state.record_shrinking(index, slots.counts, bounded, column)) == slots.counts:
            return
        priority, kinds = self.score(entries), slots.kinds
        if (expired := state.expired(index, slots.index, inputs.seen)) is not None:
            # They go first, and as text they are merged into nothing.
            priority, kinds = priority.masked_fill(expired, EXPIRED), kinds.masked_fill(expired, Kind.TEXT)
        if slots.has_padding:
            priority = priority.masked_fill(slots.index < 0, -math.inf)
        # Ranked from position order, so that ties fall the same way whatever the padding.
        if slots.in_order:
            ranked = priority.argsort(dim=2, descending=True, stable=True)
        else:
            order = slots.index.argsort(dim=2)
            ranked = order.gather(2, priority.gather(2, order).argsort(dim=2, descending=True, stable=True))
        (chosen, survivors), buffers = slots.packed(ranked, counts), layer.buffers
        layer.keep(chosen, survivors)
        if self.method.merges:
            # A row's lone new token is a decoding step, which merges nothing.
            ends = [
                x if new > 1 else n
                for x, n, new in zip(slots.counts, counts, inputs.slots.counts, strict=True)
            ]
            self._merge(layer, buffers, chosen, ranked, kinds, ends)

    def _merge(
        self,
        layer: PrunedLayer,
        buffers: list[Tensor],
        chosen: Tensor,
        ranked: Tensor,
        kinds: Tensor,
        ends: list[int],
    ) -> None:
        """Each row's evicted entries are those of `ranked` from its count to its end."""
        counts = layer.slots.counts
        # An accelerator takes the rows together. A CPU would only lose by their padding.
        for rows in [slice(i, i + 1) for i in range(len(counts))] if ranked.is_cpu else [slice(None)]:
            starts, stops = counts[rows], ends[rows]
            if all(start >= stop for start, stop in zip(starts, stops, strict=True)):
                continue
            evicted, absent = ranked[rows, :, min(starts) : max(stops)], None
            evicted_kinds = kinds[rows].gather(2, evicted)
            if min(starts) < max(starts) or min(stops) < max(stops):
                places = torch.arange(min(starts), max(stops))
                others = (places < torch.tensor(starts)[:, None]) | (places >= torch.tensor(stops)[:, None])
                evicted_kinds.masked_fill_(upload(others[:, None], ranked.device), Kind.TEXT)
                absent = layer.slots.index[rows] < 0
            kept = chosen[rows, :, -max(starts) :]
            keys, values = (buffer[rows] for buffer in buffers)
            layer.overwrite(
                rows, *self.method.merge_evicted(keys, values, kept, evicted, evicted_kinds, absent)
            )

    def _rescore(
        self, entries: Entries, tokens: ActiveTokens, attention: Attention, budgets: list[int]
    ) -> None:
        windows = tuple(
            min(self.method.observation_window(budget, self.is_prompt), new)
            for budget, new in zip(budgets, tokens.slots.counts, strict=True)
        )
        if not any(windows):
            return
        if (tokens, windows) not in self._weights:  # most layers agree, and then they are uploaded once
            from_end = tokens.present.flip(1).cumsum(1).flip(1)
            in_window = tokens.present & (from_end <= torch.tensor(windows)[:, None])
            self._weights[tokens, windows] = QueryWeights(in_window * self.method.query_weights(from_end))
        scores = self._rescored(entries, attention.mass(self._weights[tokens, windows]))
        if not all(windows):
            has_queries = upload(torch.tensor(windows) > 0, scores.device)[:, None, None]
            scores = torch.where(has_queries, scores, entries.attention)
        entries.attention.copy_(scores)


def _read(layer: PrunedLayer, name: str) -> Tensor:
    """The layer's keys, values or positions, for a method that asks for them."""
    if name == "positions":
        return layer.state.positions(layer.spec.index, layer.slots.index)
    return layer.buffers[name == "values"].detach().contiguous()
