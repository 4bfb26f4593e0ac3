"""One layer's keys, values and slots, which change together."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.errors import UnsupportedError
from vlmprune.models.layers import LayerSpec
from vlmprune.spans import Kind

LEAST_GROWTH, MOST_GROWTH = 4, 64  # slots that are allocated ahead
NEEDS_ITS_PLAN = (
    "this cache was filled under the plan {plan}, and cannot continue under {other}: "
    "restore that plan, or start again without the cache"
)
RESHAPED = (
    "each entry of a pruned cache belongs to a token, so one layer's keys and values can be replaced only by "
    "tensors of the same shape: use the whole cache's crop, reset or batch_select_indices"
)
Result = TypeVar("Result")
Memo = dict[tuple[Any, ...], Any]
"""For one change to all layers: those that share their slots compute it once, and go on sharing them."""


def once(memo: Memo, change: Callable[..., Result], *arguments: Any) -> Result:
    if (key := (change, *arguments)) not in memo:
        memo[key] = change(*arguments)
    result: Result = memo[key]
    return result


def _with_answer(slots: Slots, firsts: tuple[int, ...], count: int) -> Slots:
    index = torch.tensor(firsts, dtype=torch.int32)[:, None, None] + torch.arange(count, dtype=torch.int32)
    kinds = torch.full_like(index, Kind.ANSWER, dtype=torch.int8)
    return slots.followed_by(Slots(index, kinds, (count,) * len(index)))


class PrunedLayer(CacheLayerMixin):
    """Keys and values in slots, each of which knows its token. Reading them moves nothing."""

    is_sliding = False
    supports_early_init = False
    slots: Slots  # set with the first entries

    def __init__(self, state: BatchState, spec: LayerSpec) -> None:
        self.state, self.spec = state, spec
        self.buffers: list[Tensor] = []  # keys and values
        self.heads: slice | None = None  # this layer's part of `slots`, while it is in a `LayerGroup`
        self.has_free_slot = False  # whether `buffers` and `slots` have one slot for the next token
        self._capacity: list[Tensor] = []  # while it grows: longer tensors, of which `buffers` are the start
        self._records_past = False

    # The interface of a transformers cache layer.

    @property
    def keys(self) -> Tensor | None:
        return self._read(self._states(0)) if self.buffers else None

    @keys.setter
    def keys(self, keys: Tensor | None) -> None:
        self._assign(0, keys)

    @property
    def values(self) -> Tensor | None:
        return self._read(self._states(1)) if self.buffers else None

    @values.setter
    def values(self, values: Tensor | None) -> None:
        self._assign(1, values)

    def _states(self, number: int) -> Tensor:
        return self.buffers[number]

    def _assign(self, number: int, tensor: Tensor | None) -> None:
        """As moving or offloading the cache does."""
        if self.state.unflushed:
            raise UnsupportedError("this cache's keys and values cannot be replaced in the middle of a step")
        if tensor is None or not self.buffers or tensor.shape != self._read(self.buffers[number]).shape:
            raise UnsupportedError(RESHAPED)
        self.leave_group()
        slots = (
            self.slots
            if tensor.device == self.slots.index.device
            else self.slots.map(lambda x: x.to(tensor.device))
        )
        self._replace([tensor if i == number else x for i, x in enumerate(self.buffers)], slots)

    def _refuse_alone(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(RESHAPED)

    crop = reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse_alone

    @property
    def record_past(self) -> bool:
        """While set, a sliding layer keeps what leaves its window until a crop, which may undo drafts."""
        return self._records_past

    @record_past.setter
    def record_past(self, records: bool) -> None:
        if not records:
            self.slide_late({})
        self._records_past = records and self.spec.slides and self.is_croppable

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    @property
    def positions(self) -> Tensor | None:
        """[batch, kv_heads, stored]: each slot's place among its row's real tokens; -1 for padding."""
        if not self.buffers:
            return None
        index = self._read(self.own(self._flushed_slots({}).index))
        return self.state.positions(self.spec.index, index).expand(-1, self.buffers[0].shape[1], -1)

    @property
    def is_initialized(self) -> bool:
        return bool(self.buffers)

    @property
    def is_croppable(self) -> bool:
        return not self.state.plan.evicts_while_decoding

    def get_seq_length(self) -> int:
        return self.state.columns

    def get_max_length(self) -> int:
        return -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.state.columns + query_length, 0

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """Nothing is allocated ahead: the first entries bring the tensors."""

    def update(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Reached only outside a plan, where nothing says which tokens the keys belong to."""
        raise UnsupportedError(NEEDS_ITS_PLAN.format(plan=self.state.plan, other="an unpruned model"))

    @property
    def packed_width(self) -> int:
        """The slots that come before those of `buffers`."""
        return 0

    def tensors(self) -> list[Tensor]:
        """All that holds its keys and values."""
        return self.buffers

    def own(self, tensor: Tensor) -> Tensor:
        """This layer's heads of a tensor of `slots`."""
        return tensor if self.heads is None else tensor[:, self.heads]

    def _read(self, tensor: Tensor) -> Tensor:
        """Without the free slot, as a flush would leave it."""
        self.state.is_watched = True
        if self.slots.free is not None:
            free = self.own(self.slots.free)
            last = tensor[:, :, -1:]
            tensor = tensor.scatter(2, free if last.ndim == 3 else free[..., None].expand_as(last), last)
        return tensor[:, :, :-1] if self.has_free_slot else tensor

    # Adding entries.

    def append(self, keys: Tensor, values: Tensor, new: Slots, memo: Memo) -> tuple[Tensor, Tensor]:
        bound = self.state.plan.bound
        if not self.buffers:
            self.dtype, self.device = keys.dtype, keys.device  # where `prefetch` returns it to
            self.slots = new if bound is None else new.per_head(keys.shape[1], bound.scored, keys.device)
        else:
            self.slots = once(memo if bound is None else {}, Slots.followed_by, self.slots, new)
        return self.write(keys, values)

    def write(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store entries whose slots are recorded for several layers at once, by their group or by `flush`."""
        new = [keys, values]
        if self.has_free_slot:
            for buffer, states in zip(self.buffers, new, strict=True):
                buffer[:, :, -1:] = states
            self.has_free_slot = False
        elif self._grows_in_place(keys):
            width = self.buffers[0].shape[2]
            for whole, states in zip(self._capacity, new, strict=True):
                whole.narrow(2, width, 1).copy_(states)
            self.extend_into(self._capacity)
        elif self.buffers:
            self._replace(
                [torch.cat(pair, dim=2) for pair in zip(self.buffers, new, strict=True)], self.slots
            )
        else:
            self.buffers = [states.contiguous() for states in new]
        return self.buffers[0], self.buffers[1]

    def _grows_in_place(self, keys: Tensor) -> bool:
        """That spares each step a copy of the cache. The extra capacity comes out of what pruning saved."""
        if keys.shape[2] != 1 or not self.buffers or torch.is_grad_enabled():
            return False
        width, whole = self.buffers[0].shape[2], self._capacity[0] if self._capacity else None
        if whole is not None and whole.shape[2] > width and whole.is_inference() == keys.is_inference():
            return True
        extra = min(MOST_GROWTH, max(LEAST_GROWTH, width // 16), (self.state.columns - width) // 2)
        if extra < 2 or not self.is_croppable or self.spec.slides:
            return False
        self._capacity = [torch.nn.functional.pad(buffer, (0, 0, 0, extra)) for buffer in self.buffers]
        return True

    def flush(self, memo: Memo) -> None:
        """Record the slots of the tokens that the decode loop has appended."""
        self.slots = self._flushed_slots(memo)

    def _flushed_slots(self, memo: Memo) -> Slots:
        if (count := self.packed_width + self.buffers[0].shape[2] - self.slots.width) <= 0:
            return self.slots
        firsts = tuple(seen - self.state.unflushed for seen in self.state.tokens_seen(self.spec.index))
        return once(memo, _with_answer, self.slots, firsts, count)

    # Removing and moving entries.

    def _replace(self, buffers: list[Tensor], slots: Slots) -> None:
        self.buffers, self.slots, self._capacity = buffers, slots, []

    def keep(self, chosen: Tensor, slots: Slots) -> None:
        """Keep the `chosen` slots only, in new tensors, so that the rest is really freed."""
        index = chosen.to(self.buffers[0].device)[..., None]
        self._replace(
            [x.gather(2, index.expand(-1, x.shape[1], -1, x.shape[3])) for x in self.buffers], slots
        )

    def overwrite(self, rows: slice, keys: Tensor, values: Tensor) -> None:
        """Replace the keys and values of all of some rows' entries, as merging does."""
        for buffer, states in zip(self.buffers, (keys, values), strict=True):
            buffer[rows, :, -states.shape[2] :] = states

    def slide(self, column: int, memo: Memo) -> None:
        """Drop the entries that have left the layer's window, if it has one."""
        if self.spec.slides and not self._records_past:
            self._slide(column, memo)

    def slide_late(self, memo: Memo) -> None:
        """Drop those that were kept while recording the past."""
        if self._records_past and self.buffers:
            self.leave_group()
            self._slide(self.state.columns, memo)

    def _slide(self, column: int, memo: Memo) -> None:
        held = self.slots.counts
        if (counts := self.state.record_shrinking(self.spec.index, held, held, column)) != held:
            self.keep(*once(memo, Slots.newest, self.slots, counts))

    def trim(self, memo: Memo, was_cropped: bool) -> None:
        """Free the slots that are padding in every row, or whose tokens were cropped."""
        self.leave_group()
        seen = self.state.tokens_seen(self.spec.index) if was_cropped else None
        if kept := once(memo, Slots.trimmed, self.slots, seen):
            self.keep(*kept)

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        slots = once(memo, Slots.map, self.slots, change, tuple(self.slots.counts[row] for row in rows))
        self._replace([change(buffer) for buffer in self.buffers], slots)

    # In a workspace, for compiled decoding.

    def move_into(self, workspace: Workspace, width: int) -> list[Tensor]:
        """Keys and values of that `width`, of which `buffers` are now the start."""
        whole, held = [], self.buffers[0].shape[2]
        for number, buffer in enumerate(self.buffers):
            whole.append(
                workspace.take((self.spec.index, number), (*buffer.shape[:2], width, buffer.shape[3]), buffer)
            )
            whole[-1][:, :, :held], whole[-1][:, :, held:] = buffer, 0  # a mask would not hide a NaN
        self._replace([x[:, :, :held] for x in whole], self.slots)
        return whole

    def extend_into(self, whole: list[Tensor]) -> None:
        """By the entry that has been written after them."""
        self.buffers = [x.narrow(2, 0, self.buffers[0].shape[2] + 1) for x in whole]

    def move_out(self) -> None:
        self._replace([x.clone(memory_format=torch.contiguous_format) for x in self.buffers], self.slots)

    # As a member of a `LayerGroup`, which changes the shared slots.

    def join_group(self, slots: Slots, heads: slice | None) -> None:
        self.slots, self.heads = slots, heads

    def move_newest(self, destination: Tensor, frees_last: bool) -> None:
        """Copy the last slot over each head's `destination`, [batch, kv_heads, 1, dim]."""
        for buffer in self.buffers:
            buffer.scatter_(2, destination, buffer[:, :, -1:].clone())
        self.has_free_slot = frees_last

    def leave_group(self) -> None:
        if self.heads is not None:
            stored = slice(self.slots.width - self.has_free_slot)
            self.buffers = [buffer[:, :, stored] for buffer in self.buffers]
            self.slots = self.slots.map(lambda tensor: self.own(tensor)[:, :, stored].clone())
            self.heads, self.has_free_slot = None, False
