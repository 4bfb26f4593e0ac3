"""The positions of one pass's tokens, and the rotations that the layers after the cut get for them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from vlmprune.engine.feed import Feed
from vlmprune.engine.slots import Slots
from vlmprune.engine.tap import modelling_function

if TYPE_CHECKING:
    from vlmprune.engine.call import Call


class Placement:
    def __init__(self, call: Call, columns: slice, full: Feed) -> None:
        self.call, self.full = call, full
        given = call.inputs.get("position_ids")
        if given is None:
            given = torch.arange(call.embeds.shape[1], device=call.embeds.device)[None] + call.first_column
        self.position_ids: Tensor = given[..., columns]
        self._placed: dict[object, dict[str, Any]] = {}

    def after_cut(self, layer: int, feed: Feed, hidden: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        """What replaces the `inputs` that the decoder gives this layer."""
        kind = feed, self.call.history.windows[layer]  # sliding layers may rotate differently
        if kind not in self._placed:
            self._placed[kind] = self._place(layer, feed, hidden, inputs)
        return self._placed[kind]

    def _place(self, layer: int, feed: Feed, hidden: Tensor, inputs: dict[str, Any]) -> dict[str, Any]:
        call, method = self.call, self.call.plan.tokens
        if method is not None and method.positions == "compact" and feed.given != self.full.given:
            dropped_before = feed.gather(self.full.slots.index[:, 0]) - feed.slots.index[:, 0]
            places = (feed.gather(self.position_ids) - dropped_before.to(self.position_ids.device)).clamp_(
                min=0
            )
            return {
                "position_ids": places,
                "position_embeddings": call.family.rotation(call.decoder, layer, hidden, places),
            }
        if feed.columns is None:
            return {}
        given = inputs.get("position_ids")
        return {
            "position_ids": None if given is None else feed.gather(given),
            "position_embeddings": tuple(feed.gather(part) for part in inputs["position_embeddings"]),
        }

    def rotated_by_place(
        self, module: Any, query: Tensor, key: Tensor, slots: Slots
    ) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
        """Rotated by each entry's place in the cache, as keys are stored unrotated; and the new angles."""
        index = slots.index[:, 0]
        places = index.argsort(dim=1).argsort(dim=1) - (index < 0).sum(dim=1, keepdim=True)
        rotation = self.call.family.rotation(self.call.decoder, module.layer_idx, key, places.clamp_(min=0))
        cos, sin = (part.to(key.device) for part in rotation)
        rotate = modelling_function(module, "apply_rotary_pos_emb")
        new = query.shape[2]
        own = cos[:, -new:], sin[:, -new:]
        # It rotates a query and a key of one length together, so each goes with an empty partner.
        return rotate(query, query[:, :0], *own)[0], rotate(key[:, :0], key, cos, sin)[1], own
