"""Running the stock decoder once, with each layer on its own tokens."""

from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from vlmprune.engine.attention.formats import MaskFormat
from vlmprune.engine.attention.masks import MaskBuilder
from vlmprune.engine.attention.rope import RoPE
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.attention.step import Backend
from vlmprune.engine.compat import CACHE_KEYWORD, PASS_KEYWORD
from vlmprune.engine.inputs.context import Chunk, Context
from vlmprune.engine.kv.slots import Memo, Slots
from vlmprune.engine.kv.tokens import ActiveTokens
from vlmprune.models.layers import PER_TOKEN_INPUTS
from vlmprune.spans import number_tokens

Stock = Callable[..., Any]  # the decoder's own forward
OBSERVER: ContextVar[Callable[[Attention], None] | None] = ContextVar("observer", default=None)
"""While set, it is shown the attention of every layer in every pass."""


class Pass(Protocol):
    """One run through the layers. The hooks call `enter_layer`, then `update` and `attend` if they apply."""

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor: ...

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]: ...

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any: ...


def stock_inputs(inputs: Mapping[str, Any], cache: Any, running: Pass) -> dict[str, Any]:
    # Each layer gets a mask of its own later. Any 4-D tensor stops the decoder from building one.
    no_mask = inputs["inputs_embeds"].new_empty(0, 0, 0, 0)
    own = {"attention_mask": no_mask, "use_cache": cache is not None, "return_dict": True}
    return {**inputs, **own, CACHE_KEYWORD: cache, PASS_KEYWORD: running}


