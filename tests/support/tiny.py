"""Tiny random-weight models of the real transformers classes, and prompts for them."""

import copy
from dataclasses import dataclass
from functools import cache
from inspect import signature

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from support.processors import marks, tiny_processor
from support.zoo import (
    CLOSE_VIDEO,
    FIRST_WORD,
    GLOBAL,
    IMAGE,
    LAYERS,
    NEWLINE,
    OPEN_VIDEO,
    PAD,
    ROW_COL,
    TILE_PIXELS,
    VIDEO,
    VOCABULARY,
    WRAP,
    ZOO,
    has_video_tokens,
    is_tiled,
    tiny_config,
    token_types_name,
)
from vlmprune import last_report

CACHE = "cache" if "cache" in signature(transformers.LlamaModel.forward).parameters else "past_key_values"
TOKEN_TYPES = ("mm_token_type_ids", "token_type_ids")
FRAMES = 4


@cache
def _build(variant, *shape):
    return randomised(variant, tiny_config(variant, *shape))


def randomised(variant, config):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"{ZOO[variant][0]}ForConditionalGeneration")(config).eval()
        # Far larger than at the start of training, or attention is so even that any choice would pass.
        for name, parameter in model.named_parameters():
            if "image_newline" in name:
                torch.nn.init.normal_(parameter)
            if name.endswith("A_log"):  # as it starts, a recurrent state forgets within a token or two
                torch.nn.init.constant_(parameter, -3)
            if parameter.ndim > 1:
                inputs = parameter.shape[-1] if ".experts." in name else parameter[0].numel()
                torch.nn.init.normal_(parameter, std=1.3 / inputs**0.5)
    model.generation_config.pad_token_id = PAD
    model.generation_config.suppress_tokens = list(range(FIRST_WORD))
    return model


def tiny_model(
    variant="llava", backend="sdpa", heads=4, kv_heads=2, layers=LAYERS, patch=8, width=32, encoder_layers=2
):
    """A fresh copy. With the default patch, a tile is 4 x 4 tokens."""
    model = copy.deepcopy(_build(variant, heads, kv_heads, layers, patch, width, encoder_layers))
    model.set_attn_implementation(backend)
    return model


def save_checkpoint(folder, variant="llava"):
    tiny_model(variant).save_pretrained(folder)
    tiny_processor(variant).save_pretrained(folder)
    return str(folder)


def decoder_of(model):
    return model.model.text_model if hasattr(model.model, "text_model") else model.model.language_model


def window_of(model, layer):
    config = decoder_of(model).config
    kinds = getattr(config, "layer_types", None)
    return None if kinds and kinds[layer] != "sliding_attention" else getattr(config, "sliding_window", None)


@dataclass
class Prompt:
    variant: str
    ids: list
    tiles: list  # tensors, or for a family with more to say, the pixel inputs of each image or video

    def __len__(self):
        return len(self.ids)

    def __add__(self, other):
        if isinstance(other, list):
            return Prompt(self.variant, self.ids + other, self.tiles)
        return Prompt(self.variant, self.ids + other.ids, self.tiles + other.tiles)

    @property
    def image_positions(self):
        return [i for i, token in enumerate(self.ids) if token in (IMAGE, VIDEO)]


_processor = cache(tiny_processor)


def _processed(variant, part, generator):
    """The ids and the pixel inputs of one image or video of noise, from the real processor."""
    part = "video" if part == "frames" else part
    rows, columns = (1, 2) if part == "video" else (1, 1) if part == "image" else part
    # Gemma 4 would enlarge every image to about 70 tokens.
    settings = {"do_resize": False} if variant.startswith("gemma4") else {}
    if part == "video" and (settings or variant == "rice"):  # these do not pair their frames
        columns = 1
    if variant == "granite-docling":  # it would choose the mosaic by the shape alone
        settings = {"min_patches": rows * columns, "max_patches": rows * columns}
    shape = (FRAMES, rows * TILE_PIXELS - (0 if settings else 3), columns * TILE_PIXELS, 3)
    noise = torch.randint(256, shape, generator=generator).numpy().astype(np.uint8)
    visual = {"text": marks(variant)[0], "images": [Image.fromarray(noise[0])]}
    if part == "video":
        timing = {"total_num_frames": FRAMES, "fps": 1.0, "frames_indices": list(range(FRAMES))}
        visual = {
            "text": marks(variant)[1],
            "videos": [noise],
            "video_metadata": [timing],
            "do_sample_frames": False,
        }
    inputs = dict(_processor(variant)(**visual, **settings, return_tensors="pt"))
    ids = inputs.pop("input_ids")[0].tolist()
    return ids, {
        k: v for k, v in inputs.items() if k not in ("attention_mask", "video_metadata", *TOKEN_TYPES)
    }


