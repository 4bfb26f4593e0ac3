"""Decode: one step adds one or more tokens to each row of the cache, and no token is dropped.

Decoding is bound by bookkeeping, so consecutive steps do none. The cache flushes it when `generate` returns,
and before anything else changes the cache.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.step import Backend, StepAttention
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.compiled import run_compiled
from vlmprune.engine.cuts.shortcuts import allows_shortcuts
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.kv.group import Decoding, LayerGroup, NewTokens
from vlmprune.engine.kv.keyless import StaticStates
from vlmprune.engine.kv.layer import PrunedLayer
from vlmprune.engine.kv.rewind import Rewind
from vlmprune.engine.kv.slots import Memo
from vlmprune.engine.kv.state import BatchState
from vlmprune.engine.kv.workspace import Workspace
from vlmprune.engine.passes import OBSERVER, Stock, stock_inputs


def can_decode(state: BatchState, decoder: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether a decode step serves. Otherwise even a single token goes through prefill."""
    is_inspected = inputs.get("output_attentions", decoder.config.output_attentions) or OBSERVER.get()
    is_trained = torch.is_grad_enabled() or decoder.training  # autograd cannot follow in-place writes
    renumbers = state.plan.renumbers or (state.has_lost and state.cut_after_source())
    return not (is_inspected or is_trained or renumbers)


def decode(
    request: Request, cache: PrunedCache, inputs: Mapping[str, Any], stock: Stock, expects_more: bool
) -> Any:
    """Write new tokens to each row. They become part of the conversation through `cache.advance`."""
    with cache.writing():
        step = cache.step = cache.step or DecodeStep(request, cache, inputs, expects_more)
        return step.run(request, cache, stock, inputs)


class DecodeStep:
    """The decoder's pass for every step between two flushes. When compiled, it also stands in for the cache.

    It holds no reference to the cache, so that dropping the cache frees both at once.
    """

    def __init__(
        self, request: Request, cache: PrunedCache, inputs: Mapping[str, Any], expects_more: bool
    ) -> None:
        state, layers, decoder = cache.state, cache.kv_layers, request.family.decoder
        compiles = request.compiled_step is not None and expects_more and allows_shortcuts(decoder, inputs)
        compiles = compiles and all(layer.can_compile for layer in layers)
        self.workspace = Workspace.borrow(decoder, self) if compiles else None
        # Drafts and batching change the rounding anyway. In 16 bits that can change a token, so steps in 16
        # bits keep stock's rounding where they can.
        is_float32 = inputs["inputs_embeds"].dtype == torch.float32
        rounds_freely = is_float32 and (request.speculation is not None or request.joint is not None)
        matches_stock = not (state.has_lost or rounds_freely or all(layer.is_full for layer in layers))
        attention = StepAttention.of(decoder.config._attn_implementation, matches_stock, compiles)
        decoding = Decoding(attention, self.workspace, expects_more and not request.reorders_rows)

        members: dict[object, list[PrunedLayer]] = {}
        for layer in layers:
            members.setdefault(layer.group_key, []).append(layer)
        self.groups: list[LayerGroup] = [own[0].group(own, decoding) for own in members.values()]
        self.most_steps = min(group.most_steps for group in self.groups)
        homes = {
            layer.spec.index: (group, member)
            for group, own in zip(self.groups, members.values(), strict=True)
            for member, layer in enumerate(own)
        }
        # For each layer that attends: the group that holds its keys, and their layer's place in that group.
        self.homes = {spec.index: homes[spec.source] for spec in state.layers if spec.source is not None}

        self.written = [0] * len(state.rows)  # by row: the tokens that it has gained
        self.state = state
        self.rewind: Rewind | None = None  # while recurrent layers hold tokens that may be taken back
        self.states: StaticStates | None = None
        self.offsets: Tensor | None = None  # in a compiled step, `written` on the device
        if self.workspace is not None:
            self.states = StaticStates(cache.layers, self.workspace)
            zero = inputs["inputs_embeds"].new_zeros(1, 1, dtype=torch.long)
            self.offsets = self.workspace.holding("offsets", zero)

    def run(self, request: Request, cache: PrunedCache, stock: Stock, inputs: Mapping[str, Any]) -> Any:
        """Write each row's new tokens after those that it has kept, and return the decoder's output."""
        if request.speculation is not None and not request.is_drafting:  # drafting has just been given up
            self.take_back([self.state.unflushed] * len(self.written))
        embeds = inputs["inputs_embeds"]
        new = self.place(request.family.decoder, cache, embeds.shape[1], embeds.device)
        if self.offsets is not None and request.compiled_step is not None:
            output = run_compiled(
                request.compiled_step, self._compiled, request.family.decoder, stock, inputs
            )
            for group in self.groups:
                group.check()
            output[CACHE_KEYWORD], request.has_compiled = cache, True
            return output
        cache.writer = self
        return self._forward(stock, stock_inputs(inputs, cache, self), new)

    def place(self, decoder: Any, cache: PrunedCache, count: int, device: torch.device) -> NewTokens:
        """Make room for `count` more tokens in each row, and say where they go."""
        firsts, reach = self.written, max(self.written) + count
        self.written = [first + count for first in firsts]
        for group in self.groups:
            group.reserve(reach)
        if count > 1 and cache.recurrent_layers:
            self.rewind = Rewind(cache.recurrent_layers, decoder, firsts[0], count)
        first, offsets = firsts[0] if min(firsts) == max(firsts) else None, None
        if first is None or count > 1:
            offsets = upload(torch.tensor(firsts)[:, None] + torch.arange(count), device)
        return NewTokens(count, first, offsets, reach)

    def _compiled(self, stock: Stock, inputs: Mapping[str, Any]) -> Tensor:
        assert self.offsets is not None
        output = self._forward(
            stock, stock_inputs(inputs, self, self), NewTokens(1, None, self.offsets, None)
        )
        self.offsets += 1
        hidden: Tensor = output.last_hidden_state
        return hidden

    def _forward(self, stock: Stock, inputs: dict[str, Any], new: NewTokens) -> Any:
        self.begin(new)
        output = stock(**inputs)
        self.end()
        return output

    def begin(self, new: NewTokens) -> None:
        for group in self.groups:
            group.begin_step(new)

    def end(self) -> None:
        for group in self.groups:
            group.end_step()

    def take_back(self, kept: Sequence[int]) -> None:
        """Forget all but the first `kept` tokens that each row has gained.

        A bounded layer cannot do this, and recurrent layers need every row to keep equally many.
        """
        self.written, rewind, self.rewind = list(kept), self.rewind, None
        if rewind is not None:
            rewind.to(kept[0])

    # The decoder's layers call these three.

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        if self.states is not None:
            self.states.hand_to(layer, inputs)
        elif self.rewind is not None:
            self.rewind.enter_layer(layer, hidden)
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        group, member = self.homes[layer]
        return group.write(member, key, value)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        group, member = self.homes[module.layer_idx]
        return group.attend(member, backend, query, key, value, scale)

    def flush(self) -> None:
        self.take_back([self.state.unflushed] * len(self.written))
        memo: Memo = {}
        for group in self.groups:
            group.flush(memo)
        if self.workspace is not None and self.states is not None:
            self.states.move_out()
            self.workspace.give_back()
