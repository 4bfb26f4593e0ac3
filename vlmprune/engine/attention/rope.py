"""The positions of a pass's tokens, and the rotary embeddings that each layer gets for them."""

from collections.abc import Callable
from functools import cache
from inspect import signature
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.compat import modelling_function
from vlmprune.engine.inputs.context import Chunk, Context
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
        bound, method = context.plan.bound, context.plan.tokens
        self.by_cache_place = bound is not None and bound.renumbers
        is_read = method is not None and (not method.rotates or "keys" in method.needs)
        self._is_read = bool(context.pools) and is_read
        self.angles: Any = None  # the cosines and sines of the layer that is running
        self._uses: list[bool] = []  # not empty once that layer has used them, as some never do
        self._by_place: tuple[object, Any] = None, None
        self._identities: dict[object, tuple[Tensor, Tensor]] = {}
        self._after_cut: dict[object, dict[str, Any]] = {}

    def enter_layer(self, layer: int, tokens: ActiveTokens, hidden: Tensor, inputs: dict[str, Any]) -> None:
        """Change the layer's `inputs` to suit its `tokens`."""
        if tokens is not self.inputs:
            kind = tokens, self.context.state.layers[layer].kind  # each kind may rotate in its own way
            if kind not in self._after_cut:
                self._after_cut[kind] = self.after_cut(layer, tokens, hidden, inputs)
            inputs.update(self._after_cut[kind])
        self.angles = inputs["position_embeddings"]
        if self.angles is None or not (self.by_cache_place or self._is_read):
            self._uses = []
            return
        cos, sin = self.angles
        if self.by_cache_place:  # keys are stored unrotated, and `rotate` turns them afresh, so none drifts
            if (key := (cos.shape[-1], hidden.device)) not in self._identities:
                one = hidden.new_ones(1, 1, cos.shape[-1])
                self._identities[key] = one, torch.zeros_like(one)
            cos, sin = self._identities[key]
        self._uses = []
        inputs["position_embeddings"] = _Watched.of(cos, self._uses), sin

    def after_cut(
        self, layer: int, tokens: ActiveTokens, hidden: Tensor, inputs: dict[str, Any]
    ) -> dict[str, Any]:
        context, method = self.context, self.context.plan.tokens
        own: dict[str, Any] = {}
        if inputs.get("position_ids") is not None:
            ids = inputs["position_ids"]  # M-RoPE's axes come first
            has_axes = ids.ndim == 3
            own["position_ids"] = (
                tokens.gather(ids.movedim(0, 2)).movedim(2, 0) if has_axes else tokens.gather(ids)
            )
        if inputs["position_embeddings"] is not None:
            own["position_embeddings"] = tuple(map(tokens.gather, inputs["position_embeddings"]))
        if method is not None and method.positions == "compact" and tokens.seen != self.inputs.seen:
            dropped_before = tokens.gather(self.inputs.slots.index[:, 0]) - tokens.slots.index[:, 0]
            places = tokens.gather(self.position_ids) - dropped_before.to(self.position_ids.device)
            own["position_ids"] = places.clamp_(min=0)
            own["position_embeddings"] = self.rotation(context.decoder, layer, hidden, places)
        return own

    def rotate(self, module: Any, query: Tensor, key: Tensor, slots: Slots) -> tuple[Tensor, Tensor]:
        """By each entry's place in the cache, if the cache method renumbers. Else the layer has done it."""
        if not self.by_cache_place or not self._uses:
            return query, key
        made_for = slots, self.context.state.layers[module.layer_idx].kind
        if self._by_place[0] != made_for:  # while decoding, a group's layers all hold the same tokens
            index = slots.index[:, 0]
            places = index.argsort(dim=1).argsort(dim=1) - (index < 0).sum(dim=1, keepdim=True)
            self._by_place = (
                made_for,
                self.rotation(self.context.decoder, module.layer_idx, key, places.clamp_(min=0)),
            )
        (cos, sin), new = (part.to(key.device) for part in self._by_place[1]), query.shape[2]
        self.angles = cos[:, -new:], sin[:, -new:]
        return _rotated(module, query, *self.angles), _rotated(module, key, cos, sin)

    def turner(self, module: Any, row: int) -> Callable[[Tensor, Tensor], Tensor]:
        """Turns states, [heads, tokens, dim], as the running layer turns the row's tokens `at`."""
        angles = [x[row % len(x)] for x in self.angles] if self._uses else None

        def turned(states: Tensor, at: Tensor) -> Tensor:
            if angles is None:
                return states
            return _rotated(module, states[None], *(x.to(states.device)[at].float()[None] for x in angles))[0]

        return turned

    def unrotated(self, module: Any, row: int, states: Tensor, at: Tensor) -> Tensor:
        """Some of one row's new queries or keys, [heads, tokens, dim], in float32 and without RoPE."""
        own = states.detach()[:, at].float()
        if not self._uses:
            return own
        cos, sin = (x[row % len(x)].to(own.device)[at].float()[None] for x in self.angles)
        length = cos * cos + sin * sin  # some kinds of RoPE scale as they turn
        return _rotated(module, own[None], cos / length, -sin / length)[0]


def _rotated(module: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """By the model's own function, which knows which channels pair up. Only the first may turn."""
    apply, width = modelling_function(module, "apply_rotary_pos_emb"), cos.shape[-1]
    turning = states[..., :width]
    # Most rotate a query and a key together, so these go with an empty partner.
    turned: Tensor = (
        apply(turning, turning[:, :0], cos, sin)[0] if _takes_two(apply) else apply(turning, cos, sin)
    )
    return turned if width == states.shape[-1] else torch.cat([turned, states[..., width:]], dim=-1)


@cache
def _takes_two(apply: Callable[..., Any]) -> bool:
    is_module = isinstance(apply, torch.nn.Module)  # as it is where a kernel can replace it
    return "k" in signature(apply.forward if is_module else apply).parameters  # type: ignore[attr-defined]


class _Watched(Tensor):
    """Cosines that note their first use. Being moved to the layer's device is none."""

    uses: list[bool]

    @classmethod
    def of(cls, tensor: Tensor, uses: list[bool]) -> Tensor:
        watched = tensor.as_subclass(cls)
        watched.uses = uses
        return watched

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
        for watched in (x for x in args if isinstance(x, cls)):
            if func is Tensor.to:
                return cls.of(result, watched.uses)
            watched.uses.append(True)
        return result
