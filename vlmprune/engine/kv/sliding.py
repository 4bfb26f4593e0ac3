"""A cache layer whose tokens attend to a sliding window."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.kv.group import Decoding, LayerGroup, NewTokens
from vlmprune.engine.kv.growing import GrowingGroup, GrowingLayer
from vlmprune.engine.kv.slots import Memo, Slots, once

SLIDING_STEPS = 64  # decoding masks the entries that have left the window, and frees them at this interval


class SlidingLayer(GrowingLayer):
    _records_past = False

    @classmethod
    def group(cls, layers: Sequence[Any], decoding: Decoding) -> LayerGroup:
        return SlidingGroup(layers, decoding)

    @property
    def record_past(self) -> bool:
        """While set, entries that leave the window stay until the next crop, which may need them back."""
        return self._records_past

    @record_past.setter
    def record_past(self, records: bool) -> None:
        if not records:
            self.end_crop({})
        self._records_past = records

    def end_chunk(self, column: int, is_prompt: bool, memo: Memo) -> None:
        if not self._records_past:
            self._slide(column, memo)

    def end_crop(self, memo: Memo) -> None:
        if self._records_past and self.buffers:
            self._slide(self.state.columns, memo)

    def flush(self, memo: Memo, is_borrowed: bool) -> None:
        super().flush(memo, is_borrowed)
        self.end_chunk(self.state.columns, False, memo)

    def _slide(self, column: int, memo: Memo) -> None:
        held = self.slots.counts
        if (counts := self.state.record_shrinking(self.spec.index, held, held, column)) == held:
            return
        index, state = self.slots.index, self.state
        expired = None if state.plan.bound is None else state.expired(self.spec.index, index, state.lengths)
        if expired is None:
            self.keep(*once(memo, Slots.newest, self.slots, counts))
        else:  # as in eviction, entries that have left the window tie, and the later ones go first
            rank = torch.where(expired, index, -1).masked_fill_(index < 0, torch.iinfo(index.dtype).max)
            self.keep(*self.slots.packed(rank.argsort(dim=2, stable=True), counts))


class SlidingGroup(GrowingGroup):
    def __init__(self, layers: Sequence[SlidingLayer], decoding: Decoding) -> None:
        slots, state = layers[0].slots, layers[0].state
        if slots.has_padding and not slots.in_order:  # with the padding first, a window is a run of slots
            ordered = slots.newest(slots.counts)
            for layer in layers:
                layer.keep(*ordered)
        super().__init__(layers, decoding)
        self.most_steps, self.spec, self.lengths = SLIDING_STEPS, layers[0].spec, state.lengths
        self.window = self.spec.window or 0
        self.last_offsets: Tensor | None = None

    def _span(self, new: NewTokens, stop: int) -> slice:
        """A single token gets the same keys as in the stock model, and so the same rounding."""
        return slice(max(0, stop - self.window) if new.offsets is None else 0, stop)

    def _visible(self, new: NewTokens, places: Tensor | None) -> Tensor | None:
        assert new.reach is not None and self.span is not None  # a compiled step has no sliding group
        if not self.spec.forgets(max(self.lengths) + new.reach):
            return super()._visible(new, places)
        if self.last_offsets is None or self.last_offsets.shape[3] < self.span.stop:
            self.last_offsets = self._last_offsets()
        last = self.last_offsets[..., self.span]
        if new.offsets is None:
            return last >= new.reach - 1
        offsets = new.offsets.to(self.device)[:, None, :, None]
        causal = super()._visible(new, places)
        return None if causal is None else causal & (last >= offsets)

    def _last_offsets(self) -> Tensor:
        """[batch, kv_heads or 1, 1, slots]: the offset of the last token that sees each; -1 for padding."""
        index = self.slots.index.to(self.device)
        lengths = upload(torch.tensor(self.lengths), self.device)[:, None, None]
        held = self.layers[0].state.positions(self.spec.index, index) - lengths + self.window - 1
        coming = torch.arange(self.capacity - self.start, device=self.device) + (self.window - 1)
        both = [held.masked_fill_(index < 0, -1), coming.expand(*held.shape[:2], -1)]
        return torch.cat(both, dim=2)[:, :, None]
