"""What one pass's queries may see in each layer, worked out once for each distinct layout."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from vlmprune.engine.feed import Feed
from vlmprune.engine.masks import build_mask, build_sight_mask
from vlmprune.engine.sight import Sight, ends_of_images
from vlmprune.engine.slots import Slots

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


class Visibility:
    def __init__(self, call: Call, columns: slice, full: Feed) -> None:
        self.call, self.columns, self.longest = call, columns, max(full.given)
        self._sights: dict[tuple[Feed, int | None], Sight] = {}
        self._masks: dict[int | None, tuple[object, Tensor | None]] = {}  # the latest, by window

    def sight(self, layer: int, feed: Feed) -> Sight | None:
        """None where each query simply sees all before it."""
        call, window = self.call, self.call.history.windows[layer]
        window = window if window is not None and self.longest >= window else None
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

    def mask(self, layer: int, feed: Feed, slots: Slots, index: Tensor, query: Tensor) -> Tensor | None:
        form, sight, window = self.call.masks, self.sight(layer, feed), self.call.history.windows[layer]
        if slots.width == feed.slots.width:  # nothing is stored, so every head and layer holds the same
            slots, index = feed.slots, feed.slots.index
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
