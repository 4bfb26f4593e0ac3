"""Decoding on a full cache as one graph of fixed shapes, for `torch.compile`.

The bookkeeping stays on the host, outside the graph. All that changes between steps enters as tensors.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.attention import step_logits, step_received
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.decoding import Decoding, lowest
from vlmprune.engine.masks import MaskFormat, in_format, mask_format
from vlmprune.engine.tap import STEP_KEYWORD
from vlmprune.errors import UnsupportedError
from vlmprune.methods import CacheMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.plan import Plan


def check_compilable(plan: Plan, windows: Sequence[int | None], form: MaskFormat) -> None:
    obstacles = {
        'a cache method with decode="bounded"': plan.bound is None or plan.bound.decode != "bounded",
        "original positions": any(x.options().get("positions") == "compact" for x in plan.methods),
        "a model with no sliding window": any(windows),
        "SDPA or eager attention": form is MaskFormat.PADDING_ONLY,
    }
    if needed := next((name for name, lacks in obstacles.items() if lacks), None):
        raise UnsupportedError(f"compile_config needs steps of one fixed shape, and so {needed}")


@dataclass
class _Group:
    """Layers that share their slots."""

    buffers: list[list[Tensor]]
    index: Tensor
    kinds: Tensor
    scores: Tensor | None
    budgets: list[int]
    has_filler: bool


class _Entries(Entries):
    """With `given` as a tensor, which a list of ints would bake into the graph."""

    def by_row(self, values: Any) -> int | Tensor:
        return values if isinstance(values, Tensor) else super().by_row(values)

    def newest(self, count_for: Callable[[int], int]) -> Tensor:
        firsts: Any = self.by_row(self.given) - self.by_row([count_for(budget) for budget in self.budgets])
        return self.index >= firsts.clamp(min=0)


@dataclass
class _FixedStep:
    """Stands in for both the step and the cache."""

    buffers: list[list[Tensor]]
    masks: list[Tensor | None]
    scores: bool
    backend: str
    logits: list[Tensor] = field(default_factory=list)

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        return hidden

    def update(
        self, key: Tensor, value: Tensor, number: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        keys, values = self.buffers[number]
        keys[:, :, -1:], values[:, :, -1:] = key, value
        return keys, values

    def attend(
        self, module: Any, backend: Any, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        if self.scores:
            self.logits.append(step_logits(query, key, scale))
        return backend(self.backend)(query, key, value, self.masks[module.layer_idx])


def _step(
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    method: CacheMethod,
    groups: list[_Group],
    scores: bool,
    backend: str,
    form: MaskFormat,
) -> Tensor:
    masks: list[Tensor | None] = []
    for group in groups:
        visible = group.index[:, :1, None] >= 0
        masks += [in_format(visible, form, inputs["inputs_embeds"]) if group.has_filler else None] * len(
            group.buffers
        )
    step = _FixedStep([pair for group in groups for pair in group.buffers], masks, scores, backend)
    hidden: Tensor = forward(**inputs, **{CACHE_KEYWORD: step, STEP_KEYWORD: step}).last_hidden_state
    first = 0
    for group in groups:
        _evict(method, group, step.logits[first : first + len(group.buffers)])
        first += len(group.buffers)
    return hidden


def _evict(method: CacheMethod, group: _Group, logits: list[Tensor]) -> None:
    given: Any = group.index[:, :1, -1:] + 1
    filler = group.index < 0
    entries = _Entries(
        group.index, group.kinds, group.index if group.scores is None else group.scores, given, group.budgets
    )
    if logits:
        received = step_received(torch.cat(logits, dim=1), ~filler[:, :, None] if group.has_filler else None)
        entries.scores.copy_(method.rescore(entries, received))
    destination = lowest(method.priority(entries).masked_fill(filler, math.inf), group.index)
    for tensor in (group.index, group.kinds, group.scores):
        if tensor is not None:
            tensor.scatter_(2, destination, tensor[:, :, -1:].clone())
    group.index[:, :, -1:] = -1
    for pair, slot in zip(group.buffers, destination.chunk(len(group.buffers), dim=1), strict=True):
        for buffer in pair:
            buffer.scatter_(2, slot[..., None].expand(-1, -1, -1, buffer.shape[3]), buffer[:, :, -1:].clone())


def compiled_step(config: Any) -> Callable[..., Tensor]:
    """`config` is transformers' `CompileConfig`."""
    return torch.compile(_step, **{name: getattr(config, name) for name in config.to_dict()})


def run_compiled(
    step: Callable[..., Tensor],
    forward: Callable[..., Any],
    inputs: dict[str, Any],
    decoding: Decoding,
    backend: str,
) -> Tensor:
    """The last hidden state. It takes the place of the layers' own steps and of `decoding.finish`."""
    groups = []
    for layers in decoding.groups:
        slots, budgets = layers[0].slots, decoding.history.budgets(layers[0].number)
        assert slots is not None
        buffers = [layer.buffers for layer in layers]
        for tensor in (*slots.tensors(), *(x for pair in buffers for x in pair)):
            if not hasattr(tensor, "_dynamo_static_input_type"):  # CUDA graphs write only to these
                torch._dynamo.mark_static_address(tensor, guard=False)
        groups.append(_Group(buffers, slots.index, slots.kinds, slots.scores, budgets, slots.has_filler))
        slots.counts = tuple(budgets)
    decoding.history.evicted_at = decoding.history.columns
    # A copy, as a CUDA graph reuses its output's memory.
    return step(
        forward, inputs, decoding.method, groups, decoding.scores, backend, mask_format(backend)
    ).clone()
