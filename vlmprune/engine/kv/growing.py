"""A cache layer that keeps every new entry."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.engine.attention.step import Backend
from vlmprune.engine.kv.group import Decoding, LayerGroup, NewTokens
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.slots import Memo, Slots, once
from vlmprune.engine.kv.workspace import bucket
from vlmprune.spans import Kind

SLOTS_AHEAD = 64  # allocated at a time, which spares each step a copy of the cache


class GrowingLayer(PrunedLayer):
    @property
    def entries(self) -> int:
        return self.slots.width + self.state.unflushed

    @property
    def group_key(self) -> object:
        return type(self), self.slots, self.spec.kind, self.buffers[0].device

    @classmethod
    def group(cls, layers: Sequence[Any], decoding: Decoding) -> LayerGroup:
        return GrowingGroup(layers, decoding)

    @property
    def idle_slots(self) -> int:
        """The unused slots that it may keep between calls. They come out of the memory that pruning saved."""
        width = self.entries - self.packed_width
        return min(SLOTS_AHEAD, max(4, width // 16), (self.state.columns - width) // 2)

    def _index(self) -> Tensor:
        return self._slots_with_new_tokens({}).index

    def _slots_with_new_tokens(self, memo: Memo) -> Slots:
        if not (count := self.state.unflushed):
            return self.slots
        firsts = tuple(seen - count for seen in self.state.tokens_seen(self.spec.index))
        return once(memo, _followed_by_answer, self.slots, firsts, count)

    def flush(self, memo: Memo, is_borrowed: bool) -> None:
        """Record the tokens that decode steps have written. Storage that `is_borrowed` is given up."""
        width = self.entries - self.packed_width
        self.buffers = [x.narrow(2, 0, width) for x in self.storage]
        if is_borrowed or self.storage[0].shape[2] > width + self.idle_slots:
            self.free_spare_memory()
        self.slots = self._slots_with_new_tokens(memo)

    def free_spare_memory(self) -> None:
        if self.storage:
            self._copy_out()


def _followed_by_answer(slots: Slots, firsts: tuple[int, ...], count: int) -> Slots:
    index = torch.tensor(firsts, dtype=torch.int32)[:, None, None] + torch.arange(count, dtype=torch.int32)
    kinds = torch.full_like(index, Kind.ANSWER, dtype=torch.int8)
    return slots.followed_by(Slots(index, kinds, (count,) * len(index)))


class GrowingGroup(LayerGroup):
    """Layers that hold the same tokens. A token at offset `n` is written to slot `start + n` of its row.

    Taking a token back therefore moves nothing: the row's next token overwrites it.
    """

    def __init__(self, layers: Sequence[GrowingLayer], decoding: Decoding) -> None:
        self.layers, self.decoding, self.attention = layers, decoding, decoding.attention
        first = layers[0]
        self.slots, self.device, self.packed_width = first.slots, first.buffers[0].device, first.packed_width
        self.start = first.buffers[0].shape[2]
        self.origin: int | Tensor = self.start  # a tensor when compiled, so that one graph serves any prompt
        self.capacity = 0
        self.storage: list[list[Tensor]] = []
        self.present: Tensor | None = None  # [batch, 1, 1, slots], if any are padding
        # Of the step that is running:
        self.span: slice | None = None  # the slots that it attends to
        self.places: Tensor | int = 0
        self.visible: Tensor | None = None
        self.mask: Tensor | None = None
        if (workspace := decoding.workspace) is not None:
            self.capacity = bucket(self.start + SLOTS_AHEAD)
            self.most_steps = self.capacity - self.start
            self.storage = [layer.move_into(workspace, self.capacity) for layer in layers]
            self.present = workspace.holding((first.spec.index, "present"), self._present())
            self.origin = workspace.holding(
                (first.spec.index, "origin"), self.present.new_full((1,), self.start, dtype=torch.long)
            )

    def _present(self) -> Tensor:
        present = pad(self.slots.present().to(self.device), (0, self.capacity - self.start), value=True)
        return present[:, None, None]

    def reserve(self, reach: int) -> None:
        if (width := self.start + reach) <= self.capacity:
            return
        spare = SLOTS_AHEAD if self.decoding.expects_more else self.layers[0].idle_slots
        self.storage = []  # so that each layer's old memory is freed before the next one is copied
        self.storage = [layer.reserve(width, spare) for layer in self.layers]
        self.capacity = min(keys.shape[2] for keys, _ in self.storage)
        self.present = self._present() if self.slots.has_padding else None

    def begin_step(self, new: NewTokens) -> None:
        self.span = None if new.reach is None else self._span(new, self.start + new.reach)
        places = None if new.offsets is None else new.offsets.to(self.device) + self.origin
        self.places = self.start + new.first if new.first is not None else places  # type: ignore[assignment]
        self.visible = self._visible(new, places)

    def _span(self, new: NewTokens, stop: int) -> slice:
        return slice(0, stop)

    def _visible(self, new: NewTokens, places: Tensor | None) -> Tensor | None:
        """[batch or 1, kv_heads or 1, new, slots], or None if a single token sees every slot of the span."""
        present = self.present
        if present is not None and self.span is not None:
            present = present[..., self.span.start : self.packed_width + self.span.stop]
        if places is None:
            return present
        stop = self.capacity if self.span is None else self.span.stop
        causal = torch.arange(-self.packed_width, stop, device=self.device) <= places[:, None, :, None]
        return causal if present is None else causal & present

    def write(self, member: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        (keys, values), places = self.storage[member], self.places
        for whole, states in ((keys, key), (values, value)):
            if isinstance(places, int):
                whole.narrow(2, places, states.shape[2]).copy_(states)
            else:
                whole.scatter_(2, places[:, None, :, None].expand_as(states), states.to(whole.dtype))
        if (span := self.span) is None:
            return keys, values
        width = span.stop - span.start
        return keys.narrow(2, span.start, width), values.narrow(2, span.start, width)

    def attend(
        self, member: int, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        if self.mask is None and self.visible is not None:
            self.mask = self.attention.mask(self.visible, query, key)
        return self.attention.attend(backend, query, key, value, self.mask, scale)

    def end_step(self) -> None:
        self.places, self.visible, self.mask = 0, None, None

    def flush(self, memo: Memo) -> None:
        self.storage = []
        for layer in self.layers:
            layer.flush(memo, is_borrowed=self.decoding.workspace is not None)
