"""What the engine needs to know of each decoder layer, read from its modules."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature
from math import prod
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor, nn

FULL, SLIDING, RECURRENT = "full_attention", "sliding_attention", "linear_attention"
ATTENTION, RECURRENCE = "self_attn", "linear_attn"  # the module that mixes a layer's tokens
OUTPUT_PROJECTIONS = ("o_proj", "out_proj", "dense")
# Beside its positions, what a layer may take for each token, and the decoder's argument that holds it.
PER_TOKEN_INPUTS = {"per_layer_input": "per_layer_inputs"}
_DESCRIBED: WeakKeyDictionary[Any, tuple[object, tuple["LayerSpec", ...]]] = WeakKeyDictionary()


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer. It names modules and holds none, so that a cache can keep it."""

    index: int
    kind: str  # as in the config's `layer_types`
    window: int | None  # if it slides: the newest tokens that a query sees, itself included
    source: int | None  # the layer whose keys it attends to: itself or an earlier one; None if recurrent
    rank: int  # how many layers before it have keys of their own
    linear_flops: int  # multiply-adds for each token, apart from attention
    query_width: int
    after_attention: tuple[str, ...]  # modules that work on each token alone
    arguments: tuple[str, ...]  # of its forward, after the hidden states
    normalises_values: bool = False  # to one length
    head_dim: int = 0  # if it attends

    @property
    def has_keys(self) -> bool:
        return self.source == self.index

    @property
    def is_recurrent(self) -> bool:
        return self.source is None

    @property
    def shares_keys(self) -> bool:
        return self.source not in (None, self.index)

    @property
    def slides(self) -> bool:
        return self.window is not None

    def retained(self, entries: int) -> int:
        """How many of so many entries the next token can still see."""
        return entries if self.window is None else min(entries, self.window - 1)

    def forgets(self, length: int) -> bool:
        """Whether the token after the first `length` can no longer see them all."""
        return self.retained(length) < length

    def oldest_visible(self, positions: Tensor) -> Tensor:
        """For a sliding layer: the earliest position that a query at each of these can see."""
        assert self.window is not None
        return (positions - self.window + 1).clamp_(min=0)

    def flops(self, tokens: int, stored: int = 0) -> int:
        """Multiply-adds: 4nd² + n²d + 3ndf, less for grouped keys, and more for `stored` entries."""
        return tokens * self.linear_flops + tokens * (tokens + 2 * stored) * self.query_width


def depth_of_keys(layers: Sequence[LayerSpec]) -> int:
    """The layers up to the last that has keys of its own. No later one passes anything between tokens."""
    return max(x.index for x in layers if not x.shares_keys) + 1


def layers_with_keys(cache: Any) -> list[Any]:
    """Those of a stock or a pruned cache that hold keys of their own."""
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def recurrent_states(cache: Any) -> list[Tensor]:
    """What the recurrent layers of a stock or a pruned cache hold in place of keys."""
    held = (getattr(x, name, {}) for x in cache.layers for name in ("conv_states", "recurrent_states"))
    return [state for states in held for state in states.values() if state is not None]


def describe_layers(decoder: Any) -> tuple[LayerSpec, ...]:
    """Describe a decoder that `check_decoder` accepts. It is cached, as a custom loop asks at each token."""
    config, depth = decoder.config, len(decoder.layers)
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    key = window, tuple(kinds or [SLIDING] * depth)[:depth]
    if (known := _DESCRIBED.get(decoder)) is None or known[0] != key:
        specs: list[LayerSpec] = []
        for layer, kind in zip(decoder.layers, key[1], strict=True):
            specs.append(_describe(layer, kind, window if kind == SLIDING else None, specs, config))
        known = _DESCRIBED[decoder] = key, tuple(specs)
    return known[1]


def _describe(layer: Any, kind: str, window: int | None, earlier: list[LayerSpec], config: Any) -> LayerSpec:
    name = RECURRENCE if kind == RECURRENT else ATTENTION
    mixer, flops, query_width = getattr(layer, name), _flops(layer, config), 0
    source: int | None = len(earlier)
    if kind == RECURRENT:  # each token reads the state twice, and writes it once
        source, flops = None, flops + 3 * mixer.num_v_heads * mixer.head_k_dim * mixer.head_v_dim
    else:
        query_width = config.num_attention_heads * mixer.head_dim
        if getattr(mixer, "is_kv_shared_layer", False):
            source = max(x.index for x in earlier if x.has_keys and x.kind == kind)
    # A recurrent module may be run row by row, so its own projection is left alone.
    after = [f"{name}.{x}" for x in OUTPUT_PROJECTIONS if kind != RECURRENT and hasattr(mixer, x)]
    return LayerSpec(
        index=len(earlier),
        kind=kind,
        window=window,
        source=source,
        rank=sum(x.has_keys for x in earlier),
        linear_flops=flops,
        query_width=query_width,
        head_dim=0 if kind == RECURRENT else mixer.head_dim,
        after_attention=(*after, *(["mlp"] if hasattr(layer, "mlp") else [])),
        arguments=tuple(signature(layer.forward).parameters)[1:],
        normalises_values=hasattr(mixer, "v_norm") and not hasattr(mixer.v_norm, "weight"),
    )


def _flops(module: nn.Module, config: Any) -> int:
    """Multiply-adds for one token, with only the experts that it is routed to."""
    if hasattr(module, "in_features"):  # which hold when the weights are quantised or adapted
        return int(module.in_features * module.out_features)  # type: ignore[operator]
    total = sum(prod(x.shape) for x in module.parameters(recurse=False) if x.ndim > 1)
    for name, child in module.named_children():
        flops = _flops(child, config)
        if name == "experts":
            active = getattr(config, "num_experts_per_tok", None) or config.top_k_experts
            flops = flops * active // (getattr(child, "num_experts", None) or len(list(child.children())))
        total += flops
    return total
