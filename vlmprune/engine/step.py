"""One pass through the decoder's layers: a whole call, or one chunk of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vlmprune.engine.attention import Attention
from vlmprune.engine.decoding import Decoding
from vlmprune.engine.eviction import Evictor
from vlmprune.engine.feed import Feed
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.masks import build_mask
from vlmprune.engine.selection import prompt_attention
from vlmprune.engine.slots import Slots
from vlmprune.engine.tap import modelling_function

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


class Step:
    """Under gradient checkpointing a layer runs again in the backward pass, so nothing here is used up."""

    def __init__(self, call: Call, columns: slice, present: Tensor, is_prompt: bool) -> None:
        self.call = call
        self.columns = columns
        self.present = present
        self.full = call.feed(columns, present, after_cut=False)
        self._reduced: Feed | None = None
        self._image_attention: dict[int, Tensor] = {}
        self._last_join: tuple[Slots, Feed, Slots] | None = None
        self._last_mask: tuple[Slots, torch.device, Tensor | None] | None = None
        bound = call.plan.bound
        self.renumbers = bound is not None and bound.renumbers
        self.evictor: Evictor | None = None
        self.decoding: Decoding | None = None
        if bound is None or call.cache is None:
            return
        is_one_token = present.shape[1] == 1 and not self.full.slots.has_filler
        # Decoding writes in place, which a backward pass could not follow.
        if is_one_token and not is_prompt and call.cache.layers[0].buffers and not torch.is_grad_enabled():
            self.decoding = Decoding(bound, call.cache.layers, self.feed)
            return
        for layer in call.cache.layers:
            layer.separate()
        if is_prompt or bound.decode == "bounded":
            self.evictor = Evictor(bound, is_prompt, self.full.slots.counts, call.first_column + columns.stop)

    def feed(self, layer: int) -> Feed:
        if layer < self.call.cut:
            return self.full
        if self._reduced is None:
            self._reduced = self.call.feed(self.columns, self.present, after_cut=True)
        return self._reduced

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        """The layer's hidden states. Its other `inputs` are changed in place."""
        call = self.call
        if number == call.cut and call.kept is None:
            call.choose(hidden, self._image_attention)
        feed = self.feed(number)
        if number == call.cut:
            hidden = feed.gather(hidden)
            self._place(feed, hidden, inputs)
        inputs.update(feed.layer_inputs)
        if self.renumbers:
            # Keys are stored unrotated and rotated afresh for each call, so they cannot drift.
            one = hidden.new_ones(1, 1, inputs["position_embeddings"][0].shape[-1])
            inputs["position_embeddings"] = (one, torch.zeros_like(one))
        if call.cache is not None:
            call.cache.layers[number].expects_update = True
        return hidden

    def _place(self, feed: Feed, hidden: Tensor, inputs: dict[str, Any]) -> None:
        """Give the layers after the cut the positions of the tokens that are left."""
        method = self.call.plan.tokens
        assert method is not None
        position_ids = feed.gather(inputs["position_ids"])
        if method.positions == "compact" and feed.given != self.full.given:
            dropped_before = feed.gather(self.full.slots.index[:, 0]) - feed.slots.index[:, 0]
            position_ids = position_ids - dropped_before.to(position_ids.device)
            rotation = self.call.decoder.rotary_emb(hidden, position_ids.clamp_(min=0))
        elif feed.columns is not None:
            rotation = tuple(feed.gather(part) for part in inputs["position_embeddings"])
        else:
            return
        feed.layer_inputs = {"position_ids": position_ids, "position_embeddings": rotation}

    def attend(
        self,
        module: Any,
        backend: Callable[..., Any],
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
    ) -> Any:
        call, number = self.call, module.layer_idx
        feed = self.feed(number)
        layer = None if call.cache is None else call.cache.layers[number]
        slots = feed.slots if layer is None else self._store(layer, feed)
        if self.renumbers:
            query, key = self._rotate_by_place(module, query, key, slots)
        output = backend(query, key, value, self._mask(slots, query))

        if self.decoding is not None:
            self.decoding.observe(query, key, scale)
        scores_images = number == call.cut - 1 and call.kept is None
        if scores_images or self.evictor is not None:
            present = slots.present().to(key.device) if slots.has_filler else None
            attention = Attention(query, key, present, scale)
            if scores_images and call.plan.tokens is not None:
                self._image_attention = prompt_attention(call.plan.tokens, call.spans, attention)
            if self.evictor is not None and layer is not None:
                self.evictor.bound(layer, feed, attention)
        return output

    def _store(self, layer: PrunedLayer, feed: Feed) -> Slots:
        """Record what the slots that the layer has just filled hold."""
        bound, stored = self.call.plan.bound, layer.slots
        if stored is not None and self.decoding is not None:
            return stored
        if stored is None and bound is not None:
            keys = layer.buffers[0]
            layer.slots = feed.slots.map(lambda x: x.to(keys.device)).per_head(keys.shape[1], bound.scored)
        elif stored is None:
            layer.slots = feed.slots
        else:
            if self._last_join is None or self._last_join[:2] != (stored, feed):
                self._last_join = (stored, feed, stored.followed_by(feed.slots))
            layer.slots = self._last_join[2]
        return layer.slots

    def _mask(self, slots: Slots, query: Tensor) -> Tensor | None:
        if self._last_mask is None or self._last_mask[:2] != (slots, query.device):
            self._last_mask = None  # freed before its successor is built
            self._last_mask = (slots, query.device, build_mask(slots, query.shape[2], self.call.masks, query))
        return self._last_mask[2]

    def _rotate_by_place(
        self, module: nn.Module, query: Tensor, key: Tensor, slots: Slots
    ) -> tuple[Tensor, Tensor]:
        index = slots.index[:, 0]
        places = index.argsort(dim=1).argsort(dim=1) - (index < 0).sum(dim=1, keepdim=True)
        cos, sin = (part.to(key.device) for part in self.call.decoder.rotary_emb(key, places.clamp_(min=0)))
        rotate = modelling_function(module, "apply_rotary_pos_emb")
        new = query.shape[2]
        # It rotates a query and a key of one length together, so each goes with an empty partner.
        return rotate(query, query[:, :0], cos[:, -new:], sin[:, -new:])[0], rotate(
            key[:, :0], key, cos, sin
        )[1]
