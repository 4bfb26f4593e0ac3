"""What a vision method leaves out of one image, from its pixels alone. The tower needs no weights."""

import torch
from torch import Tensor, nn

from vlmprune.engine.vision.dropping import dropped_patches, dropped_tokens, tile_batch
from vlmprune.engine.vision.packed import among_tokens, grid_of
from vlmprune.engine.vision.pooling import by_token
from vlmprune.methods.vision.base import VisionMethod
from vlmprune.models.towers import Tower
from vlmprune.spans import ImageSpan


@torch.no_grad()
def decide(method: VisionMethod, tower: Tower, image: ImageSpan, pixels: Tensor) -> Tensor:
    """An `EncoderPass`'s `decided`, on the CPU: [tiles, patches], or [cells] for a packed encoder."""
    if tower.layout is not None:
        return dropped_tokens(method, tower.layout, pixels, [grid_of(image)])
    tiles = sum(tile.squares for tile in image.tiles)
    batch = tile_batch([image], pixels.reshape(-1, *pixels.shape[-3:])[:tiles])  # the rest is padding
    patches = next(x for x in tower.module.modules() if isinstance(x, nn.Embedding)).num_embeddings
    left_out = method.skipped(batch)[:, None].repeat(1, patches)
    if method.drops_in_tiles:
        left_out |= dropped_patches(method, batch, [image], patches, ())
    return left_out


def skipped_tokens(image: ImageSpan, decided: Tensor) -> Tensor:
    """[tokens]: those that never reach the decoder."""
    if decided.ndim == 1:
        return among_tokens(image, decided)
    return by_token([image], decided[..., None].float())[0][:, 0] > 0
