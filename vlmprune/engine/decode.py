"""Decode: one token for each row, on any cache. Within `generate`, loop.py soon takes over."""

from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.attention.scores import Attention, step_logits, step_probabilities
from vlmprune.engine.inputs.context import Context
from vlmprune.engine.kv.evictor import Evictor
from vlmprune.engine.kv.group import LayerGroup, group_layers
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.quantised import PackedLayer
from vlmprune.engine.passes import Backend, BasePass, Stock
from vlmprune.engine.reporting.counts import Work


def decode(context: Context, stock: Stock) -> tuple[Any, Work]:
    return DecodePass(context).run(stock), []  # a report counts the work of prefill alone


class DecodePass(BasePass):
    """Under a cache method, all layers are scored and evicted together when the step ends."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, context.chunks[0], [context.spans.real] * len(context.state.cuts))
        bound = context.plan.bound
        self.evictor = None if bound is None else Evictor(bound, False, self.state.budgets(0)[0])
        self.logits: dict[int, Tensor] = {}  # by layer

    def run(self, stock: Stock) -> Any:
        if self.evictor is None:
            return super().run(stock)
        groups = [LayerGroup(members) for members in group_layers(list(self.layers.values()))]
        for group in groups:
            group.admit(self.tokens(group.first).slots)
        output = super().run(stock)
        for group in groups:
            mass = self._attention_mass(group) if self.logits else None
            self.evictor.evict_from_group(group, self.tokens(group.first).seen_on_device, mass)
        self.evictor.shared.clear()
        return output

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        if (
            isinstance(own := self.layers[layer], PackedLayer) and own.reads_some
        ):  # so nothing is unpacked yet
            return PrunedLayer.append(own, key, value, self.tokens(layer).slots, self.memo)
        return (
            super().update(key, value, layer)
            if self.evictor is None
            else self.layers[layer].write(key, value)
        )

    def attend_in(self, layer: int, backend: Backend, attention: Attention, value: Tensor) -> Any:
        source = self.layers.get(self.state.layers[layer].source or 0)
        if isinstance(source, PackedLayer) and source.reads_some:
            visible = attention.index[:, 0] >= 0
            return source.attend_to_some(
                attention.queries, attention.keys, value, visible, attention.scale
            ), None
        output = super().attend_in(layer, backend, attention, value)
        if layer not in self.layers:  # it shares the keys of one that is
            return output
        if self.evictor is None:
            self.layers[layer].slide(self.end, self.memo)
        elif self.evictor.needs_attention:  # now, while the keys are in the CPU's cache
            self.logits[layer] = step_logits(attention.queries, attention.keys, attention.scale)
        return output

    def _attention_mass(self, group: LayerGroup) -> Tensor:
        slots, first = group.slots, group.first
        masked = slots.index[:, :1] < 0 if slots.has_padding else None
        if (limits := self.masks.range(first, self.tokens(first))) is not None:
            masked = ~limits.visible(slots.index)[:, :, 0]
        logits = torch.cat([self.logits[layer.spec.index] for layer in group.layers], dim=1)
        return step_probabilities(logits, masked).mean(dim=2)
