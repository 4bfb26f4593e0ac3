"""Requests that give the vision stage real work: pages with blank parts, and photographs."""

from functools import cache

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import interpolate
from torch.nn.utils.rnn import pad_sequence

from support.paths import ROOT
from support.zoo import FIRST_WORD, GLOBAL, IMAGE, NEWLINE, PAD, ROW_COL, WRAP, ZOO, is_tiled, tiny_config

PATCH = 4  # pixels


def scene_model(variant, side=24, encoder_layers=24, layers=32, backend="sdpa"):
    """A narrow model whose tiles are `side` patches across, each of which becomes a token."""
    config, pixels = tiny_config(variant, 2, 1, layers, PATCH, 16, encoder_layers), side * PATCH
    config.vision_config.image_size, config.vision_config.patch_size = pixels, PATCH
    config.scale_factor = 1
    config.image_grid_pinpoints = [[pixels * y, pixels * x] for y in (1, 2, 3) for x in (1, 2, 3)]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"{ZOO[variant][0]}ForConditionalGeneration")(config).eval()
        for parameter in (x for x in model.parameters() if x.ndim > 1):
            torch.nn.init.normal_(parameter, std=1.3 / parameter[0].numel() ** 0.5)
    model.generation_config.pad_token_id = PAD
    model.generation_config.suppress_tokens = list(range(FIRST_WORD))
    model.set_attn_implementation(backend)
    return model.requires_grad_(False)


def page(height, width, seed):
    """Lines of dots, of unequal lengths, which leave the bottom right corner blank."""
    generator = torch.Generator().manual_seed(seed)
    pixels = 1 + 0.01 * torch.randn(3, height, width, generator=generator)
    for top in range(0, height, 8):
        most = width if top < height // 3 else width // 3
        length = int(torch.randint(most // 4, most, (), generator=generator))
        pixels[:, top : top + 2, 0:length:4] = pixels[:, top : top + 2, 1 : length + 1 : 4] = -1
    return pixels


@cache
def _coffee():
    with Image.open(ROOT / "vlmprune" / "assets" / "coffee.jpg") as image:
        return torch.from_numpy(np.array(image)).permute(2, 0, 1) / 127.5 - 1


def _resized(pixels, height, width):
    return interpolate(pixels[None], (height, width), mode="bilinear", antialias=True)[0]


def photograph(height, width, seed):
    return _resized(_coffee()[:, 3 * seed % 60 :, 5 * seed % 90 :], height, width)


def cut(scene, rows, columns, size, seed):
    """An image's tiles, and then its thumbnail."""
    whole = scene(rows * size, columns * size, seed)
    tiles = whole.view(3, rows, size, columns, size).permute(1, 3, 0, 2, 4).flatten(0, 1)
    return torch.cat([tiles, _resized(whole, size, size)[None]])


def scene_inputs(variant, rows, side=24):
    """`rows` lists each row's images as (scene, tiles down, tiles across); 0 by 0 is one whole tile."""
    size, tile, ids, images, sizes = side * PATCH, [IMAGE] * side**2, [], [], []
    for number, row in enumerate(rows):
        own, tiles = [FIRST_WORD] * 5, []
        for scene, down, across in row:
            seed = len(sizes)
            sizes.append([down * size, across * size])
            tiles.append(cut(scene, down, across, size, seed) if down else scene(size, size, seed)[None])
            if is_tiled(variant):
                own += ([WRAP, ROW_COL, *tile] * across + [NEWLINE]) * down + [WRAP, GLOBAL, *tile, WRAP]
            else:
                own += tile + [IMAGE] * down * side * (across * side + 1) + [FIRST_WORD]
        ids.append(torch.tensor(own + list(range(FIRST_WORD, FIRST_WORD + 20 + 7 * number))))
        images.append(tiles)
    padded = pad_sequence(ids, True, PAD, padding_side="left")
    inputs = {"input_ids": padded, "attention_mask": (padded != PAD).long()}
    if is_tiled(variant):
        return {**inputs, "pixel_values": pad_sequence([torch.cat(row) for row in images], True)}
    images = [x for row in images for x in row]
    if ZOO[variant][0] == "Llava":
        return {**inputs, "pixel_values": torch.cat(images)}
    pixels = pad_sequence([x.roll(1, dims=0) for x in images], True)
    return {**inputs, "pixel_values": pixels, "image_sizes": torch.tensor(sizes)}


def squares_of(request):
    """Views of the pixels, in the encoder's order."""
    pixels = [
        x if torch.is_tensor(x) else x.get("pixel_values", x.get("pixel_values_images"))
        for x in request.tiles
    ]
    return [square for x in pixels for square in x.view(-1, *x.shape[-3:])]
