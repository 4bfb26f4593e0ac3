"""Layers that are scored and evicted together while decoding.

A decoding step is bound by how many kernels it launches. So layers that hold equally many entries share one
`Slots`, with their heads side by side. A full layer has one free slot for the next token, so that eviction
sorts, gathers and allocates nothing.
"""

import math
from collections.abc import Callable
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.slots import Slots

EXPIRED = torch.finfo(torch.float32).min  # the priority of an entry that has left its sliding window


def head_layout(layer: PrunedLayer) -> tuple[torch.device, int, int]:
    """What layers must have in common for their heads to lie side by side."""
    keys = layer.buffers[0]
    return keys.device, keys.shape[1], keys.shape[3]


def group_layers(layers: list[PrunedLayer]) -> list[list[PrunedLayer]]:
    def layout(layer: PrunedLayer) -> object:
        state, spec = layer.state, layer.spec
        return state.cuts_before(spec.index), state.budgets(spec.index), spec.kind, head_layout(layer)

    is_read_only = layers[0].buffers[0].is_inference() and not torch.is_inference_mode_enabled()
    if all(layer.heads is not None for layer in layers) and not is_read_only:
        return [list(group) for _, group in groupby(layers, lambda layer: layer.slots)]
    groups = [list(group) for _, group in groupby(layers, layout)]
    for group in groups:
        for layer in group:
            layer.leave_group()
        shared, heads = Slots.stacked([layer.slots for layer in group]), group[0].buffers[0].shape[1]
        for i, layer in enumerate(group):
            layer.join_group(shared, slice(i * heads, (i + 1) * heads))
    return groups


def read_layers(layers: list[PrunedLayer], slots: Slots, name: str) -> Tensor:
    """The keys, values or positions of layers that share their `slots`, with their heads side by side."""
    if name == "positions":
        return layers[0].state.positions(layers[0].spec.index, slots.index)
    return side_by_side([layer.buffers for layer in layers], name, slots.width)


def side_by_side(buffers: list[list[Tensor]], name: str, width: int) -> Tensor:
    parts = [own[name == "values"].detach() for own in buffers]
    parts = [x if x.shape[2] == width else pad(x, (0, 0, 0, width - x.shape[2])) for x in parts]
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dim=1)


class LayerGroup:
    """For one step. The new token is written to the last slot, and then moves into the evicted entry's."""

    def __init__(self, layers: list[PrunedLayer]) -> None:
        self.layers, self.slots, self.first = layers, layers[0].slots, layers[0].spec.index
        self.depth, self.head_dim = len(layers), layers[0].buffers[0].shape[3]
        self.budgets = layers[0].state.budgets(self.first)

    def read(self, name: str) -> Tensor:
        return read_layers(self.layers, self.slots, name)

    def admit(self, token: Slots) -> None:
        slots = self.slots
        if self.layers[0].has_free_slot:
            slots.index[:, :, -1:], slots.kinds[:, :, -1:] = token.index, token.kinds
            if slots.scores is not None:
                slots.scores[:, :, -1] = 0
            slots.counts = slots.counts_with(token)
        else:
            self.slots = slots.followed_by(token)
            for layer in self.layers:
                layer.join_group(self.slots, layer.heads)

    def evict(self, get_priority: Callable[[], Tensor]) -> None:
        """Evict the entry of lowest priority in each row that is over its budget or its window."""
        slots, state = self.slots, self.layers[0].state
        if self.layers[0].record_past:
            return
        bounded = slots.counts if self.layers[0].is_croppable else tuple(map(min, slots.counts, self.budgets))
        if (
            counts := state.record_shrinking(self.first, slots.counts, bounded, state.columns)
        ) == slots.counts:
            return
        priority, last = get_priority(), slots.width - 1
        if (expired := state.expired(self.first, slots.index, state.lengths)) is not None:
            priority = priority.masked_fill(expired, EXPIRED)
        frees_last = max(counts) == last
        if not slots.has_padding and min(counts) == max(counts):
            self._move_newest(lowest(priority, slots.index), frees_last)
            slots.index[:, :, last:] = -1
        else:
            padding = slots.index < 0
            over = [before > after for before, after in zip(slots.counts, counts, strict=True)]
            evicts = upload(torch.tensor(over), padding.device)[:, None, None]
            # In a row within its budget the token stays, or moves into padding if the last slot must go.
            otherwise = padding.byte().argmax(dim=2, keepdim=True) if frees_last else last
            evicted = lowest(priority.masked_fill(padding, math.inf), slots.index)
            self._move_newest(torch.where(evicts, evicted, otherwise), frees_last)
            slots.index[:, :, last:].masked_fill_(evicts | frees_last, -1)
        slots.counts = counts

    def free_the_last_slot(self) -> None:
        """After static decoding, in which each head's free slot could be any."""
        slots, state = self.slots, self.layers[0].state
        assert slots.free is not None
        self._move_newest(slots.free, frees_last=True)
        slots.index[:, :, -1], slots.free = -1, None
        held = tuple(count + 1 for count in slots.counts)
        state.record_shrinking(self.first, held, tuple(map(min, held, self.budgets)), state.columns)

    def _move_newest(self, destination: Tensor, frees_last: bool) -> None:
        for tensor in self.slots.tensors():
            tensor.scatter_(2, destination, tensor[:, :, -1:].clone())
        slots = destination[..., None].expand(-1, -1, -1, self.head_dim).chunk(self.depth, dim=1)
        for layer, slot in zip(self.layers, slots, strict=True):
            layer.move_newest(slot, frees_last)


def lowest(priority: Tensor, index: Tensor) -> Tensor:
    """[batch, heads, 1]: the slot of least priority; of equals, the later token's."""
    is_lowest = priority == priority.amin(dim=2, keepdim=True)
    return torch.where(is_lowest, index, -1).argmax(dim=2, keepdim=True)
