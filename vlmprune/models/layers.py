"""What the engine needs to know of each decoder layer."""

from dataclasses import dataclass
from functools import lru_cache
from inspect import signature
from operator import attrgetter
from typing import Any

from torch import Tensor

from vlmprune.errors import UnsupportedError


@dataclass(frozen=True)
class LayerSpec:
    """One decoder layer. It names modules and holds none, so that a cache can keep it."""

    index: int
    window: int | None  # if it slides: the newest tokens that a query sees, itself included
    linear_flops: int  # multiply-adds for each token in its projections and MLP
    query_width: int
    attention: str = "self_attn"
    after_attention: tuple[str, ...] = ("self_attn.o_proj", "mlp")  # these work on each token alone
    per_token_inputs: tuple[str, ...] = ("position_ids", "position_embeddings")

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


def check_decoder(decoder: Any) -> None:
    """Refuse one that is not built as its layers' descriptions say, and name the missing piece."""
    try:
        for spec, layer in zip(describe_layers(decoder.config), decoder.layers, strict=False):
            attrgetter(f"{spec.attention}.config", f"{spec.attention}.layer_idx", *spec.after_attention)(
                layer
            )
            if missing := set(spec.per_token_inputs) - set(signature(layer.forward).parameters):
                raise AttributeError(f"{type(layer).__name__}.forward takes no {min(missing)}")
    except AttributeError as error:
        raise UnsupportedError(
            f"{type(decoder).__name__} is not built like Llama's decoder, so it cannot be pruned: {error}"
        ) from None


def describe_layers(config: Any) -> tuple[LayerSpec, ...]:
    """From the decoder's config."""
    window, kinds = getattr(config, "sliding_window", None), getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * config.num_hidden_layers
    width, heads = config.hidden_size, config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or width // heads
    queries, keys = heads * head_dim, config.num_key_value_heads * head_dim
    linear = width * (2 * queries + 2 * keys + 3 * config.intermediate_size)
    return _specs(tuple(window if kind == "sliding_attention" else None for kind in kinds), linear, queries)


@lru_cache(maxsize=16)  # a hand-written decoding loop asks at every token
def _specs(windows: tuple[int | None, ...], linear: int, queries: int) -> tuple[LayerSpec, ...]:
    return tuple(LayerSpec(index, window, linear, queries) for index, window in enumerate(windows))
