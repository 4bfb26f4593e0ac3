"""The three things that a vision method can do to an encoder, and the stock encoder made to do the same.

What a method chooses depends on the picture. These probes choose by a fixed pattern, so that they act on any.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import isqrt
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from vlmprune.methods import PixelPrune, Tiles, ToMe
from vlmprune.methods.vision.base import Groups, Patches, TileBatch, VisionMethod
from vlmprune.models.towers import Tower

MASKING = "vlmprune_check_masking"


def _pairs(tiles: int, tokens: int) -> Iterator[slice]:
    """By tile, the patches that merge with a neighbour. Tiles differ in how many, as they do under ink."""
    patches = isqrt(tokens) ** 2
    first = tokens - patches  # class tokens stay alone
    return (slice(first, first + 2 * (patches // (2 + tile % 2))) for tile in range(tiles))


class Merging(ToMe):
    def merges_before(self, layer: int) -> bool:
        return layer == 0

    def groups(self, patches: Patches) -> Groups:
        starts = torch.ones(patches.hidden.shape[:2], dtype=torch.long)
        for own, pairs in zip(starts, _pairs(*starts.shape), strict=True):
            own[pairs][1::2] = 0
        return Groups((starts.cumsum(dim=1) - 1).to(patches.hidden.device), starts.sum(dim=1).tolist())


class Skipping(Tiles):
    def skipped(self, tiles: TileBatch) -> Tensor:
        spare = tiles.beside(tiles.thumbnail) & ~tiles.thumbnail
        return spare & (spare.cumsum(dim=0) % 2 == 1)


class Dropping(PixelPrune):
    def dropped(self, pixels: Tensor, size: int) -> Tensor:
        rows, columns = (torch.arange(x // size, device=pixels.device) for x in pixels.shape[3:])
        return ((rows[:, None] + columns) % 2 == 1).repeat(*pixels.shape[:2], 1, 1)


PROBES: dict[str, VisionMethod] = {
    "merging patches (tome, ink) equals stock with them averaged": Merging(),
    "skipping tiles (tiles, ink) equals stock with their tokens masked": Skipping(),
    "dropping patches (pixelprune, ink) equals stock with them masked": Dropping(),
}


def _states(args: Any, kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs["hidden_states"]


@contextmanager
def recording(tower: Tower) -> Iterator[list[Tensor]]:
    """The patches that reach the encoder's first attention, as [patches, width] for each call."""
    seen: list[Tensor] = []

    def note(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        seen.append(_states(args, kwargs).flatten(0, -2).float().cpu())

    with tower.attentions[0].register_forward_pre_hook(note, with_kwargs=True):
        yield seen


@contextmanager
def averaging(tower: Tower) -> Iterator[None]:
    """Both patches of each pair enter the stock encoder as their mean, which is what merging them means."""

    def average(module: Any, args: Any, kwargs: dict[str, Any]) -> None:
        states = _states(args, kwargs)
        for own, pairs in zip(states, _pairs(*states.shape[:2]), strict=True):
            own[pairs] = own[pairs].unflatten(0, (-1, 2)).mean(dim=1).repeat_interleave(2, dim=0)

    with tower.layers[0].register_forward_pre_hook(average, with_kwargs=True):
        yield


class _MaskingConfig:
    """Stands in for one attention module's config, so that the rest of the model keeps its backend."""

    _attn_implementation = MASKING

    def __init__(self, config: Any, visible: Tensor) -> None:
        self.stock, self.visible = config, visible

    def __getattr__(self, name: str) -> Any:
        return getattr(self.stock, name)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, scaling: float, **_: Any
) -> tuple[Tensor, None]:
    """Some layers call this once for each image or window, so each call takes the next of the patches."""
    config, (batch, heads, length, _width) = module.config, key.shape
    own, config.visible = config.visible[: batch * length], config.visible[batch * length :]
    # A patch always sees itself, or one whose whole window is hidden would be NaN.
    mask = (own.view(batch, 1, 1, length) | torch.eye(length, dtype=torch.bool)).to(key.device)
    if attention_mask is not None and attention_mask.ndim == 4:
        mask = mask & (attention_mask == 0 if attention_mask.is_floating_point() else attention_mask)
    key, value = (x.repeat_interleave(query.shape[1] // heads, dim=1) for x in (key, value))
    output = scaled_dot_product_attention(query, key, value, mask, scale=scaling)
    return output.transpose(1, 2).contiguous(), None


@contextmanager
def masking(tower: Tower, patches: Tensor, survivors: Tensor) -> Iterator[None]:
    """For one run, the stock encoder attends only to those of its `patches` that are among the `survivors`.

    They are recognised by their values, so that this relies on no family's order of patches.
    """
    distances = torch.cat(
        [torch.cdist(x.double(), survivors.double()).amin(dim=1) for x in patches.split(1024)]
    )
    visible = torch.zeros(len(patches), dtype=torch.bool)
    visible[distances.argsort()[: len(survivors)]] = True
    AttentionInterface.register(MASKING, _attend)
    with ExitStack() as undo:
        for module in tower.attentions:
            undo.callback(setattr, module, "config", module.config)
            module.config = _MaskingConfig(module.config, visible)
        yield
