"""The parts of an image encoder that the engine hooks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from vlmprune.models.patch_layout import PatchLayout


@dataclass(frozen=True)
class Tower:
    entry: tuple[nn.Module, str]  # the method that takes pixels, and returns what the decoder gets
    module: nn.Module  # takes the pixels
    layers: Sequence[Any]
    attentions: Sequence[Any]  # by layer
    projector: nn.Module  # takes each token's features
    feature_layers: int | Sequence[int] = -1  # counted as `hidden_states` is
    layout: PatchLayout | None = None  # for an encoder that takes whole images of any size, and not tiles
    # Arguments of the entry that it only reads on the host, which on a device costs waits for each image.
    host_arguments: tuple[str, ...] = ()

    def last_used(self, inputs: Mapping[str, Any]) -> int:
        used = inputs.get("vision_feature_layer")
        used = self.feature_layers if used is None else used
        return max(x % (len(self.layers) + 1) for x in ([used] if isinstance(used, int) else used)) - 1


def transformer_in(module: nn.Module) -> tuple[Sequence[Any], Sequence[Any]]:
    """The layers of a vision transformer, and their attention modules."""
    layers = next(x for x in module.modules() if isinstance(x, nn.ModuleList))
    name = next(x for x in ("self_attn", "attention", "attn") if hasattr(layers[0], x))
    return list(layers), [getattr(layer, name) for layer in layers]
