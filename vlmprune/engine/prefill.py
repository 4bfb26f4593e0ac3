"""Prefill: a prompt, or any other run of tokens, in one chunk or several. Tokens are dropped only here."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.formats import MaskFormat
from vlmprune.engine.attention.recurrence import without_padding
from vlmprune.engine.attention.scores import Attention, is_plain_float
from vlmprune.engine.attention.step import Backend
from vlmprune.engine.cuts.selection import Selection
from vlmprune.engine.cuts.shortcuts import allows_shortcuts, narrowed
from vlmprune.engine.inputs.context import Chunk, Context
from vlmprune.engine.inputs.layout import IGNORED_LABEL
from vlmprune.engine.kv.evictor import Evictor
from vlmprune.engine.kv.slots import Counts
from vlmprune.engine.passes import ChunkPass, Stock
from vlmprune.engine.reporting.counts import Work
from vlmprune.engine.stopwatch import selecting
from vlmprune.models.layers import ATTENTION, PER_TOKEN_INPUTS, RECURRENCE, depth_of_keys


def prefill(context: Context, stock: Stock) -> tuple[Any, Work]:
    selection, cache, spans = Selection(context), context.cache, context.spans
    if context.request.family.spatial_positions and any(spans.images):
        context.state.record_rope_deltas(spans, context.inputs["position_ids"])
    if selection.is_next(0):
        with selecting(context.embeds.device):
            selection.choose(context.embeds)
            if selection.merges_before(
                0
            ):  # here, as a decoder may scale its embeddings or derive inputs from them
                context = replace(context, embeds=selection.merged(0, context.embeds))
    output, work, nothing = None, [], (0,) * len(spans.real)
    for chunk in context.chunks:
        running = PrefillPass(context, chunk, selection)
        if len(context.chunks) > 1 and not any(running.tokens(0).slots.counts):
            continue  # nothing but padding and dropped tokens
        stored: dict[int | None, Counts] = {
            i: x.slots.counts for i, x in running.layers.items() if x.is_initialized
        }
        part = running.run(stock)
        work += [
            (x, running.tokens(x.index).slots.counts, stored.get(x.source, nothing))
            for x in context.state.layers
        ]
        output = part if len(context.chunks) == 1 else _joined(output, part, chunk, context.embeds.shape)
    if cache is not None and (spans.real.shape[1] > 1 or not spans.real.all()):
        cache.trim()
    if context.targets is not None and context.removes_tokens:
        _ignore_the_unpredicted(context.targets, spans.real & ~selection.kept[-1])
    return output, work


class PrefillPass(ChunkPass):
    def __init__(self, context: Context, chunk: Chunk, selection: Selection) -> None:
        super().__init__(context, chunk, selection.kept)
        self.selection, self.last = selection, len(self.state.layers) - 1
        self.evictor: Evictor | None = None
        will_evict, bound, method = False, context.plan.bound, context.plan.tokens
        if (
            bound is not None
            and (evictor := Evictor(bound, chunk.is_prompt, self.state.budgets(0)[0])).evicts
        ):
            self.evictor, rows = evictor, zip(self.inputs.seen, self.state.rows, strict=True)
            will_evict = any(seen > min(row.layer_budgets) for seen, row in rows)
        # A request that loses nothing skips nothing, and so stays identical to stock, rounding included.
        loses = chunk.is_prompt and (context.removes_tokens or will_evict)
        self.skips_dead_compute = loses and allows_shortcuts(context.decoder, context.inputs)
        self.chooses_early = self.skips_dead_compute and method is not None and method.ignores_hidden
        self.wants_last_only = self.skips_dead_compute and context.wants_last_logits
        self.tail = self._tail()
        self._hooks = ExitStack()

    def _tail(self) -> int:
        """The first of the final layers that run on the last token alone, as they share keys."""
        context, cuts = self.context, self.state.cuts if self.context.removes_tokens else ()
        start = max((depth_of_keys(self.state.layers), *cuts))
        if start > self.last or self.observer is not None or not context.wants_last_logits:
            return self.last + 1
        stock_does = "logits_to_keep" in context.inputs and self.masks.form is not MaskFormat.PADDING_ONLY
        as_stock = stock_does and allows_shortcuts(context.decoder, context.inputs)
        return start if self.skips_dead_compute or as_stock else self.last + 1

    def run(self, stock: Stock) -> Any:
        if "logits_to_keep" in self.context.inputs:  # the decoder would leave out columns, not tokens
            stock = partial(_keeping_all_logits, stock)
        with self._hooks as hooks:
            layers, specs = self.context.decoder.layers, self.state.layers
            for cut in self.state.cuts[len(self.kept) :] if self.chooses_early else ():
                if cut in self.selection.reads:
                    narrow, widen = partial(self._narrow, cut), partial(self._widen, cut)
                    hooks.enter_context(narrowed(layers[cut - 1], specs[cut - 1], narrow, widen))
            if self.wants_last_only and self.tail > self.last:
                # The residual broadcasts the one token back to the full length.
                hooks.enter_context(narrowed(layers[-1], specs[-1], lambda x: x[:, -1:], lambda x: x))
            output = super().run(stock)
        if self.tail <= self.last:
            width = self.tokens(self.last).slots.width
            output.last_hidden_state = output.last_hidden_state.expand(-1, width, -1)
        output.last_hidden_state = self._in_input_columns(self.last, output.last_hidden_state)
        if output.hidden_states is not None:
            states = enumerate(output.hidden_states)
            output.hidden_states = tuple(
                x if x is None else self._in_input_columns(max(i - 1, 0), x) for i, x in states
            )
        return output

    def _narrow(self, cut: int, hidden: Tensor) -> Tensor:
        return self.tokens(cut).narrow(hidden)

    def _widen(self, cut: int, hidden: Tensor) -> Tensor:
        return self.tokens(cut).widen(hidden, self.tokens(cut - 1).slots.width)

    def _in_input_columns(self, layer: int, hidden: Tensor) -> Tensor:
        return self.tokens(layer).scatter(hidden, self.chunk.present.shape[1])

    def enter_layer(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        if 0 < layer <= len(self.context.deepstack_features):
            hidden = self._with_deepstack_features(layer - 1, hidden)
        if self.selection.is_next(layer):
            with selecting(hidden.device):
                self.selection.choose(self._in_input_columns(layer - 1, hidden))
        if layer and self.chunk.is_prompt and self.selection.merges_before(layer):
            with selecting(hidden.device):
                merged = self.selection.merged(layer, self._in_input_columns(layer - 1, hidden))
                hidden = self.tokens(layer).gather(merged)
        elif layer in self.state.cuts:
            hidden = self._narrow(layer, hidden)
        hidden = super().enter_layer(layer, hidden, inputs)
        if self.state.layers[layer].is_recurrent:
            self._hide_padding(layer, hidden, inputs)
        return hidden if layer < self.tail else _last_token(hidden, inputs)

    def _hide_padding(self, layer: int, hidden: Tensor, inputs: dict[str, Any]) -> None:
        context, tokens = self.context, self.tokens(layer)
        if not tokens.slots.has_padding:
            return
        # A request that loses nothing pads as stock does, and so stays identical to it.
        is_pruned = context.removes_tokens or self.state.has_lost or context.plan.compressor is not None
        own = None if context.cache is None else context.cache.layers[layer]
        if own is not None and is_pruned and (own.has_state or not tokens.slots.in_order):
            module = context.decoder.layers[layer].get_submodule(RECURRENCE)
            self._hooks.enter_context(without_padding(module, own, tokens.present))
        elif hidden.shape[1] > 1:
            inputs["attention_mask"] = tokens.slots.present().to(hidden.device)

    def attend(
        self, module: Any, backend: Backend, query: Tensor, key: Tensor, value: Tensor, scale: float
    ) -> Any:
        if module.layer_idx >= self.tail:  # so that it gets the same mask as the layer whose keys it shares
            query = query.expand(-1, -1, self.tokens(module.layer_idx).slots.width, -1)
        return super().attend(module, backend, query, key, value, scale)

    def _with_deepstack_features(self, layer: int, hidden: Tensor) -> Tensor:
        """Added here, as the decoder would do it through a mask of the input's full length."""
        is_image, tokens = self.context.spans.image, self.tokens(layer)
        numbers = is_image.flatten().cumsum(dim=0).view_as(is_image) - 1
        numbers, is_image = (
            tokens.gather(x[:, self.chunk.columns]).to(hidden.device) for x in (numbers, is_image)
        )
        features = self.context.deepstack_features[layer].to(hidden.device, hidden.dtype)
        return torch.where(is_image[..., None], hidden + features[numbers], hidden)

    def attend_in(self, layer: int, backend: Backend, attention: Attention, value: Tensor) -> Any:
        """Attend, then score the image tokens if a cut follows, and hold the layer to its budget."""
        output, tokens = self._output(layer, backend, attention, value), self.tokens(layer)
        if self.selection.is_read(layer):
            module = self.context.decoder.layers[layer].get_submodule(ATTENTION)
            with selecting(value.device):
                self.selection.observe(attention, tokens, self.rope, module)
                if self.chooses_early:
                    self.selection.choose(value.new_empty(*self.context.embeds.shape[:2], 0))
        if layer not in self.layers:  # there is no cache, or it shares the keys of another
            return output
        if self.evictor is not None:
            with selecting(value.device):
                self.evictor.compress(self.layers[layer], tokens, self.inputs, attention, self.end)
        else:
            self.layers[layer].end_chunk(self.end, self.chunk.is_prompt, self.memo)
        return output

    def _output(self, layer: int, backend: Backend, attention: Attention, value: Tensor) -> Any:
        query, source = attention.queries, self.layers.get(self.state.layers[layer].source or 0)
        if self.context.is_one_token and source is not None and not torch.is_grad_enabled():
            output = source.attend_sparsely(query, attention.index[:, 0] >= 0, attention.scale)
            if output is not None:
                return output, None
        if layer >= self.tail or (self.wants_last_only and layer == self.last):
            attend, mask = self._backend(layer, backend, attention)
            mask = mask if mask is None or mask.ndim == 2 else mask[:, :, -1:]
            output, weights = attend(query[:, :, -1:], attention.keys, value, mask)
            return output if layer >= self.tail else output.expand(-1, query.shape[2], -1, -1), weights
        scores_all = self.skips_dead_compute and self.evictor is not None and self.evictor.scores_every_query
        if (
            scores_all
            and layer in self.layers
            and is_plain_float(query)
            and self.masks.form is MaskFormat.BOOLEAN
        ):
            # The probabilities are computed anyway. On a GPU the backend's kernel is still faster.
            return attention.attend(value, self.tokens(layer).present), None
        return super().attend_in(layer, backend, attention, value)


