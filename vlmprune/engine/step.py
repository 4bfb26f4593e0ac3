"""One pass through the decoder's layers: a whole call, or one chunk of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vlmprune.engine.attention import Attention, is_plain_float
from vlmprune.engine.decoding import Decoding
from vlmprune.engine.eviction import Evictor
from vlmprune.engine.feed import Feed
from vlmprune.engine.layer import PrunedLayer
from vlmprune.engine.masks import MaskFormat
from vlmprune.engine.placement import Placement
from vlmprune.engine.sight import Sight
from vlmprune.engine.slots import Slots
from vlmprune.engine.stopwatch import selecting
from vlmprune.engine.visibility import Visibility
from vlmprune.methods import CacheMethod

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


class Step:
    """Under gradient checkpointing a layer runs again in the backward pass, so nothing here is used up."""

    def __init__(self, call: Call, columns: slice, present: Tensor, is_prompt: bool) -> None:
        self.call = call
        self.columns = columns
        self.present = present
        self.full = call.feed(columns, present, cuts=0)
        self._feeds = [self.full]  # by the cuts passed
        self._rotation: Any = None  # of the layer that is running
        self.placement = Placement(call, columns, self.full)
        self.visibility = Visibility(call, columns, self.full)
        # Layers mostly share their slots, so each of these is worked out once for each kind of layer.
        self._joined: dict[tuple[Slots, Feed], Slots] = {}
        self._slid: dict[Slots, tuple[Tensor, Slots]] = {}
        bound = call.plan.bound
        self.renumbers = bound is not None and bound.renumbers
        self.evictor: Evictor | None = None
        self.decoding: Decoding | None = None
        if bound is not None and call.cache is not None:
            self._start_bounding(bound, call.cache.layers, is_prompt)

        # A request that loses nothing takes no shortcut, and so stays identical to stock, rounding included.
        self.is_hurried = (
            is_prompt and (call.selection.removes or self._will_evict()) and call.allows_shortcuts()
        )
        method = call.plan.tokens
        self.chooses_early = self.is_hurried and method is not None and method.ignores_hidden
        self.wants_last_only = self.is_hurried and call.wants_last_logits

    def _start_bounding(self, bound: CacheMethod, layers: list[PrunedLayer], is_prompt: bool) -> None:
        is_one_token = self.present.shape[1] == 1 and not self.full.slots.has_filler
        # Decoding writes in place, which a backward pass could not follow.
        if is_one_token and not is_prompt and layers[0].buffers and not torch.is_grad_enabled():
            self.decoding = Decoding(bound, layers, self.feed, self.sight)
            return
        for layer in layers:
            layer.separate()
        if is_prompt or bound.decode == "bounded":
            self.evictor = Evictor(bound, is_prompt, self.full, self.call.first_column + self.columns.stop)

    def _will_evict(self) -> bool:
        rows = zip(self.full.given, self.call.history.rows, strict=True)
        return self.evictor is not None and any(given > min(row.layer_budgets) for given, row in rows)

    def feed(self, layer: int) -> Feed:
        call, cuts = self.call, self.call.history.cuts_before(layer)
        while len(self._feeds) <= cuts:
            feed = call.feed(self.columns, self.present, len(self._feeds))
            self._feeds.append(feed.shortened(self._feeds[-1]) if call.selection.removes else feed)
        return self._feeds[cuts]

    def sight(self, layer: int) -> Sight | None:
        return self.visibility.sight(layer, self.feed(layer))

    def enter_layer(self, number: int, hidden: Tensor, inputs: dict[str, Any]) -> Tensor:
        """The layer's hidden states. Its other `inputs` are changed in place."""
        call = self.call
        if 0 < number <= len(call.late_features):
            hidden = self._with_late_features(number - 1, hidden)
        if call.selection.is_next(number):
            with selecting(hidden.device):
                call.selection.choose(self.feed(number - 1).scatter(hidden, self.present.shape[1]))
        if number in call.history.cuts:
            hidden = self.feed(number).narrow(hidden)
        if call.history.cuts_before(number):
            inputs.update(self.placement.after_cut(number, self.feed(number), hidden, inputs))
        self._rotation = inputs["position_embeddings"]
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
        backend: Callable[[str], Callable[..., Any]],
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
            query, key, self._rotation = self.placement.rotated_by_place(module, query, key, slots)
        index, sight = slots.index if layer is None else layer.own_index(slots), self.sight(number)
        scores_images = call.selection.is_next(number + 1)
        last_only = self.wants_last_only and number == call.depth - 1

        def run_backend() -> Any:
            # FlashAttention takes no mask but padding, so SDPA stands in where more is needed.
            attend = backend("sdpa" if sight and call.masks is MaskFormat.PADDING_ONLY else call.backend)
            mask = self.visibility.mask(number, feed, slots, index, query)
            if not last_only:
                return attend(query, key, value, mask)
            output, weights = attend(
                query[:, :, -1:], key, value, mask if mask is None or mask.ndim == 2 else mask[:, :, -1:]
            )
            return output.expand(-1, query.shape[2], -1, -1), weights

        if self.decoding is not None:
            output = run_backend()
            self.decoding.observe(query, key, scale)
            return output
        attention = None
        if scores_images or self.evictor is not None:
            present = slots.present().to(key.device) if slots.has_filler else None
            attention = Attention(query, key, present, scale, sight, index)
        if attention is not None and not last_only and self._attends_while_scoring(query):
            output = attention.attend(value, feed.present), None
        else:
            output = run_backend()

        if attention is not None:
            with selecting(key.device):
                self._select(attention, layer, feed, scores_images)
        if self.evictor is None and layer is not None and call.history.windows[number] is not None:
            self._slide(layer, slots)
        return output

    def _attends_while_scoring(self, query: Tensor) -> bool:
        """Where every query scores, the probabilities are made anyway. On a GPU the backend's kernel wins."""
        if not self.is_hurried or self.evictor is None or not self.evictor.scores_every_query():
            return False
        return is_plain_float(query) and self.call.masks is MaskFormat.BOOLEAN

    def _select(
        self, attention: Attention, layer: PrunedLayer | None, feed: Feed, scores_images: bool
    ) -> None:
        call = self.call
        if scores_images:
            call.selection.observe(attention, feed, self._rotation)
            if self.chooses_early:
                call.selection.choose(attention.keys.new_empty(*call.embeds.shape[:2], 0))
        if self.evictor is not None and layer is not None:
            self.evictor.bound(layer, feed, attention)

    def _slide(self, layer: PrunedLayer, slots: Slots) -> None:
        end = self.call.first_column + self.columns.stop
        if (counts := layer.history.shrink(layer.number, slots.counts, slots.counts, end)) != slots.counts:
            if slots not in self._slid:
                self._slid[slots] = slots.packed(slots.index.argsort(dim=2, descending=True), counts)
            layer.take(*self._slid[slots])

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
