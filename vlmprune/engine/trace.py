"""What one image's pass through the encoder leaves for the rest of its request."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

TRACES = "vlmprune_traces"  # the attribute on a stored encoder output that holds them


@dataclass(frozen=True)
class Trace:
    """Tensors are by image token."""

    skipped: Tensor  # on the CPU: whether its tile was left out
    effort: Tensor  # on the CPU: the share of stock's work that its patches got
    squares: int = 0  # tiles, thumbnail included
    squares_encoded: int = 0
    patches: int = 0
    patches_layer_average: float = 0.0
    features: Tensor | None = None  # [tokens, width], as the projector receives them
    saliency: Tensor | None = None  # the attention that its patches received in the last layer that is used
