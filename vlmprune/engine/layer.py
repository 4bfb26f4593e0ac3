"""One layer's cache."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from vlmprune.engine.history import History
from vlmprune.engine.slots import Slots
from vlmprune.errors import UnsupportedError

LEAST_ROOM, MOST_ROOM = 4, 64
NEEDS_ITS_PLAN = (
    "this cache was filled under the plan {plan}, and cannot continue under {other}: "
    "restore that plan, or start again without the cache"
)


class PrunedLayer(CacheLayerMixin):
    """Keys and values in slots, each of which knows its token."""

    is_sliding = False
    supports_early_init = False

    def __init__(self, history: History, number: int) -> None:
        self.history = history
        self.number = number
        self.buffers: list[Tensor] = []  # keys and values
        self.slots: Slots | None = None
        self.room: list[Tensor] = []  # while a cache grows: longer tensors, of which `buffers` are the start
        self.expects_update = False
        # While decoding under a bound (see decoding.py):
        self.heads: slice | None = None  # this layer's part of `slots`
        self.has_spare = False  # whether the last slot of `buffers` and `slots` is free

    def _stored(self, tensor: Tensor) -> Tensor:
        return tensor[:, :, :-1] if self.has_spare else tensor

    def _own(self, tensor: Tensor) -> Tensor:
        return self._stored(tensor if self.heads is None else tensor[:, self.heads])

    @property
    def keys(self) -> Tensor | None:
        self.history.settle()
        return self._stored(self.buffers[0]) if self.buffers else None

    @property
    def values(self) -> Tensor | None:
        self.history.settle()
        return self._stored(self.buffers[1]) if self.buffers else None

    @property
    def positions(self) -> Tensor | None:
        """[batch, kv_heads, stored]: each slot's place among its row's real tokens; -1 for filler."""
        self.history.settle()
        if self.slots is None:
            return None
        positions = self.history.positions(self.number, self._own(self.slots.index))
        return positions.expand(-1, self.buffers[0].shape[1], -1)

    @property
    def is_initialized(self) -> bool:
        return bool(self.buffers)

    @property
    def is_croppable(self) -> bool:
        bound = self.history.plan.bound
        return bound is None or bound.decode == "grow"

    def get_seq_length(self) -> int:
        return self.history.columns

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.history.columns + query_length, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing is allocated ahead: the first `update` brings the tensors."""

    def update(
        self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Store keys and values. The engine keeps `slots` in step, as layers may share them."""
        if not self.expects_update:
            raise UnsupportedError(NEEDS_ITS_PLAN.format(plan=self.history.plan, other="an unpruned model"))
        self.expects_update = False
        return self.append(key_states, value_states)

    def append(self, key_states: Tensor, value_states: Tensor) -> tuple[Tensor, Tensor]:
        new = [key_states, value_states]
        if self.has_spare:
            for buffer, states in zip(self.buffers, new, strict=True):
                buffer[:, :, -1:] = states
            self.has_spare = False
        elif self._has_room(key_states):
            width = self.buffers[0].shape[2]
            for room, states in zip(self.room, new, strict=True):
                room.narrow(2, width, 1).copy_(states)
            self.buffers = [room.narrow(2, 0, width + 1) for room in self.room]
        elif self.buffers:
            self.room = []
            self.buffers = [torch.cat(pair, dim=2) for pair in zip(self.buffers, new, strict=True)]
        else:
            self.buffers = [states.contiguous() for states in new]
        return self.buffers[0], self.buffers[1]

    def _has_room(self, keys: Tensor) -> bool:
        """Growing in place spares each step a copy of the cache. The room comes out of what pruning saved."""
        history = self.history
        if keys.shape[2] != 1 or not self.buffers or torch.is_grad_enabled():
            return False
        width = self.buffers[0].shape[2]
        if self.room and self.room[0].shape[2] > width and self.room[0].is_inference() == keys.is_inference():
            return True
        extra = min(MOST_ROOM, max(LEAST_ROOM, width // 16), (history.columns - width) // 2)
        if extra < 2 or not self.is_croppable or history.windows[self.number] is not None:
            return False
        self.room = [torch.nn.functional.pad(buffer, (0, 0, 0, extra)) for buffer in self.buffers]
        return True

    def replace(self, buffers: list[Tensor], slots: Slots | None) -> None:
        self.buffers, self.slots, self.room = buffers, slots, []

    def move_newest(self, destination: Tensor, frees_last: bool) -> None:
        """Copy the last slot over each head's `destination`, [batch, kv_heads, 1, dim]."""
        for buffer in self.buffers:
            buffer.scatter_(2, destination, buffer[:, :, -1:].clone())
        self.has_spare = frees_last

    def separate(self) -> None:
        """Give up the shared slots and the spare slot of decoding."""
        if self.heads is not None and self.slots is not None:
            self.buffers = [self._stored(buffer) for buffer in self.buffers]
            self.slots = self.slots.map(lambda tensor: self._own(tensor).clone())
            self.heads, self.has_spare = None, False

    def own_index(self, slots: Slots) -> Tensor:
        return slots.index if self.heads is None else slots.index[:, self.heads]

    def take(self, chosen: Tensor, slots: Slots) -> None:
        """Keep the `chosen` slots only, in new tensors, so that the rest is really freed."""
        index = chosen.to(self.buffers[0].device)[..., None]
        self.replace([x.gather(2, index.expand(-1, x.shape[1], -1, x.shape[3])) for x in self.buffers], slots)
