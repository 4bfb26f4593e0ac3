"""Decoding steps that evict nothing: on a cache that grows, or in a workspace with room to spare."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.engine.attention.masks import additive, mask_format, step_mask
from vlmprune.engine.attention.scores import attend_once
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.keyless import StaticStates
from vlmprune.engine.kv.layer import Memo, PrunedLayer
from vlmprune.engine.kv.quantised import PackedLayer
from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.kv.workspace import Workspace, bucket
from vlmprune.engine.passes import Backend, Stock

SLIDING_STEPS = 64  # a sliding layer hides what has left its window, and drops it after so many steps
LEAST_ROOM = 64  # for new entries, in a workspace
Kind = tuple[Slots, int | None]


class AppendingDecode:
    def __init__(self, layers: list[PrunedLayer], backend: str, like: Tensor) -> None:
        self.backend, self.like, state = backend, like, layers[0].state
        self.layers = {layer.spec.index: layer for layer in layers}
        # A request that has lost nothing stays identical to stock, rounding included.
        self.is_direct = backend == "sdpa" and state.has_lost
        self.slides = any(layer.spec.slides for layer in layers)
        # Layers share a mask if they hold the same tokens, and have the same window.
        self.kinds = {
            x.index: (self.layers[x.source].slots, x.window) for x in state.layers if x.source is not None
        }
        sources = {x.index: self.layers[x.source] for x in state.layers if x.source is not None}
        self.packed = {i: x for i, x in sources.items() if isinstance(x, PackedLayer)}
        self.present: dict[Kind, Tensor] = {}
        self.last_steps: dict[Kind, Tensor] = {}
        for kind, layer in {self.kinds[i]: layer for i, layer in self.layers.items()}.items():
            if layer.spec.forgets(max(state.lengths) + SLIDING_STEPS):
                self.last_steps[kind] = _last_steps(layer)
            elif layer.slots.has_padding:
                self.present[kind] = layer.slots.present()
        self.masks: dict[Kind, Tensor] = {}
        self.steps = 0

    @property
    def has_capacity(self) -> bool:
        return not self.slides or self.steps < SLIDING_STEPS

    def step(self, stock: Stock, inputs: dict[str, Any]) -> Any:
        self.present = {kind: pad(present, (0, 1), value=True) for kind, present in self.present.items()}
        visible = {
            kind: x[:, : kind[0].width + self.steps + 1] >= self.steps for kind, x in self.last_steps.items()
        }
        form = mask_format(self.backend)
        self.masks = {kind: step_mask(x, form, self.like) for kind, x in (self.present | visible).items()}
        self.steps += 1
        return stock(**inputs)

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer].write(key, value)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        mask = self.masks.get(kind := self.kinds[module.layer_idx])
        if (packed := self.packed.get(module.layer_idx)) is not None:
            step = (query, key, value, self.present.get(kind), scale)
            if packed.reads_some:
                return packed.attend_to_some(*step), None
            if self.backend == "sdpa" and (output := packed.attend_fused(*step)) is not None:
                return output, None
            key, value = packed.unpacked(key, value)
        if mask is not None and mask.device != query.device:
            mask = self.masks[kind] = mask.to(query.device)
        if self.is_direct:
            return attend_once(query, key, value, mask, scale), None
        return backend(self.backend)(query, key, value, mask)

    def flush(self) -> None:
        memo: Memo = {}
        for layer in self.layers.values():
            layer.flush(memo)
            layer.slide(layer.state.columns, memo)


def _last_steps(layer: PrunedLayer) -> Tensor:
    """[batch, slots and those to come]: the last step from now that sees each; -1 for padding."""
    state, index, window = layer.state, layer.slots.index, layer.spec.window or 0
    lengths = upload(torch.tensor(state.lengths), index.device)[:, None]
    held = (state.positions(layer.spec.index, index)[:, 0] - lengths + window - 1).masked_fill(
        index[:, 0] < 0, -1
    )
    coming = torch.arange(window - 1, window - 1 + SLIDING_STEPS, device=index.device)
    return torch.cat([held, coming.expand(len(held), -1)], dim=1)


class StaticAppending:
    """The same steps with one shape, to be compiled. It stands in for the cache as well."""

    def __init__(self, cache: PrunedCache, decoder: Any, like: Tensor) -> None:
        layers = cache.kv_layers
        self.layers, self.workspace, self.dtype = layers, Workspace.borrow(decoder, self), like.dtype
        self.states = StaticStates(cache.layers, self.workspace)
        self.ranks = [cache.state.rank_of_source(x.index) for x in cache.state.layers]
        self.buffers = [x.move_into(self.workspace, bucket(x.slots.width + LEAST_ROOM)) for x in layers]
        self.room = min(
            keys.shape[2] - x.slots.width for x, (keys, _) in zip(layers, self.buffers, strict=True)
        )
        # Layers that hold the same tokens share a mask, and the place of the next.
        self.present: list[Tensor] = []
        self.next: list[Tensor] = []
        self.kinds: list[int] = []  # by layer with keys
        numbers: dict[object, int] = {}
        for layer, (keys, _) in zip(layers, self.buffers, strict=True):
            slots, name = layer.slots, layer.spec.index
            if (slots, keys.device) not in numbers:
                numbers[slots, keys.device] = len(numbers)
                present = pad(slots.present(), (0, keys.shape[2] - slots.width)).to(keys.device)
                self.present.append(self.workspace.holding((name, "present"), present))
                self.next.append(
                    self.workspace.holding(
                        (name, "next"), present.new_full((1,), slots.width, dtype=torch.long)
                    )
                )
            self.kinds.append(numbers[slots, keys.device])
        self.masks: list[Tensor] = []

    @property
    def has_capacity(self) -> bool:
        return self.room > 0

    def step(self, stock: Stock, inputs: dict[str, Any]) -> Any:
        for present, place in zip(self.present, self.next, strict=True):
            present.index_fill_(1, place, True)
        self.masks = [additive(present[:, None, None], self.dtype) for present in self.present]
        output = stock(**inputs)
        for place in self.next:
            place += 1
        self.masks = []
        return output

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        self.states.hand_to(layer, inputs)
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        (keys, values), place = self.buffers[self.ranks[layer]], self.next[self.kinds[self.ranks[layer]]]
        return keys.index_copy_(2, place, key.to(keys.dtype)), values.index_copy_(
            2, place, value.to(values.dtype)
        )

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        return attend_once(
            query, key, value, self.masks[self.kinds[self.ranks[module.layer_idx]]].to(query.dtype), scale
        ), None

    def end_step(self) -> None:
        """Outside the graph: show each layer its new entry."""
        self.room -= 1
        for layer, whole in zip(self.layers, self.buffers, strict=True):
            layer.extend_into(whole)

    def flush(self) -> None:
        memo: Memo = {}
        for layer in self.layers:
            layer.flush(memo)
            layer.move_out()
        self.states.move_out()
        self.workspace.give_back()
