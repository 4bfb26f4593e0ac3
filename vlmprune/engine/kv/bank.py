"""Full layers during static decoding: one free slot for each head, and one eviction for them all.

The evicted entry's slot becomes the free one, so nothing moves. All that changes from step to step, or from
request to request, is in tensors, so that one compiled graph serves them all.
"""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.engine.kv.group import EXPIRED, LayerGroup, group_layers, head_layout, lowest, side_by_side
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.workspace import Workspace, bucket
from vlmprune.spans import Kind

NO_WINDOW = 2**30


def banks_of(layers: list[PrunedLayer], workspace: Workspace | None) -> list["Bank"]:
    """A bank pads its layers' slots to one width. That saves launches, which a CPU does not wait for."""
    groups = [LayerGroup(members) for members in group_layers(layers)]
    if workspace is None and groups[0].slots.index.is_cpu:
        return [Bank([group], None) for group in groups]
    alike: dict[object, list[LayerGroup]] = {}
    for group in groups:
        alike.setdefault(head_layout(group.layers[0]), []).append(group)
    return [Bank(members, workspace) for members in alike.values()]


class Bank:
    """Its tensors are [batch, layers * kv_heads, width], and its groups' slots are views of them."""

    def __init__(self, groups: Sequence[LayerGroup], workspace: Workspace | None) -> None:
        self.groups, self.layers = groups, [layer for group in groups for layer in group.layers]
        first, self.state = self.layers[0], self.layers[0].state
        rows, self.heads, _, self.head_dim = first.buffers[0].shape
        self.depth, self.device = len(self.layers), first.slots.index.device
        self._workspace, self._name = workspace, first.spec.index
        self._is_copy = len(groups) > 1 or workspace is not None
        self.widths = self._widths()
        self.index, self.kinds, *scores = self._joined_slots()
        self.scores = scores[0] if scores else None
        self.buffers = [
            self._buffers(layer, width) for layer, width in zip(self.layers, self.widths, strict=True)
        ]

        heads = self.heads
        self.free = self._by_head(
            "free", [[x.slots.width - 1] * rows for x in self.layers], heads, torch.long
        )
        self.tokens_seen = self._by_head(
            "seen", [self.state.tokens_seen(x.spec.index) for x in self.layers], heads
        )
        budgets = [self.state.budgets(x.spec.index) for x in self.layers]
        self.budgets: list[int] | Tensor = [budgets[0][0]] * (rows * self.depth)
        if workspace is not None or len({budget for own in budgets for budget in own}) > 1:
            self.budgets = self._by_head("budgets", budgets, 1, torch.long).view(-1, 1, 1)

        is_padded = self._is_bucketed or any(min(x.slots.counts) < max(self.widths) - 1 for x in groups)
        self.padding = (
            self._static("padding", (self.index < 0).scatter_(2, self.free, False)) if is_padded else None
        )
        # Where layers slide: each slot's position, and each head's window and next position.
        self.positions: Tensor | None = None
        if any(layer.spec.slides for layer in self.layers):
            self.positions = self._static("positions", self._positions_now())
            windows = [[layer.spec.window or NO_WINDOW] * rows for layer in self.layers]
            self.windows = self._by_head("windows", windows, heads, torch.long)
            self.lengths = self._by_head("lengths", [self.state.lengths] * self.depth, heads, torch.long)
        # Where tokens were dropped, an index is no position. These give one with no help from the host.
        self._at_first: list[Tensor] = []
        if self.positions is None and any(row.gone for row in self.state.rows):
            self._at_first = [
                self._static("first positions", self._positions_now()),
                self._static("first seen", self.tokens_seen.clone()),
                self._by_head("first lengths", [self.state.lengths] * self.depth, heads, torch.long),
            ]
        for group, free in zip(groups, self._split(self.free), strict=True):
            group.slots.free = free

    # Laying it out.

    @property
    def _is_bucketed(self) -> bool:
        """A fraction gives each prompt a budget of its own, and each width would be another graph."""
        assert self.state.plan.bound is not None
        return self._workspace is not None and not isinstance(self.state.plan.bound.budget, int)

    def _widths(self) -> list[int]:
        """Of each layer's keys."""
        own, method = [layer.slots.width for layer in self.layers], self.state.plan.bound
        if not self._is_bucketed or method is None:
            return own
        # One bucket for all layers, or they would outgrow theirs one at a time. Rounding may add an entry.
        shares = method.layer_budgets(
            bucket(max(row.budget or 0 for row in self.state.rows)), self.state.keyed
        )
        return [
            max(x.spec.retained(shares[x.spec.rank] + 1) + 1, n)
            for x, n in zip(self.layers, own, strict=True)
        ]

    def _positions_now(self) -> Tensor:
        parts = zip(self.groups, self._split(self.index), strict=True)
        return torch.cat([self.state.positions(group.first, own) for group, own in parts], dim=1)

    def _joined_slots(self) -> list[Tensor]:
        if not self._is_copy:
            return self.groups[0].slots.tensors()
        joined, width = [], max(self.widths)
        for number, parts in enumerate(zip(*(group.slots.tensors() for group in self.groups), strict=True)):
            padded = [pad(x, (0, width - x.shape[2]), value=-1 if number == 0 else 0) for x in parts]
            joined.append(self._static(f"slots {number}", torch.cat(padded, dim=1)))
        for group, *views in zip(self.groups, *map(self._split, joined), strict=True):
            group.slots.assign([view[:, :, : group.slots.width] for view in views])
        return joined

    def _split(self, tensor: Tensor) -> list[Tensor]:
        """By group."""
        ends = [0, *accumulate(group.slots.index.shape[1] for group in self.groups)]
        return [tensor[:, start:stop] for start, stop in pairwise(ends)]

    def _buffers(self, layer: PrunedLayer, width: int) -> list[Tensor]:
        return layer.buffers if self._workspace is None else layer.move_into(self._workspace, width)

    def _by_head(
        self, name: str, by_layer: Sequence[Sequence[int]], heads: int, dtype: torch.dtype = torch.int32
    ) -> Tensor:
        """[batch, layers * heads, 1], from each layer's numbers by row."""
        values = torch.tensor(by_layer, dtype=dtype).T.repeat_interleave(heads, dim=1).contiguous()[..., None]
        return self._static(name, upload(values, self.device))

    def _static(self, name: str, tensor: Tensor) -> Tensor:
        return tensor if self._workspace is None else self._workspace.holding((self._name, name), tensor)

    # One step.

    def free_by_layer(self) -> tuple[Tensor, ...]:
        """Views of the free slots, as indices into each layer's keys."""
        return self.free[..., None].expand(-1, -1, -1, self.head_dim).chunk(self.depth, dim=1)

    def admit_next(self) -> None:
        self.index.scatter_(2, self.free, self.tokens_seen)
        self.kinds.scatter_(2, self.free, Kind.ANSWER)
        if self.scores is not None:
            self.scores.scatter_(2, self.free, 0.0)
        self.tokens_seen += 1
        if self.positions is not None:
            self.positions.scatter_(2, self.free, self.lengths)
            self.lengths += 1

    def hidden(self) -> Tensor | None:
        """The slots that the newest token does not see."""
        if self.positions is None:
            return self.padding
        expired = self.positions < self.lengths - self.windows
        return expired if self.padding is None else expired | self.padding

    def write(self, member: int, free: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[member]
        if key.dtype != keys.dtype or value.dtype != values.dtype:  # as under autocast
            key, value = key.to(keys.dtype), value.to(values.dtype)
        return keys.scatter_(2, free, key), values.scatter_(2, free, value)

    def read(self, name: str) -> Tensor:
        """The keys, values or positions of all its layers."""
        if name != "positions":
            return side_by_side(self.buffers, name, self.index.shape[2])
        if not self._at_first:
            return self.index.long() if self.positions is None else self.positions
        positions, seen, lengths = self._at_first
        return torch.where(self.index >= seen, self.index - seen + lengths, positions)

    def evict(self, get_priority: Callable[[], Tensor]) -> None:
        priority = get_priority()
        if self.positions is not None:
            priority = priority.masked_fill(self.positions <= self.lengths - self.windows, EXPIRED)
        priority = priority if self.padding is None else priority.masked_fill(self.padding, math.inf)
        self.free.copy_(lowest(priority, self.index))

    def flush(self) -> None:
        """Make the last slot the free one again, in tensors that are the cache's own."""
        for group in self.groups:
            if self._is_copy:
                group.slots.assign(
                    [x.clone(memory_format=torch.contiguous_format) for x in group.slots.tensors()]
                )
            for layer in group.layers if self._workspace is not None else ():
                layer.move_out()
            group.free_the_last_slot()
