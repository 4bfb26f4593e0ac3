"""Tiny random-weight models of the real transformers classes, and prompts for them."""

import copy
from dataclasses import dataclass
from functools import cache
from inspect import signature

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

PAD, IMAGE, WRAP, NEWLINE, GLOBAL, ROW_COL = range(6)
FIRST_WORD, VOCABULARY = 10, 96
LAYERS, TILE_PIXELS = 4, 32
CACHE = "cache" if "cache" in signature(transformers.LlamaModel.forward).parameters else "past_key_values"

FAMILIES = ["llava", "idefics3"]
VARIANTS = [*FAMILIES, "smolvlm", "llava-mistral", "llava-qwen2-siglip", "llava-qwen3"]


def is_tiled(variant):
    return not variant.startswith("llava")


@cache
def _build(variant, heads, kv_heads, layers, patch, width):
    decoder = next((name for name in ("mistral", "qwen2", "qwen3") if name in variant), "llama")
    text = dict(
        model_type=decoder,
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=None,
    )
    vision = dict(
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=2,
        num_attention_heads=2,
        image_size=TILE_PIXELS,
    )
    if is_tiled(variant):
        name = "SmolVLM" if variant == "smolvlm" else "Idefics3"
        settings = dict(vision_config={**vision, "patch_size": patch // 2}, scale_factor=2, pad_token_id=PAD)
    else:
        name, siglip = "Llava", "siglip" in variant
        tower = "siglip_vision_model" if siglip else "clip_vision_model"
        settings = dict(
            vision_config={**vision, "patch_size": patch, "model_type": tower},
            vision_feature_select_strategy="full" if siglip else "default",
        )
    config = getattr(transformers, f"{name}Config")(text_config=text, image_token_id=IMAGE, **settings)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = getattr(transformers, f"{name}ForConditionalGeneration")(config).eval()
        # Far larger than at the start of training, or attention is so even that any choice would pass.
        for parameter in model.parameters():
            if parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=1.3 / parameter[0].numel() ** 0.5)
    model.generation_config.pad_token_id = PAD
    model.generation_config.suppress_tokens = list(range(FIRST_WORD))
    return model


def tiny_model(variant="llava", backend="sdpa", heads=4, kv_heads=2, layers=LAYERS, patch=8, width=32):
    """A fresh copy. With the default patch, a tile is 4 x 4 tokens."""
    model = copy.deepcopy(_build(variant, heads, kv_heads, layers, patch, width))
    model.set_attn_implementation(backend)
    return model


def decoder_of(model):
    return model.model.text_model if hasattr(model.model, "text_model") else model.model.language_model


@dataclass
class Prompt:
    variant: str
    ids: list
    tiles: list

    def __len__(self):
        return len(self.ids)

    def __add__(self, other):
        if isinstance(other, list):
            return Prompt(self.variant, self.ids + other, self.tiles)
        return Prompt(self.variant, self.ids + other.ids, self.tiles + other.tiles)

    @property
    def image_positions(self):
        return [i for i, token in enumerate(self.ids) if token == IMAGE]


def prompt(variant, *parts, seed=0, tile_tokens=16):
    """An int is so many words, "image" one tile, and (rows, columns) a mosaic if the family has them."""
    generator = torch.Generator().manual_seed(seed)
    ids, tiles = [], []

    def add_tile(*markers):
        ids.extend([*markers, *[IMAGE] * tile_tokens])
        tiles.append(torch.randn(3, TILE_PIXELS, TILE_PIXELS, generator=generator))

    for part in parts:
        if isinstance(part, int):
            ids += torch.randint(FIRST_WORD, VOCABULARY, (part,), generator=generator).tolist()
        elif not is_tiled(variant):
            add_tile()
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
        return torch.nn.functional.pad(tensor, (extra_padding, 0) if side == "left" else (0, extra_padding))

    inputs = {
        "input_ids": padded([p.ids for p in prompts]),
        "attention_mask": padded([[1] * len(p) for p in prompts]),
    }
    if any(p.tiles for p in prompts) and is_tiled(prompts[0].variant):
        none = torch.zeros(0, 3, TILE_PIXELS, TILE_PIXELS)
        inputs["pixel_values"] = pad_sequence(
            [torch.stack(p.tiles) if p.tiles else none for p in prompts], True
        )
    elif any(p.tiles for p in prompts):
        inputs["pixel_values"] = torch.stack([tile for p in prompts for tile in p.tiles])
    return inputs


def generate(model, inputs, tokens=5, cache=None, **settings):
    if cache is not None:
        settings[CACHE] = cache
    return model.generate(
        **inputs, max_new_tokens=tokens, return_dict_in_generate=True, output_logits=True, **settings
    )


def forward(model, inputs, cache=None, **settings):
    return model(**inputs, **({} if cache is None else {CACHE: cache}), **settings)


def next_turn(output, inputs, *prompts):
    """The inputs for a second turn: the conversation so far, then left-padded new text and its pictures."""
    new, answered = batch(*prompts), output.sequences.shape[1] - inputs["input_ids"].shape[1]
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, answered), value=1)
    return {
        **new,
        "input_ids": torch.cat([output.sequences, new["input_ids"]], dim=1),
        "attention_mask": torch.cat([mask, new["attention_mask"]], dim=1),
    }


def step_logits(output, row=0):
    return torch.stack([step[row] for step in output.logits])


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