def prompt(variant, *parts, seed=0, tile_tokens=16):
    """An int is so many words, "image" one tile, (rows, columns) an image of that many, and "video" one."""
    generator = torch.Generator().manual_seed(seed)
    ids, tiles = [], []

    def add_tile(*markers):
        ids.extend([*markers, *[IMAGE] * tile_tokens])
        tiles.append(torch.randn(3, TILE_PIXELS, TILE_PIXELS, generator=generator))

    if not has_video_tokens(variant):
        parts = [x for part in parts for x in (["image"] * 2 if part == "video" else [part])]
    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(FIRST_WORD, VOCABULARY, (part,), generator=generator).tolist()
        elif ZOO[variant][0] == "Llava":
            add_tile()
        elif not is_tiled(variant):
            own, pixels = _processed(variant, part, generator)
            ids += own
            tiles.append(pixels)
        else:
            rows, columns = (0, 0) if part == "image" else part
            for _ in range(rows):
                for _ in range(columns):
                    add_tile(WRAP, ROW_COL)
                ids.append(NEWLINE)
            add_tile(WRAP, GLOBAL)
            ids.append(WRAP)
    return Prompt(variant, ids, tiles)


def batch(*prompts, side="left", extra_padding=0):
    """The inputs that a processor would make."""

    def padded(rows):
        tensor = pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], True, padding_side=side)
        return pad(tensor, (extra_padding, 0) if side == "left" else (0, extra_padding))

    inputs = {
        "input_ids": padded([p.ids for p in prompts]),
        "attention_mask": padded([[1] * len(p) for p in prompts]),
    }
    if any(p.tiles for p in prompts) and is_tiled(prompts[0].variant):
        none = torch.zeros(0, 3, TILE_PIXELS, TILE_PIXELS)
        inputs["pixel_values"] = pad_sequence(
            [torch.stack(p.tiles) if p.tiles else none for p in prompts], True
        )
    elif any(p.tiles for p in prompts) and prompts[0].variant == "granite-docling":
        first = next(p.tiles[0] for p in prompts if p.tiles)
        for name, like in first.items():
            rows = [torch.cat([like[0, :0], *(x[name][0] for x in p.tiles)]) for p in prompts]
            inputs[name] = pad_sequence(rows, True)
    elif (tiles := [tile for p in prompts for tile in p.tiles]) and isinstance(tiles[0], torch.Tensor):
        inputs["pixel_values"] = torch.stack(tiles)
    else:
        for name in {name for pixels in tiles for name in pixels}:
            values = [torch.as_tensor(pixels[name]) for pixels in tiles if name in pixels]
            if name == "pixel_values" and prompts[0].variant in ("mistral3", "lighton-ocr"):
                height, width = (max(x.shape[axis] for x in values) for axis in (2, 3))
                values = [pad(x, (0, width - x.shape[3], 0, height - x.shape[2])) for x in values]
            is_ragged = name == "pixel_values" and values[0].ndim == 5
            inputs[name] = pad_sequence([x[0] for x in values], True) if is_ragged else torch.cat(values)
    if name := token_types_name(prompts[0].variant):
        inputs[name] = _token_types(inputs["input_ids"])
    return inputs


def _token_types(ids):
    in_video = (ids == OPEN_VIDEO).cumsum(dim=1) > (ids == CLOSE_VIDEO).cumsum(dim=1)
    return (ids == IMAGE) * (1 + in_video) + 2 * (ids == VIDEO)


def generate(model, inputs, tokens=5, cache=None, **settings):
    if cache is not None:
        settings[CACHE] = cache
    return model.generate(
        **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **settings
    )


def forward(model, inputs, cache=None, **settings):
    return model(**inputs, **({} if cache is None else {CACHE: cache}), **settings)


def next_turn(output, inputs, *prompts):
    """The inputs for a second turn: the conversation so far, then left-padded new text and its images."""
    new, answered = batch(*prompts), output.sequences.shape[1] - inputs["input_ids"].shape[1]
    mask = pad(inputs["attention_mask"], (0, answered), value=1)
    ids = torch.cat([output.sequences, new["input_ids"]], dim=1)
    return {
        **new,
        **{name: _token_types(ids) for name in TOKEN_TYPES if name in new},
        "input_ids": ids,
        "attention_mask": torch.cat([mask, new["attention_mask"]], dim=1),
    }


def step_logits(output, row=0):
    return torch.stack([step[row] for step in output.logits])


def kept_positions(model, row=0):
    return [position for image in last_report(model).rows[row].images for position in image.kept_positions]


def keyed_layers(cache):
    """By number, the layers that hold keys of their own."""
    return {i: layer for i, layer in enumerate(cache.layers) if getattr(layer, "keys", None) is not None}


def held_positions(layer, row=0):
    """By KV head, in order, without filler."""
    return [sorted(position for position in head if position >= 0) for head in layer.positions[row].tolist()]


def assert_close(actual, expected):
    torch.testing.assert_close(actual.float(), expected.float(), atol=2e-4, rtol=1e-3)


def storage_bytes(thing, seen=None):
    """Every tensor that can be reached from an object, by its storage."""
    seen = set() if seen is None else seen
    key = thing.untyped_storage().data_ptr() if isinstance(thing, torch.Tensor) else id(thing)
    if key in seen or isinstance(thing, type):
        return 0
    seen.add(key)
    if isinstance(thing, torch.Tensor):
        return thing.untyped_storage().nbytes()
    if isinstance(thing, list | tuple):
        return sum(storage_bytes(item, seen) for item in thing)
    members = thing if isinstance(thing, dict) else getattr(thing, "__dict__", {})
    return sum(storage_bytes(item, seen) for item in members.values())
