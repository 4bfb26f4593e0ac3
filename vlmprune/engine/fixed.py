"""Decoding on a full cache, where no shape changes, so that a step can be one graph for `torch.compile`.

Each head has one free slot, its hole. A new token is written there, and the entry that it evicts becomes
the next hole: nothing moves. All that changes between steps is in tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from vlmprune.engine.attention import attend_once, is_plain_float, step_logits, step_probabilities
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.decoding import lowest, move_newest
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.masks import MaskFormat, mask_format, step_mask
from vlmprune.engine.tap import STEP_KEYWORD
from vlmprune.errors import UnsupportedError
from vlmprune.methods import CacheMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.plan import Plan
from vlmprune.spans import Kind


def check_compilable(plan: Plan, windows: Sequence[int | None], form: MaskFormat) -> None:
    obstacles = {
        'a cache method with decode="bounded"': plan.bound is None or plan.bound.decode != "bounded",
        "original positions": plan.renumbers,
        "a model with no sliding window": any(windows),
        "SDPA or eager attention": form is MaskFormat.PADDING_ONLY,
    }
    if needed := next((name for name, lacks in obstacles.items() if lacks), None):
        raise UnsupportedError(f"compile_config needs steps of one fixed shape, and so {needed}")


def is_full(layer: PrunedLayer) -> bool:
    counts = [] if layer.slots is None else list(layer.slots.counts)
    return layer.has_spare and counts == layer.history.budgets(layer.number)


class _Entries(Entries):
    """With `given` as a tensor, which a list of ints would bake into the graph."""

    def by_row(self, values: Any) -> int | Tensor:
        return values if isinstance(values, Tensor) else super().by_row(values)

    def newest(self, count_for: Callable[[int], int]) -> Tensor:
        firsts: Any = self.by_row(self.given) - self.by_row([count_for(budget) for budget in self.budgets])
        return self.index >= firsts.clamp(min=0)


class _Group:
    """Layers that share their slots."""

    def __init__(self, layers: list[PrunedLayer], form: MaskFormat, like: Tensor) -> None:
        slots, history = layers[0].slots, layers[0].history
        assert slots is not None
        self.index, self.kinds, self.scores = slots.index, slots.kinds, slots.scores
        self.budgets = history.budgets(layers[0].number)
        self.given = slots.index.new_tensor(history.tokens_given(layers[0].number))[:, None, None]
        self.holes = torch.full_like(slots.index[:, :, :1], slots.width - 1, dtype=torch.long)
        self.filler: Tensor | None = None
        self.mask: Tensor | None = None
        if min(slots.counts) < slots.width - 1:
            self.filler = (slots.index[:, :1] < 0).scatter_(2, self.holes[:, :1], False)
            self.mask = step_mask(~self.filler[:, 0], form, like)

    def admit(self) -> None:
        self.index.scatter_(2, self.holes, self.given.expand_as(self.holes))
        self.kinds.scatter_(2, self.holes, Kind.ANSWER)
        if self.scores is not None:
            self.scores.scatter_(2, self.holes, 0.0)
        self.given += 1

    def evict(self, method: CacheMethod, attention: list[Tensor]) -> None:
        given: Any = self.given
        scores = self.index if self.scores is None else self.scores
        entries = _Entries(self.index, self.kinds, scores, given, self.budgets)
        if attention:
            scores.copy_(method.rescore(entries, torch.cat(attention, dim=1).mean(dim=2)))
        priority = method.priority(entries)
        priority = priority if self.filler is None else priority.masked_fill(self.filler, math.inf)
        self.holes.copy_(lowest(priority, self.index))


class FixedStep:
    """When compiled, it stands in for the cache as well."""

    def __init__(self, method: CacheMethod, layers: list[PrunedLayer], backend: str, like: Tensor) -> None:
        self.method, self.backend = method, backend
        self.scores = method.observers(layers[0].history.rows[0].budget or 0, is_prompt=False) > 0
        self.members = [list(group) for _, group in groupby(layers, lambda layer: layer.slots)]
        self.groups = [_Group(group, mask_format(backend), like) for group in self.members]
        self.numbers = [number for number, group in enumerate(self.members) for _ in group]
        self.buffers = [layer.buffers for layer in layers]
        self.head_dim = self.buffers[0][0].shape[3]
        self.holes = self._holes_by_layer()
        self.attention: list[list[Tensor]] = []
        self.is_marked = False

    def _holes_by_layer(self) -> list[Tensor]:
        """Views, which follow the groups' holes."""
        return [
            holes
            for number, group in enumerate(self.groups)
            for holes in group.holes[..., None]
            .expand(-1, -1, -1, self.head_dim)
            .chunk(self.numbers.count(number), dim=1)
        ]

    def begin(self) -> None:
        self.attention = [[] for _ in self.groups]
        for group in self.groups:
            group.admit()

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(self, key: Tensor, value: Tensor, number: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        (keys, values), holes = self.buffers[number], self.holes[number]
        return keys.scatter_(2, holes, key.to(keys.dtype)), values.scatter_(2, holes, value.to(values.dtype))

    def attend(
        self, module: Any, backend: Any, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        number = self.numbers[module.layer_idx]
        group = self.groups[number]
        if self.scores:
            attention = step_probabilities(step_logits(query, key, scale), group.filler)
            self.attention[number].append(attention)
            if is_plain_float(
                query
            ):  # the probabilities are made anyway. On a GPU the backend's kernel wins.
                return (attention @ value).view(len(query), 1, -1, value.shape[3]), None
        if self.backend == "sdpa":
            return attend_once(query, key, value, group.mask, scale), None
        return backend(self.backend)(query, key, value, group.mask)

    def finish(self) -> None:
        for group, attention in zip(self.groups, self.attention, strict=True):
            group.evict(self.method, attention)
        self.attention = []

    def settle(self, steps: int) -> None:
        """Make the last slot the free one again."""
        for layers, group in zip(self.members, self.groups, strict=True):
            move_newest(layers, group.holes, frees_last=True)
            group.index[:, :, -1] = -1

    def run_compiled(
        self, compiled: Callable[..., Tensor], forward: Callable[..., Any], inputs: Mapping[str, Any]
    ) -> Any:
        if not self.is_marked:  # CUDA graphs write only to these
            state = [x for group in self.groups for x in vars(group).values() if isinstance(x, Tensor)]
            for tensor in (*state, *(x for pair in self.buffers for x in pair)):
                torch._dynamo.mark_static_address(tensor, guard=False)
            self.is_marked = True
        names = ("inputs_embeds", "attention_mask", "use_cache", "return_dict")
        positions = inputs["position_ids"].clone(memory_format=torch.contiguous_format)
        hidden = compiled(self, forward, {"position_ids": positions, **{x: inputs[x] for x in names}})
        return BaseModelOutputWithPast(last_hidden_state=hidden.clone())  # a CUDA graph reuses its output


def _whole_step(step: FixedStep, forward: Callable[..., Any], inputs: dict[str, Any]) -> Tensor:
    step.holes = step._holes_by_layer()  # a graph's inputs must not be views of one another
    step.begin()
    hidden: Tensor = forward(**inputs, **{CACHE_KEYWORD: step, STEP_KEYWORD: step}).last_hidden_state
    step.finish()
    step.holes = []
    return hidden


def compiled_step(config: Any) -> Callable[..., Tensor]:
    """`config` is transformers' `CompileConfig`."""
    return torch.compile(_whole_step, **{name: getattr(config, name) for name in config.to_dict()})
