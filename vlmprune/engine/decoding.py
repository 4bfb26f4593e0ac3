"""The cache stage for one generated token.

A decoding step is bound by how many operations it launches. So layers that hold equally many entries
share one `Slots`, with their heads side by side, and are scored and evicted together when the step ends.

Full layers keep a spare slot at the end. The new token is written there, attends, and then moves into the
slot of the entry that it evicts: nothing is sorted, gathered or allocated.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor

from vlmprune.engine.attention import step_logits, step_probabilities
from vlmprune.engine.eviction import EXPIRED
from vlmprune.engine.feed import Feed
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.sight import Sight
from vlmprune.engine.slots import Slots
from vlmprune.methods import CacheMethod
from vlmprune.methods.cache.base import Entries


class Decoding:
    def __init__(
        self,
        method: CacheMethod,
        layers: list[PrunedLayer],
        feed: Callable[[int], Feed],
        sight: Callable[[int], Sight | None],
    ) -> None:
        self.method, self.feed, self.sight, self.history = method, feed, sight, layers[0].history
        self.evicts = method.decode == "bounded"
        self.scores = self.evicts and method.observers(self.history.rows[0].budget or 0, is_prompt=False) > 0
        self.logits: list[Tensor] = []
        first = layers[0].buffers[0]
        is_frozen = first.is_inference() and not torch.is_inference_mode_enabled()
        if is_frozen or layers[0].heads is None:
            for layer in layers:
                layer.separate()
            self.groups = [_stack(list(group)) for _, group in groupby(layers, self._layout)]
        else:
            self.groups = [list(group) for _, group in groupby(layers, lambda layer: layer.slots)]
        for group in self.groups:
            _admit(group, feed(group[0].number).slots)

    def _layout(self, layer: PrunedLayer) -> object:
        history, number = self.history, layer.number
        return (
            history.cuts_before(number),
            history.budgets(number),
            history.windows[number],
            layer.buffers[0].device,
        )

    def observe(self, query: Tensor, key: Tensor, scale: float) -> None:
        if self.scores:
            self.logits.append(step_logits(query, key, scale))  # now, while the keys are in the CPU's cache

    def finish(self) -> None:
        for group in self.groups:
            if self.evicts or self.history.windows[group[0].number] is not None:
                self._bound(group)

    def _bound(self, group: list[PrunedLayer]) -> None:
        history, first, slots = self.history, group[0].number, group[0].slots
        assert slots is not None
        budgets = history.budgets(first)
        entries = Entries(slots.index, slots.kinds, slots.scores_or_index, self.feed(first).given, budgets)
        if self.scores:
            logits = torch.cat(self.logits[first : first + len(group)], dim=1)
            unseen = slots.index[:, :1] < 0 if slots.has_filler else None
            if (sight := self.sight(first)) is not None:
                unseen = ~sight.visible(slots.index)[:, :, 0]
            received = step_probabilities(logits, unseen).mean(dim=2)
            slots.scores = entries.scores = self.method.rescore(entries, received)
        bounded = tuple(map(min, slots.counts, budgets)) if self.evicts else slots.counts
        if (counts := history.shrink(first, slots.counts, bounded, history.columns)) == slots.counts:
            return
        priority = self.method.priority(entries)
        if (expired := history.expired(first, slots.index, [row.length for row in history.rows])) is not None:
            priority = priority.masked_fill(expired, EXPIRED)
        _replace_one(group, slots, priority, counts)


def _stack(group: list[PrunedLayer]) -> list[PrunedLayer]:
    shared = Slots.side_by_side([layer.slots for layer in group if layer.slots is not None])
    heads = group[0].buffers[0].shape[1]
    for i, layer in enumerate(group):
        layer.slots, layer.heads = shared, slice(i * heads, (i + 1) * heads)
    return group


def _admit(group: list[PrunedLayer], token: Slots) -> None:
    slots = group[0].slots
    assert slots is not None
    if group[0].has_spare:
        slots.index[:, :, -1:], slots.kinds[:, :, -1:] = token.index, token.kinds
        if slots.scores is not None:
            slots.scores[:, :, -1] = 0
        slots.counts = slots.counts_with(token)
    else:
        slots = slots.followed_by(token)
        for layer in group:
            layer.slots = slots


def _replace_one(group: list[PrunedLayer], slots: Slots, priority: Tensor, counts: tuple[int, ...]) -> None:
    """In each row that is over its budget, the new token leaves the last slot for an evicted entry's."""
    last = slots.width - 1
    frees_last = max(counts) == last
    vacates: Tensor | bool = True
    if not slots.has_filler and min(counts) == max(counts):
        destination = lowest(priority, slots.index)
    else:
        filler = slots.index < 0
        over = [before > after for before, after in zip(slots.counts, counts, strict=True)]
        evicts = torch.tensor(over).to(filler.device, non_blocking=True)[:, None, None]
        # A row within its budget evicts nothing: its token stays, or moves into filler if the slot must go.
        otherwise = filler.byte().argmax(dim=2, keepdim=True) if frees_last else last
        destination = torch.where(
            evicts, lowest(priority.masked_fill(filler, math.inf), slots.index), otherwise
        )
        vacates = frees_last or evicts

    move_newest(group, destination, frees_last)
    if isinstance(vacates, Tensor):
        slots.index[:, :, last:].masked_fill_(vacates, -1)
    else:
        slots.index[:, :, last:] = -1
    slots.counts = counts


def move_newest(group: list[PrunedLayer], destination: Tensor, frees_last: bool) -> None:
    """Copy the last slot over each head's `destination`."""
    assert group[0].slots is not None
    for tensor in group[0].slots.tensors():
        tensor.scatter_(2, destination, tensor[:, :, -1:].clone())
    by_layer = (
        destination[..., None].expand(-1, -1, -1, group[0].buffers[0].shape[3]).chunk(len(group), dim=1)
    )
    for layer, slot in zip(group, by_layer, strict=True):
        layer.move_newest(slot, frees_last)


def lowest(priority: Tensor, index: Tensor) -> Tensor:
    """[batch, heads, 1]: the slot of least priority; of equals, the later token's."""
    is_lowest = priority == priority.amin(dim=2, keepdim=True)
    return torch.where(is_lowest, index, -1).argmax(dim=2, keepdim=True)
