"""One pass through the decoder's layers: a whole call, or one chunk of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vlmprune.engine.attention import Attention
from vlmprune.engine.decoding import Decoding
from vlmprune.engine.eviction import Evictor
from vlmprune.engine.feed import Feed
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.masks import MaskFormat, build_mask, build_sight_mask
from vlmprune.engine.placement import Placement
from vlmprune.engine.selection import prompt_attention
from vlmprune.engine.sight import Sight, ends_of_images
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
        self.placement = Placement(call, columns, self.full)
        self.position_ids = self.placement.position_ids
        # Layers mostly share their slots, so each of these is worked out once for each kind of layer.
        self._joined: dict[tuple[Slots, Feed], Slots] = {}
        self._slid: dict[Slots, tuple[Tensor, Slots]] = {}
        self._sights: dict[tuple[Feed, int | None], Sight | None] = {}
        self._masks: dict[int | None, tuple[object, Tensor | None]] = {}
        bound = call.plan.bound
        self.renumbers = bound is not None and bound.renumbers
        self.evictor: Evictor | None = None
        self.decoding: Decoding | None = None
        if bound is None or call.cache is None:
            return
        is_one_token = present.shape[1] == 1 and not self.full.slots.has_filler
        # Decoding writes in place, which a backward pass could not follow.
        if is_one_token and not is_prompt and call.cache.layers[0].buffers and not torch.is_grad_enabled():
            self.decoding = Decoding(bound, call.cache.layers, self.feed, self.sight)
            return
        for layer in call.cache.layers:
            layer.separate()
        if is_prompt or bound.decode == "bounded":
            self.evictor = Evictor(bound, is_prompt, self.full, call.first_column + columns.stop)

    def feed(self, layer: int) -> Feed:
        if layer < self.call.cut:
            return self.full
        if self._reduced is None:
            self._reduced = self.call.feed(self.columns, self.present, after_cut=True)
        return self._reduced

    def sight(self, layer: int) -> Sight | None:
        """None where each query simply sees all before it."""
        call, feed, window = self.call, self.feed(layer), self.call.history.windows[layer]
        window = window if window is not None and max(self.full.given) > window else None
        if window is None and not call.sees_ahead:
            return None
        if (feed, window) not in self._sights:
            newest = feed.slots.index[:, 0].long()
            oldest = torch.zeros_like(newest)
            if window is not None:
                positions = feed.gather(call.spans.positions[:, self.columns])
                oldest = call.history.oldest_visible(layer, positions).to(newest.device)
            if call.sees_ahead:
                is_image = call.spans.image[:, self.columns].to(newest.device)
                index = feed.scatter(newest[..., None] + 1, is_image.shape[1])[..., 0] - 1
                newest = feed.gather(ends_of_images(index, is_image))
            self._sights[feed, window] = Sight(oldest, newest)
        return self._sights[feed, window]

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        """The layer's hidden states. Its other `inputs` are changed in place."""
        call = self.call
        if 0 < number <= len(call.late_features):
            hidden = self._with_late_features(number - 1, hidden)
        if number == call.cut and call.kept is None:
            call.choose(hidden, self._image_attention)
        if number == call.cut:
            hidden = self.feed(number).gather(hidden)
        if number >= call.cut:
            inputs.update(self.placement.after_cut(number, self.feed(number), hidden, inputs))
        if self.renumbers:
            # Keys are stored unrotated and rotated afresh for each call, so they cannot drift.
            one = hidden.new_ones(1, 1, inputs["position_embeddings"][0].shape[-1])
            inputs["position_embeddings"] = (one, torch.zeros_like(one))
        if call.cache is not None:
            call.cache.layers[number].expects_update = True
        return hidden

    def _with_late_features(self, layer: int, hidden: Tensor) -> Tensor:
        """Added here, as the decoder would do it through a mask of the input's full length."""
        is_image, feed = self.call.spans.image, self.feed(layer)
        numbers = is_image.flatten().cumsum(dim=0).view_as(is_image) - 1
        numbers, is_image = (feed.gather(x[:, self.columns]).to(hidden.device) for x in (numbers, is_image))
        features = self.call.late_features[layer].to(hidden.device, hidden.dtype)
        return torch.where(is_image[..., None], hidden + features[numbers], hidden)

    def attend(
        self,
        module: Any,
        backend: Callable[[bool], Callable[..., Any]],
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
        index, sight = slots.index if layer is None else layer.own_index(slots), self.sight(number)
        # FlashAttention takes no mask but padding, so SDPA stands in where more is needed.
        needs_sdpa = sight is not None and call.masks is MaskFormat.PADDING_ONLY
        output = backend(needs_sdpa)(query, key, value, self._mask(number, slots, index, query))

        if self.decoding is not None:
            self.decoding.observe(query, key, scale)
            return output
        scores_images = number == call.cut - 1 and call.kept is None
        if scores_images or self.evictor is not None:
            present = slots.present().to(key.device) if slots.has_filler else None
            attention = Attention(query, key, present, scale, sight, index)
            if scores_images and call.plan.tokens is not None:
                self._image_attention = prompt_attention(call.plan.tokens, call.spans, attention)
            if self.evictor is not None and layer is not None:
                self.evictor.bound(layer, feed, attention)
                return output
        if layer is not None and call.history.windows[number] is not None:
            self._slide(layer, slots)
        return output

    def _slide(self, layer: PrunedLayer, slots: Slots) -> None:
        history = layer.history
        if (counts := history.within_window(layer.number, slots.counts)) != slots.counts:
            if slots not in self._slid:
                self._slid[slots] = slots.packed(slots.index.argsort(dim=2, descending=True), counts)
            layer.take(*self._slid[slots])
            history.slid_at = self.call.first_column + self.columns.stop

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
        elif bound is not None:
            layer.slots = stored.followed_by(feed.slots)
        else:
            if (stored, feed) not in self._joined:
                self._joined[stored, feed] = stored.followed_by(feed.slots)
            layer.slots = self._joined[stored, feed]
        return layer.slots

    def _mask(self, number: int, slots: Slots, index: Tensor, query: Tensor) -> Tensor | None:
        form, sight, window = self.call.masks, self.sight(number), self.call.history.windows[number]
        if sight is not None and index.shape[1] > 1:  # each head holds tokens of its own
            return build_sight_mask(sight, index, form, query)
        made_for = (slots, query.device)
        if window not in self._masks or self._masks[window][0] != made_for:
            self._masks.pop(window, None)  # freed before its successor is built
            if sight is None:
                self._masks[window] = made_for, build_mask(slots, query.shape[2], form, query)
            else:
                self._masks[window] = made_for, build_sight_mask(sight, index, form, query)
        return self._masks[window][1]

    def _rotate_by_place(
        self, module: Any, query: Tensor, key: Tensor, slots: Slots
    ) -> tuple[Tensor, Tensor]:
        index = slots.index[:, 0]
        places = index.argsort(dim=1).argsort(dim=1) - (index < 0).sum(dim=1, keepdim=True)
        rotation = self.call.family.rotation(self.call.decoder, module.layer_idx, key, places.clamp_(min=0))
        cos, sin = (part.to(key.device) for part in rotation)
        rotate = modelling_function(module, "apply_rotary_pos_emb")
        new = query.shape[2]
        # It rotates a query and a key of one length together, so each goes with an empty partner.
        return rotate(query, query[:, :0], cos[:, -new:], sin[:, -new:])[0], rotate(
            key[:, :0], key, cos, sin
        )[1]