def _ignore_the_unpredicted(targets: Tensor, dropped: Tensor) -> None:
    """A dropped token has no logits, so the label that follows it can teach nothing."""
    targets.masked_fill_(upload(dropped[:, : targets.shape[1]], targets.device), IGNORED_LABEL)


def _keeping_all_logits(stock: Stock, **inputs: Any) -> Any:
    return stock(**{**inputs, "logits_to_keep": 0})


def _last_token(hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
    """Its hidden state. The layer's other `inputs` are changed in place."""
    inputs["position_embeddings"] = tuple(x[:, -1:] for x in inputs["position_embeddings"])
    inputs.update({x: inputs[x][:, -1:] for x in PER_TOKEN_INPUTS if inputs.get(x) is not None})
    if inputs.get("position_ids") is not None:
        inputs["position_ids"] = inputs["position_ids"][..., -1:]
    return hidden[:, -1:]


def _joined(whole: Any, part: Any, chunk: Chunk, shape: torch.Size) -> Any:
    """The output so far, with one more chunk's columns written in."""

    def joined(into: Tensor | None, hidden: Tensor | None) -> Tensor | None:
        if hidden is None:
            return None
        into = hidden.new_zeros(shape) if into is None else into
        into[:, chunk.columns] += hidden.masked_fill(~chunk.present.to(hidden.device)[..., None], 0)
        return into

    changes: dict[str, Any] = {
        "last_hidden_state": joined(whole and whole.last_hidden_state, part.last_hidden_state)
    }
    if part.hidden_states is not None:
        earlier = whole.hidden_states if whole else [None] * len(part.hidden_states)
        changes["hidden_states"] = tuple(map(joined, earlier, part.hidden_states))
    return replace(part, **changes)
