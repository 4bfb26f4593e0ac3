"""What every cache layer with keys has in common: its keys, values and slots, which change together."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin

from vlmprune.engine.kv.group import Decoding, LayerGroup
from vlmprune.engine.kv.slots import Memo, Slots, once
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.errors import UnsupportedError
from vlmprune.models.layers import LayerSpec

NEEDS_ITS_PLAN = (
    "this cache was filled under the plan {plan}, and cannot continue under {other}: "
    "restore that plan, or start again without the cache"
)
RESHAPED = (
    "each entry of a pruned cache belongs to a token, so one layer's keys and values can be replaced only by "
    "tensors of the same shape: use the whole cache's crop, reset or batch_select_indices"
)


class PrunedLayer(CacheLayerMixin):
    """Keys and values in slots, each of which knows its token. Reading them moves nothing."""

    is_sliding, supports_early_init, is_croppable = False, False, True
    slots: Slots  # set with the first entries

    def __init__(self, state: BatchState, spec: LayerSpec) -> None:
        self.state, self.spec = state, spec
        self.buffers: list[Tensor] = []  # the keys and the values, as of the last flush
        self.storage: list[Tensor] = []  # if it has spare slots: longer tensors, which `buffers` begin

    # What each kind of layer defines.

    @property
    @abstractmethod
    def group_key(self) -> object:
        """Layers with equal keys decode as one group."""

    @classmethod
    @abstractmethod
    def group(cls, layers: Sequence[Any], decoding: Decoding) -> LayerGroup: ...

    @abstractmethod
    def _index(self) -> Tensor:
        """The index of each slot's token, including those that have been written since the last flush."""

    @property
    def entries(self) -> int:
        """The slots in use, padding included."""
        return self.slots.width

    @property
    def packed_width(self) -> int:
        """The quantised slots, which come before those of `buffers`."""
        return 0

    @property
    def is_full(self) -> bool:
        """Whether each further token evicts an entry."""
        return False

    @property
    def can_compile(self) -> bool:
        """Whether its next decode steps can all have one shape."""
        return True

    def end_chunk(self, column: int, is_prompt: bool, memo: Memo) -> None:
        """Called once the layer has attended to a prefill chunk that ends at `column`."""

    def end_crop(self, memo: Memo) -> None:
        """Called once the cache has been cropped."""

    def free_spare_memory(self) -> None:
        """Called when `generate` returns."""

    def attend_sparsely(self, query: Tensor, visible: Tensor, scale: float) -> Tensor | None:
        """One token's attention output if the layer reads only some of its entries, and otherwise None."""
        return None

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

    @property
    def positions(self) -> Tensor | None:
        """[batch, kv_heads, stored]: each slot's place among its row's real tokens; -1 for padding."""
        if not self.buffers:
            return None
        positions = self.state.positions(self.spec.index, self._read(self._index()))
        return positions.expand(-1, self.buffers[0].shape[1], -1)

    def _states(self, number: int) -> Tensor:
        return (self.storage or self.buffers)[number]

    def _read(self, tensor: Tensor) -> Tensor:
        self.state.is_watched = True
        return tensor if tensor.shape[2] == self.entries else tensor[:, :, : self.entries]

    def _assign(self, number: int, tensor: Tensor | None) -> None:
        """Replace the keys or the values, as moving or offloading the cache does."""
        if self.state.unflushed:
            raise UnsupportedError("this cache's keys and values cannot be replaced in the middle of a step")
        if tensor is None or not self.buffers or tensor.shape != self.buffers[number].shape:
            raise UnsupportedError(RESHAPED)
        slots = self.slots
        if tensor.device != slots.index.device:
            slots = slots.map(lambda x: x.to(tensor.device))
        self._replace([tensor if i == number else x for i, x in enumerate(self.buffers)], slots)

    def _refuse_alone(self, *args: Any, **kwargs: Any) -> None:
        raise UnsupportedError(RESHAPED)

    crop = reset = reorder_cache = batch_repeat_interleave = batch_select_indices = _refuse_alone

    @property
    def record_past(self) -> bool:
        """Only a sliding layer has a past to record."""
        return False

    @record_past.setter
    def record_past(self, records: bool) -> None:
        pass

    def activate_past_recording(self, **kwargs: Any) -> None:
        self.record_past = True

    @property
    def is_initialized(self) -> bool:
        return bool(self.buffers)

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

    def tensors(self) -> list[Tensor]:
        """All the tensors that hold its keys and values."""
        return self.buffers

    # Adding entries.

    def append(self, keys: Tensor, values: Tensor, new: Slots, memo: Memo) -> tuple[Tensor, Tensor]:
        """Add the entries of a prefill chunk, and return all that the layer attends to."""
        bound = self.state.plan.bound
        if self.buffers:
            slots = once(memo if bound is None else {}, Slots.followed_by, self.slots, new)
            self._replace(
                [torch.cat(x, dim=2) for x in zip(self.buffers, (keys, values), strict=True)], slots
            )
        else:
            self.dtype, self.device = keys.dtype, keys.device  # where `prefetch` returns it to
            slots = new if bound is None else new.per_head(keys.shape[1], bound.scored, keys.device)
            self._replace([keys.contiguous(), values.contiguous()], slots)
        return self.buffers[0], self.buffers[1]

    def reserve(self, width: int, spare: int) -> list[Tensor]:
        """Storage of at least `width` slots. If it must be allocated, it gets `spare` slots more."""
        old = self.storage or self.buffers
        is_writable = torch.is_inference_mode_enabled() or not old[0].is_inference()
        if not self.storage or old[0].shape[2] < width or not is_writable:
            self._store_in([pad(x, (0, 0, 0, width + spare - x.shape[2])) for x in old])
        return self.storage

    def move_into(self, workspace: Workspace, width: int) -> list[Tensor]:
        """Storage of exactly `width` slots, at the addresses that a compiled step uses."""
        storage, held = [], self.buffers[0].shape[2]
        for number, x in enumerate(self.buffers):
            whole = workspace.take((self.spec.index, number), (*x.shape[:2], width, x.shape[3]), x)
            whole[:, :, :held], whole[:, :, held:] = x, 0  # a mask would not hide a NaN
            storage.append(whole)
        self._store_in(storage)
        return storage

    def _store_in(self, storage: list[Tensor]) -> None:
        self.storage, self.buffers = storage, [x.narrow(2, 0, self.buffers[0].shape[2]) for x in storage]

    # Removing and moving entries.

    def _replace(self, buffers: list[Tensor], slots: Slots) -> None:
        self.buffers, self.slots, self.storage = buffers, slots, []

    def _copy_out(self) -> None:
        """Hold the entries in tensors of their own size, and give up the storage."""
        self._replace([x.clone(memory_format=torch.contiguous_format) for x in self.buffers], self.slots)

    def keep(self, chosen: Tensor, slots: Slots) -> None:
        """Keep only the `chosen` slots, in new tensors, so that the rest is really freed."""
        index = chosen.to(self.buffers[0].device)[..., None]
        self._replace(
            [x.gather(2, index.expand(-1, x.shape[1], -1, x.shape[3])) for x in self.buffers], slots
        )

    def overwrite(self, rows: slice, keys: Tensor, values: Tensor) -> None:
        """Replace the keys and values of all the entries in some rows, as merging does."""
        for buffer, states in zip(self.buffers, (keys, values), strict=True):
            buffer[rows, :, -states.shape[2] :] = states

    def trim(self, memo: Memo, was_cropped: bool) -> None:
        """Free the slots that are padding in every row, or whose tokens were cropped."""
        seen = self.state.tokens_seen(self.spec.index) if was_cropped else None
        if kept := once(memo, Slots.trimmed, self.slots, seen):
            self.keep(*kept)

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        slots = once(memo, Slots.map, self.slots, change, tuple(self.slots.counts[row] for row in rows))
        self._replace([change(buffer) for buffer in self.buffers], slots)
