"""The positions of a pass's tokens, and the rotary embeddings that each layer gets for them."""

from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import modelling_function
from vlmprune.engine.context import Chunk, Context
from vlmprune.engine.kv.slots import Slots
from vlmprune.engine.kv.tokens import ActiveTokens


class RoPE:
    def __init__(self, context: Context, chunk: Chunk, inputs: ActiveTokens) -> None:
        self.context, self.inputs, self.rotation = context, inputs, context.request.family.rotation
        if (given := context.inputs.get("position_ids")) is None:
            given = (
                torch.arange(context.embeds.shape[1], device=context.embeds.device)[None]
                + context.past.columns
            )
        self.position_ids: Tensor = given[..., chunk.columns]
        self.by_cache_place = context.plan.bound is not None and context.plan.bound.renumbers
        self.angles: Any = None  # the cosines and sines of the layer that is running
        self._by_place: tuple[Slots | None, Any] = None, None
        self._identity: tuple[Tensor, Tensor] | None = None
        self._after_cut: dict[object, dict[str, Any]] = {}

    def enter_layer(self, layer: int, tokens: ActiveTokens, hidden: Tensor, inputs: dict[str, Any]) -> None:
        """Change the layer's `inputs` to suit its `tokens`."""
        if tokens is not self.inputs:
            kind = tokens, self.context.state.layers[layer].window  # sliding layers may rotate differently
            if kind not in self._after_cut:
                self._after_cut[kind] = self.after_cut(layer, tokens, hidden, inputs)
            inputs.update(self._after_cut[kind])
        self.angles = inputs["position_embeddings"]
        if self.by_cache_place:  # keys are stored unrotated, and `rotate` turns them afresh, so none drifts
            if self._identity is None or self._identity[0].device != hidden.device:
                one = hidden.new_ones(1, 1, self.angles[0].shape[-1])
                self._identity = one, torch.zeros_like(one)
            inputs["position_embeddings"] = self._identity

    def after_cut(
        self, layer: int, tokens: ActiveTokens, hidden: Tensor, inputs: dict[str, Any]
    ) -> dict[str, Any]:
        def gathered(value: Any) -> Any:
            return tuple(map(tokens.gather, value)) if isinstance(value, tuple) else tokens.gather(value)

        context, method = self.context, self.context.plan.tokens
        names = context.state.layers[layer].per_token_inputs
        own = {name: gathered(inputs[name]) for name in names if inputs.get(name) is not None}
        if method is not None and method.positions == "compact" and tokens.seen != self.inputs.seen:
            dropped_before = tokens.gather(self.inputs.slots.index[:, 0]) - tokens.slots.index[:, 0]
            places = tokens.gather(self.position_ids) - dropped_before.to(self.position_ids.device)
            own["position_ids"] = places.clamp_(min=0)
            own["position_embeddings"] = self.rotation(context.decoder, layer, hidden, places)
        return own

    def rotate(self, module: Any, query: Tensor, key: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """By each entry's place in the cache, if the cache method renumbers. Else the layer has done it."""
        if not self.by_cache_place:
            return query, key
        if self._by_place[0] is not slots:  # while decoding, a group's layers all hold the same tokens
            index = slots.index[:, 0]
            places = index.argsort(dim=1).argsort(dim=1) - (index < 0).sum(dim=1, keepdim=True)
            self._by_place = (
                slots,
                self.rotation(self.context.decoder, module.layer_idx, key, places.clamp_(min=0)),
            )
        (cos, sin), new = (part.to(key.device) for part in self._by_place[1]), query.shape[2]
        self.angles, apply = (
            (cos[:, -new:], sin[:, -new:]),
            modelling_function(module, "apply_rotary_pos_emb"),
        )
        # It rotates a query and a key of one length together, so each goes with an empty partner.
        return apply(query, query[:, :0], *self.angles)[0], apply(key[:, :0], key, cos, sin)[1]
