"""A cache layer that a method holds to its budget while decoding.

Each head has one free slot, which takes the new token. The slot of the entry that is then evicted becomes
the free one, so a step moves and allocates nothing. Decoding is bound by kernel launches, so the layers'
slots are stacked and evicted together. Everything that varies is held in tensors, so that one compiled graph
serves every step and request.
"""

import math
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.engine.attention.blocks import product
from vlmprune.engine.attention.formats import additive
from vlmprune.engine.attention.scores import (
    attend_with_probabilities,
    grouped,
    is_plain_float,
    step_probabilities,
)
from vlmprune.engine.attention.step import Backend
from vlmprune.engine.kv.evictor import EXPIRED, Evictor
from vlmprune.engine.kv.group import Decoding, LayerGroup, NewTokens
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.slots import Counts, Memo, Slots, once
from vlmprune.engine.kv.workspace import bucket
from vlmprune.methods.cache.base import Entries
from vlmprune.spans import Kind

NO_WINDOW = 2**30
MASK_ALIGNMENT = 16  # CUDA's attention kernel copies a mask whose rows are not aligned to this


class BoundedLayer(PrunedLayer):
    is_croppable = False
    stacked: Slots | None = None  # once it has decoded: the slots of its group, of which its own are a view
    free: Tensor | None = None  # until the next flush: the free slots of its group
    _heads = slice(None)  # its part of those two

    @property
    def limits(self) -> Counts:
        """By row: the most entries that it may hold."""
        return tuple(map(self.spec.retained, self.state.budgets(self.spec.index)))

    @property
    def is_full(self) -> bool:
        return self.slots.counts == self.limits

    @property
    def can_compile(self) -> bool:
        return self.is_full

    @property
    def group_key(self) -> object:
        keys = self.buffers[0]
        return type(self), keys.device, keys.shape[1], keys.shape[3]

    @classmethod
    def group(cls, layers: Sequence[Any], decoding: Decoding) -> LayerGroup:
        return BoundedGroup(layers, decoding)

    def _index(self) -> Tensor:
        return self.slots.index if self.stacked is None else self.stacked.index[:, self._heads]

    def _read(self, tensor: Tensor) -> Tensor:
        if self.free is not None:  # show a copy, in which the last slot has moved as it will in a flush
            free, last = self.free[:, self._heads], tensor.narrow(2, self.entries, 1)
            tensor = tensor.scatter(2, free if last.ndim == 3 else free[..., None].expand_as(last), last)
        return super()._read(tensor)

    def _replace(self, buffers: list[Tensor], slots: Slots) -> None:
        super()._replace(buffers, slots)
        self.stacked = None

    def view_into(self, stacked: Slots, heads: slice, width: int) -> None:
        """Make its slots and buffers the first `width` of `stacked` and of its storage."""
        self.stacked, self._heads = stacked, heads
        self.slots = stacked.map(lambda x: x[:, heads, :width], self.slots.counts)
        self.buffers = [x.narrow(2, 0, width) for x in self.storage]

    def move_last_to(self, slots: Tensor) -> None:
        """Copy the entry after its own slots over each head's slot in `slots`, [batch, kv_heads, 1, dim]."""
        for whole in self.storage:
            whole.scatter_(2, slots, whole.narrow(2, self.entries, 1).clone())

    def free_spare_memory(self) -> None:
        """Stacking pads the slots of a narrow layer to those of the widest."""
        if self.stacked is not None:
            self.slots, self.stacked = self.slots.map(torch.clone), None

    def leave_workspace(self) -> None:
        self.slots = self.slots.map(torch.clone)
        self._copy_out()

    def change_rows(self, change: Callable[[Tensor], Tensor], rows: list[int], memo: Memo) -> None:
        if self.stacked is None:
            return super().change_rows(change, rows, memo)
        # Beam search does this after every step, so the free slots and the stacking are kept.
        counts, self.storage = self.slots.counts, [change(x) for x in self.storage]
        self.view_into(once(memo, Slots.map, self.stacked, change), self._heads, self.entries)
        self.slots.counts = tuple(counts[row] for row in rows)


