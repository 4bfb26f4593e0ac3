"""Attention masks for a layer, from its own slots."""

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.attention.formats import MaskFormat, additive, mask_format
from vlmprune.engine.attention.scores import Attention, AttentionRange
from vlmprune.engine.inputs.context import Chunk, Context
from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.kv.tokens import ActiveTokens


class MaskBuilder:
    """The masks of one pass. Layers mostly agree, so each distinct mask is built once."""

    def __init__(self, context: Context, chunk: Chunk, inputs: ActiveTokens) -> None:
        self.context, self.columns, self.longest = context, chunk.columns, max(inputs.seen)
        self.form, self.layers = mask_format(context.backend), context.state.layers
        self._ranges: dict[tuple[ActiveTokens, int | None], AttentionRange] = {}
        self._masks: dict[int | None, tuple[object, Tensor | None]] = {}  # the latest, by window

    def lacks_shared_tokens(self, layer: int) -> bool:
        """Whether it shares the keys of a layer that has other tokens."""
        context, state = self.context, self.context.state
        is_late = self.layers[layer].shares_keys and state.is_cut_from_source(layer)
        return is_late and (context.removes_tokens or state.has_lost)

    def range(self, layer: int, tokens: ActiveTokens) -> AttentionRange | None:
        """None where each query simply sees all before it."""
        context, spec = self.context, self.layers[layer]
        slides = spec.slides and spec.forgets(self.longest)
        is_two_way = context.is_bidirectional and (
            spec.slides or context.request.family.two_way_layers == "all"
        )
        if not slides and not is_two_way and not self.lacks_shared_tokens(layer):
            return None
        if (tokens, spec.window) not in self._ranges:
            newest = tokens.slots.index[:, 0].long()
            oldest = torch.zeros_like(newest)
            if slides:
                positions = tokens.gather(context.spans.positions[:, self.columns])
                oldest = upload(context.state.oldest_visible(layer, positions), newest.device)
            if is_two_way:
                is_image = upload(context.spans.image[:, self.columns], newest.device)
                index = tokens.scatter(newest[..., None] + 1, is_image.shape[1])[..., 0] - 1
                newest = tokens.gather(_highest_in_images(index, is_image, index >= 0))
                if slides and context.request.family.images_overrule_window:
                    first = -_highest_in_images(-index, is_image, index >= 0)
                    oldest = oldest.minimum(tokens.gather(first).clamp(min=0))
            self._ranges[tokens, spec.window] = AttentionRange(oldest, newest)
        return self._ranges[tokens, spec.window]

    def mask(self, layer: int, tokens: ActiveTokens, slots: Slots, attention: Attention) -> Tensor | None:
        query, index, limits, window = (
            attention.queries,
            attention.index,
            attention.range,
            self.layers[layer].window,
        )
        # With nothing stored, every head and layer holds the same.
        if slots.width == tokens.slots.width and not self.lacks_shared_tokens(layer):
            slots, index = tokens.slots, tokens.slots.index
        if limits is not None and index.shape[1] > 1:  # each head holds tokens of its own
            return _range_mask(limits, index, self.form, query)
        made_for = (slots, query.device)
        if window not in self._masks or self._masks[window][0] != made_for:
            self._masks.pop(window, None)  # freed before its successor is built
            if limits is None:
                self._masks[window] = made_for, causal_mask(slots, query.shape[2], self.form, query)
            else:
                self._masks[window] = made_for, _range_mask(limits, index, self.form, query)
        return self._masks[window][1]


def _highest_in_images(values: Tensor, is_image: Tensor, is_present: Tensor) -> Tensor:
    """`values`, with each image token's raised to the highest of those present in its run."""
    runs, counts = (~is_image).cumsum(dim=1), is_image & is_present
    least = torch.iinfo(values.dtype).min
    highest = values.new_full((len(values), values.shape[1] + 1), least)
    highest.scatter_reduce_(1, runs, values.masked_fill(~counts, least), "amax")
    return torch.where(counts, highest.gather(1, runs), values)


def causal_mask(slots: Slots, queries: int, form: MaskFormat, like: Tensor) -> Tensor | None:
    """The mask for the last `queries` slots, which see each earlier entry and themselves."""
    if form is MaskFormat.PADDING_ONLY:
        return slots.present().to(like.device) if slots.has_padding else None
    # Without a mask, SDPA aligns causality to the first key, which is right only if nothing is stored.
    if not slots.has_padding and (queries == 1 or (form is MaskFormat.BOOLEAN and queries == slots.width)):
        return None
    visible = slots.present().to(like.device)[:, None, None, :]
    if queries > 1:
        causal = torch.ones(queries, slots.width, dtype=torch.bool, device=like.device)
        visible = visible & causal.tril_(slots.width - queries)
    return _in_format(visible, form, like)


def _range_mask(limits: AttentionRange, index: Tensor, form: MaskFormat, query: Tensor) -> Tensor:
    visible = limits.visible(index.to(query.device))
    if visible.shape[1] > 1:
        visible = visible.repeat_interleave(query.shape[1] // visible.shape[1], dim=1)
    return _in_format(visible, form, query)


def _in_format(visible: Tensor, form: MaskFormat, like: Tensor) -> Tensor:
    return additive(visible, like.dtype) if form is MaskFormat.ADDITIVE else visible