class ChunkPass:
    """Under gradient checkpointing a layer runs again in the backward pass, so nothing here is used up."""

    def __init__(self, context: Context, chunk: Chunk, kept: list[Tensor]) -> None:
        """`kept` has the survivors of each cut, by the time that a layer after it runs."""
        self.context, self.chunk, self.kept, self.state = context, chunk, kept, context.state
        self.layers = {x.spec.index: x for x in context.cache.kv_layers} if context.cache is not None else {}
        self.end = context.past.columns + chunk.columns.stop  # the columns seen once the pass is over
        self.inputs = self._after_cuts(0)
        self._cuts_before = [self.state.cuts_before(spec.index) for spec in self.state.layers]
        self._tokens = [self.inputs]  # by the cuts passed
        self.rope, self.masks = RoPE(context, chunk, self.inputs), MaskBuilder(context, chunk, self.inputs)
        self.memo: Memo = {}
        # Of each layer whose keys later ones share: its slots at the time that it attended.
        self._shared: dict[int | None, Any] = {x.source: None for x in self.state.layers if x.shares_keys}
        self._renumbered: dict[object, Slots] = {}
        self.observer = OBSERVER.get()

    def _after_cuts(self, cuts: int) -> ActiveTokens:
        """The chunk's tokens that pass the first `cuts` cuts, still in the input's columns."""
        spans, past, columns = self.context.spans, self.context.past, self.chunk.columns
        firsts = [n - len(row.gone_after(cuts)) for n, row in zip(past.lengths, past.rows, strict=True)]
        index, present = spans.positions, self.chunk.present
        if cuts:
            index, present = (
                number_tokens(self.kept[cuts - 1], firsts),
                present & self.kept[cuts - 1][:, columns],
            )
        newest = index[:, columns].masked_fill(~present, -1).amax(dim=1).tolist()
        seen = [max(first, last + 1) for first, last in zip(firsts, newest, strict=True)]
        return ActiveTokens.of(
            present, index[:, columns], spans.kinds[:, columns], seen, self.context.embeds.device
        )

    def tokens(self, layer: int) -> ActiveTokens:
        cuts = self._cuts_before[layer]
        while len(self._tokens) <= cuts:
            tokens = self._after_cuts(len(self._tokens))
            self._tokens.append(tokens.shortened(self._tokens[-1]) if self.context.removes_tokens else tokens)
        return self._tokens[cuts]

    def run(self, stock: Stock) -> Any:
        context = self.context
        if context.cache is not None:
            context.cache.writer = self
        own = {"inputs_embeds": context.embeds[:, self.chunk.columns], "position_ids": self.rope.position_ids}
        for name in PER_TOKEN_INPUTS.values():
            if context.inputs.get(name) is not None:
                own[name] = context.inputs[name][:, self.chunk.columns]
        return stock(**stock_inputs({**context.inputs, **own}, context.cache, self))

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        """The layer's hidden states. Its other `inputs` are changed in place."""
        tokens = self.tokens(layer)
        self.rope.enter_layer(layer, tokens, hidden, inputs)
        for name in PER_TOKEN_INPUTS:
            if inputs.get(name) is not None:
                inputs[name] = tokens.gather(inputs[name])
        return hidden

    def update(self, key: Tensor, value: Tensor, layer: int) -> tuple[Tensor, Tensor]:
        return self.layers[layer].append(key, value, self.tokens(layer).slots, self.memo)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        layer, slots = module.layer_idx, self._slots(module.layer_idx)
        if layer in self._shared:
            self._shared[layer] = slots
        query, key = self.rope.rotate(module, query, key, slots)
        attention = Attention(
            query, key, slots.index, slots.has_padding, scale, self.masks.range(layer, self.tokens(layer))
        )
        if self.observer is not None:
            self.observer(attention)
        output, weights = self.attend_in(layer, backend, attention, value)
        if self.context.wants_attentions and weights is not None:
            weights = self._weights_by_column(layer, weights, slots.index)
        return output, weights

    def _weights_by_column(self, layer: int, weights: Tensor, index: Tensor) -> Tensor:
        """From slots to the columns that stock has, with zeros for the tokens that this layer lacks."""
        tokens, state, seen = self.tokens(layer), self.state, self.context.past.columns
        if not seen and tokens.columns is None:
            return weights
        is_padding = torch.zeros(len(state.rows), self.end, dtype=torch.uint8)
        for row, own in zip(is_padding, state.rows, strict=True):
            row[list(own.padding)] = 1
        real_columns = is_padding.argsort(dim=1, stable=True).to(index.device)[:, None]
        columns = real_columns.expand(-1, index.shape[1], -1).gather(
            2, state.positions(layer, index.clamp(min=0))
        )
        columns = columns.masked_fill(index < 0, self.end).to(weights.device)  # padding goes past the end
        columns = columns.repeat_interleave(weights.shape[1] // index.shape[1], dim=1)[:, :, None]
        spread = weights.new_zeros(*weights.shape[:3], self.end + 1).scatter(
            3, columns.expand_as(weights), weights
        )
        by_query = spread[..., seen - state.layers[layer].retained(seen) : self.end].transpose(1, 2)
        return (
            tokens.scatter(by_query.flatten(2), self.end - seen)
            .unflatten(2, by_query.shape[2:])
            .transpose(1, 2)
        )

    def attend_in(self, layer: int, backend: Backend, attention: Attention, value: Tensor) -> Any:
        """The layer's attention output, from the model's own backend."""
        attend, mask = self._backend(layer, backend, attention)
        return attend(attention.queries, attention.keys, value, mask)

    def _backend(self, layer: int, backend: Backend, attention: Attention) -> tuple[Any, Tensor | None]:
        # FlashAttention takes no mask but padding, so SDPA stands in where more is needed.
        needs_sdpa = attention.range is not None and self.masks.form is MaskFormat.PADDING_ONLY
        mask = self.masks.mask(layer, self.tokens(layer), self._slots(layer), attention)
        return backend("sdpa" if needs_sdpa else self.context.backend), mask

    def _slots(self, layer: int) -> Slots:
        """The slots of the keys that the layer attends to."""
        if (source := self.state.layers[layer].source) == layer:
            return self.layers[layer].slots if self.layers else self.tokens(layer).slots
        slots = self._shared[source]
        if source is None or not self.masks.lacks_shared_tokens(layer):
            return slots
        if (key := (source, self._cuts_before[layer])) not in self._renumbered:
            self._renumbered[key] = replace(slots, index=self.state.renumbered(source, layer, slots.index))
        return self._renumbered[key]