class BoundedGroup(LayerGroup):
    """Its tensors are [batch, layers * kv_heads, slots], padded to the width of the widest layer."""

    def __init__(self, layers: Sequence[BoundedLayer], decoding: Decoding) -> None:
        self.layers, self.attention, self.workspace = layers, decoding.attention, decoding.workspace
        self.state = state = layers[0].state
        assert state.plan.bound is not None
        self.evictor = Evictor(state.plan.bound, False, state.budgets(0)[0])
        rows, self.heads, _, self.head_dim = layers[0].buffers[0].shape
        self.depth, self.device, self.name = len(layers), layers[0].slots.index.device, layers[0].spec.index
        is_bucketed = self.workspace is not None and not isinstance(state.plan.bound.budget, int)
        widths = self._bucketed_widths() if is_bucketed else [x.entries + 1 for x in layers]
        self.storage = [
            x.reserve(width, 0) if self.workspace is None else x.move_into(self.workspace, width)
            for x, width in zip(layers, widths, strict=True)
        ]
        stacked = self._stack(max(widths))
        self.index, self.kinds, self.scores = stacked.index, stacked.kinds, stacked.scores

        self.last = self._by_head("last", [[x.entries] * rows for x in layers], torch.long)
        self.free = self._static("free", self.last.clone())
        self.tokens_seen = self._by_head("seen", [state.tokens_seen(x.spec.index) for x in layers])
        budgets = [state.budgets(x.spec.index) for x in layers]
        self.budgets: list[int] | Tensor = [budgets[0][0]] * (rows * self.depth)
        if self.workspace is not None or len({budget for own in budgets for budget in own}) > 1:
            self.budgets = self._by_head("budgets", budgets, torch.long, heads=1).view(-1, 1, 1)
        for layer in layers:
            layer.free = self.free

        self.padding: Tensor | None = None
        if is_bucketed or any(min(x.slots.counts) < max(widths) - 1 for x in layers):
            self.padding = self._static("padding", (self.index < 0).scatter_(2, self.free, False))
        self.is_masked = [is_bucketed or x.slots.has_padding or x.spec.slides for x in layers]
        self.slides = [x.spec.slides for x in layers]
        self._track_positions(rows)
        self._plan_for_rows_with_room()
        # Of the step that is running. Without a window or a workspace, they serve every step.
        self.places: Sequence[Tensor] = ()
        self.hidden: Tensor | None = None
        self.masks: list[Tensor | None] = []
        self.observed: dict[int, Tensor] = {}  # by member: logits, or probabilities if those were computed
        self.scale: float | None = None  # of those logits

    # Laying it out.

    def _bucketed_widths(self) -> list[int]:
        """A fraction gives each prompt its own budget, and each width would need another graph."""
        assert self.state.plan.bound is not None
        # All layers share one bucket, or they would outgrow theirs one at a time. Rounding may add an entry.
        most = bucket(max(row.budget or 0 for row in self.state.rows))
        shares = self.state.plan.bound.layer_budgets(most, self.state.keyed)
        return [max(x.spec.retained(shares[x.spec.rank] + 1), x.entries) + 1 for x in self.layers]

    def _stack(self, width: int) -> Slots:
        """The layers' slots side by side. Those of the previous run serve again if nothing has changed."""
        stacked, parts = self.layers[0].stacked, [x.slots for x in self.layers]
        if stacked is not None and all(x.stacked is stacked for x in self.layers):
            is_writable = torch.is_inference_mode_enabled() or not stacked.index.is_inference()
            if stacked.width == width and is_writable and self.workspace is None:
                return stacked
            parts = [stacked]
        tensors = Slots.stacked(parts, width).tensors()
        index, kinds, *scores = (self._static(f"slots {i}", x) for i, x in enumerate(tensors))
        stacked = Slots(index, kinds, (), scores[0] if scores else None)
        for i, layer in enumerate(self.layers):
            layer.view_into(stacked, slice(i * self.heads, (i + 1) * self.heads), layer.entries)
        return stacked

    def _track_positions(self, rows: int) -> None:
        """A slot's index is not its position if tokens were dropped, and the host must not be asked."""
        self.positions: Tensor | None = None
        self.windows: Tensor | None = None
        if not any(self.slides) and not any(row.gone for row in self.state.rows):
            return
        # Layers between the same two cuts have lost the same tokens.
        runs = [list(x) for _, x in groupby(self.layers, lambda x: self.state.cuts_before(x.spec.index))]
        parts = zip(runs, self.index.split([len(run) * self.heads for run in runs], dim=1), strict=True)
        positions = torch.cat([self.state.positions(run[0].spec.index, own) for run, own in parts], dim=1)
        self.positions = self._static("positions", positions)
        self.lengths = self._by_head("lengths", [self.state.lengths] * self.depth, torch.long)
        if any(self.slides):  # then `positions` and `lengths` follow each step
            windows = [[x.spec.window or NO_WINDOW] * rows for x in self.layers]
            self.windows = self._by_head("windows", windows, torch.long)
        else:
            self.first_seen = self._static("first seen", self.tokens_seen.clone())

    def _plan_for_rows_with_room(self) -> None:
        """A row below its budget evicts nothing. The layout then changes, so the run lasts for one step."""
        self.is_full = [
            [n >= most for n, most in zip(x.slots.counts, x.limits, strict=True)] for x in self.layers
        ]
        self.evicts = any(map(any, self.is_full))
        self.has_room: Tensor | None = None
        self.widens = [
            any(n == x.entries and not full for n, full in zip(x.slots.counts, own, strict=True))
            for x, own in zip(self.layers, self.is_full, strict=True)
        ]
        if all(map(all, self.is_full)):
            return
        self.most_steps, self.has_room = 1, ~self._by_head("full", self.is_full, torch.bool)
        # The new entry stays in the last slot if the layer widens, and otherwise moves into padding.
        self.destination = self.last
        if self.padding is not None and not all(self.widens):
            widens = self._by_head("widens", [[x] for x in self.widens], torch.bool)
            self.destination = torch.where(widens, self.last, self.padding.byte().argmax(dim=2, keepdim=True))

    def _by_head(
        self,
        name: str,
        by_layer: Sequence[Sequence[int]],
        dtype: torch.dtype = torch.int32,
        heads: int | None = None,
    ) -> Tensor:
        """[batch, layers * heads, 1], from each layer's numbers by row."""
        values = torch.tensor(by_layer, dtype=dtype).T.repeat_interleave(heads or self.heads, dim=1)
        return self._static(name, upload(values.contiguous()[..., None], self.device))

    def _static(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if self.workspace is None else self.workspace.holding((self.name, name), tensor)

    # One step.

    def begin_step(self, new: NewTokens) -> None:
        self.index.scatter_(2, self.free, self.tokens_seen)
        self.kinds.scatter_(2, self.free, Kind.ANSWER)
        if self.scores is not None:
            self.scores.scatter_(2, self.free, 0.0)
        self.tokens_seen += 1
        self.hidden = self.padding
        if self.windows is not None and self.positions is not None:
            self.positions.scatter_(2, self.free, self.lengths)
            self.lengths += 1
            expired = self.positions < self.lengths - self.windows
            self.hidden, self.masks = expired if self.padding is None else expired | self.padding, []
        self.places = self.places or self._free_by_layer()

    def _free_by_layer(self) -> Sequence[Tensor]:
        """Views of the free slots, as indices into each layer's keys."""
        return self.free[..., None].expand(-1, -1, -1, self.head_dim).chunk(self.depth, dim=1)

    def write(self, member: int, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        (keys, values), free = self.storage[member], self.places[member]
        if key.dtype != keys.dtype or value.dtype != values.dtype:  # as under autocast
            key, value = key.to(keys.dtype), value.to(values.dtype)
        return keys.scatter_(2, free, key), values.scatter_(2, free, value)

    def _masks(self, dtype: torch.dtype) -> list[Tensor | None]:
        """By layer. They are additive, because SDPA would otherwise convert each of them itself."""
        if (hidden := self.hidden) is None or not any(self.is_masked):
            return [None] * self.depth
        if self.workspace is None:
            hidden = pad(hidden, (0, -hidden.shape[2] % MASK_ALIGNMENT))
        masks = additive(~hidden[:, :, None], dtype).chunk(self.depth, dim=1)
        # Only a window makes a mask differ from head to head.
        return [
            mask[:, : self.heads if slides else 1, :, : keys.shape[2]] if is_masked else None
            for mask, (keys, _), is_masked, slides in zip(
                masks, self.storage, self.is_masked, self.slides, strict=True
            )
        ]

    def attend(
        self, member: int, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        self.masks = self.masks or self._masks(query.dtype)
        mask = self.masks[member]
        if self.evictor.needs_attention and member not in self.observed:  # a layer that shares keys is later
            if is_plain_float(query) and not self.attention.matches_stock:
                # On a CPU the probabilities also give the output. On a GPU the fused kernel is faster.
                output, self.observed[member] = attend_with_probabilities(query, key, value, mask, scale)
                return output, None
            self.observed[member], self.scale = product(grouped(query, key), key.mT), scale
        return self.attention.attend(backend, query, key, value, mask, scale)

    def end_step(self) -> None:
        entries = self._entries()
        if self.observed:
            self.evictor.observe_step(entries, self._mass())
        if self.evicts:
            priority = self.evictor.score(entries).reshape_as(self.index)
            if self.windows is not None and self.positions is not None:
                priority = priority.masked_fill(self.positions <= self.lengths - self.windows, EXPIRED)
            if self.padding is not None:
                priority = priority.masked_fill(self.padding, math.inf)
            self.free.copy_(_lowest(priority, self.index))
        if self.has_room is not None:
            self.free.copy_(torch.where(self.has_room, self.destination, self.free))
        self.observed, self.scale, self.hidden = {}, None, None
        if self.workspace is not None:  # the inputs of a graph must not be views of one another
            self.places, self.masks = (), []

    def _entries(self) -> Entries:
        """What the method scores. Each layer of each row is a row of its own."""

        def by_layer(tensor: Tensor) -> Tensor:
            return tensor.view(-1, self.heads, *tensor.shape[2:])

        scores = None if self.scores is None else by_layer(self.scores)
        seen = self.tokens_seen[:, :: self.heads].reshape(-1, 1, 1)
        tensors = by_layer(self.index), by_layer(self.kinds), scores, seen
        return Entries(*tensors, self.budgets, {}, read=lambda name: by_layer(self._read(name)))

    def _read(self, name: str) -> Tensor:
        if name != "positions":
            return self._side_by_side([own[name == "values"] for own in self.storage], axis=2)
        if self.positions is None or self.windows is not None:
            return self.index.long() if self.positions is None else self.positions
        newer = self.index - self.first_seen
        return torch.where(newer >= 0, newer + self.lengths, self.positions)

    def _side_by_side(self, by_layer: list[Tensor], axis: int) -> Tensor:
        width, later = self.index.shape[2], (0, 0) * (3 - axis)
        parts = [
            x if x.shape[axis] == width else pad(x, (*later, 0, width - x.shape[axis])) for x in by_layer
        ]
        return torch.cat(parts, dim=1)

    def _mass(self) -> Tensor:
        """The attention that each slot has received in this step, averaged over its query heads."""
        joined = self._side_by_side(list(self.observed.values()), axis=3)
        if self.scale is not None:
            joined = step_probabilities(joined.mul_(self.scale), self.hidden)
        return joined.mean(dim=2)

    def check(self) -> None:
        self.evictor.refuse_nan()

    def flush(self, memo: Memo) -> None:
        """Move each layer's last entry into the free slot, so that the entries are contiguous again."""
        stacked, state = self.layers[0].stacked, self.state
        assert stacked is not None
        for tensor in stacked.tensors():
            tensor.scatter_(2, self.free, tensor.gather(2, self.last))
        left = self.index.gather(2, self.last)
        stays = torch.zeros_like(left, dtype=torch.bool) if self.has_room is None else self.has_room
        self.index.scatter_(2, self.last, torch.where(stays & (self.free == self.last), left, -1))
        members = zip(self.layers, self._free_by_layer(), self.is_full, self.widens, strict=True)
        for i, (layer, free, is_full, widens) in enumerate(members):
            if any(is_full) or not widens:
                layer.move_last_to(free)
            layer.free, held = None, tuple(count + 1 for count in layer.slots.counts)
            bounded = tuple(map(min, held, state.budgets(layer.spec.index)))
            layer.slots.counts = state.record_shrinking(layer.spec.index, held, bounded, state.columns)
            if widens:
                layer.view_into(stacked, slice(i * self.heads, (i + 1) * self.heads), layer.entries + 1)
            if self.workspace is not None:
                layer.leave_workspace()


def _lowest(priority: Tensor, index: Tensor) -> Tensor:
    """[batch, heads, 1]: the slot with the lowest priority. In a tie, the later token's is chosen."""
    is_lowest = priority == priority.amin(dim=2, keepdim=True)
    return torch.where(is_lowest, index, -1).argmax(dim=2, keepdim=True)
