"""What one image's pass through the encoder leaves for the rest of its request."""

from dataclasses import dataclass

from torch import Tensor

OUTPUTS_ATTRIBUTE = "vlmprune_outputs"  # holds them on features that were encoded earlier


@dataclass(frozen=True)
class EncoderOutput:
    """Tensors are by image token."""

    skipped: Tensor  # on the CPU: whether its patches were left out
    effort: Tensor  # on the CPU: the share of stock's work that its patches got
    tiles: int = 0  # thumbnail included
    tiles_encoded: int = 0
    patches: int = 0
    patches_layer_average: float = 0.0
    mosaic: list[int] | None = None  # the tiles down and across, if it was drawn again on fewer
    features: Tensor | None = None  # [tokens, width], as the projector receives them
    saliency: Tensor | None = None  # the attention mass of its patches in the last layer that is used
    keys: Tensor | None = None  # [tokens, head_dim] there, averaged over heads and patches
    class_features: Tensor | None = None  # [tiles, width], if the projector could take them and does not
