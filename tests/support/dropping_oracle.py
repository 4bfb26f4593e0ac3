"""Dropping blocks of pixels, done slowly: a stock encoder with their patches masked out.

It knows no family's order of patches. Those to hide are the ones that change when the blocks are repainted.
It shares no code with the package.
"""

from functools import cache

import numpy as np
import torch
from PIL import Image
from transformers import AttentionInterface

from support.encoder_oracle import stacks_of
from support.masking_oracle import MaskingOracle
from support.processors import marks, tiny_processor
from support.tiny import TOKEN_TYPES, Prompt, batch, decoder_of, prompt

BLOCK = 8  # pixels along the side of a tiny model's token
_processor = cache(tiny_processor)


def repeats(pixels, size=BLOCK, tolerance=0):
    """PixelPrune's rule on an array of [height, width, ...]: by row and column, whether a block goes."""
    rows, columns = pixels.shape[0] // size, pixels.shape[1] // size
    seen, gone = {}, np.zeros((rows, columns), dtype=bool)

    def near(first, second):
        return np.abs(first - second).max() <= tolerance

    for y in range(rows):
        for x in range(columns):
            seen[y, x] = pixels[y * size : (y + 1) * size, x * size : (x + 1) * size].astype(float)
            left, above, corner = seen.get((y, x - 1)), seen.get((y - 1, x)), seen.get((y - 1, x - 1))
            looks_up = x == 0 or (y > 0 and near(corner, left) and not near(corner, above))
            guess = above if looks_up else left
            if guess is not None and near(seen[y, x], guess):
                seen[y, x], gone[y, x] = guess, True
    return gone


def patchwork(rows, columns, seed, size=BLOCK):
    """[height, width, 3] in 8 bits. Most blocks are of one pattern, and the rest of two others."""
    random = np.random.default_rng(seed)
    patterns = random.integers(256, size=(3, size, size, 3), dtype=np.uint8)
    blocks = patterns[random.choice(3, (rows, columns), p=[0.7, 0.2, 0.1])]
    return blocks.transpose(0, 2, 1, 3, 4).reshape(rows * size, columns * size, 3)


def by_pixel(blocks, size=BLOCK):
    return blocks.repeat(size, axis=-2).repeat(size, axis=-1)


def frames_in_a_token(variant):
    return getattr(_processor(variant).video_processor, "temporal_patch_size", 1)


def shown(variant, *parts):
    """A prompt of so many words, and of images and videos as arrays, which the real processor takes whole."""
    request = prompt(variant)
    for number, part in enumerate(parts):
        if isinstance(part, int):
            request += prompt(variant, part, seed=number)
            continue
        if part.ndim == 3:
            visual = {"text": marks(variant)[0], "images": [Image.fromarray(part)]}
        else:
            timing = {"total_num_frames": len(part), "fps": 1.0, "frames_indices": list(range(len(part)))}
            visual = {"text": marks(variant)[1], "videos": [part], "video_metadata": [timing]}
            visual["do_sample_frames"] = False
        inputs = dict(_processor(variant)(**visual, do_resize=False, return_tensors="pt"))
        ids, others = inputs.pop("input_ids")[0].tolist(), ("attention_mask", "video_metadata", *TOKEN_TYPES)
        request += Prompt(variant, ids, [{k: v for k, v in inputs.items() if k not in others}])
    return request


def _hiding(module, query, key, value, attention_mask, scaling, **_):
    """Some layers call this once for each image or window, so it takes the next of `module.waiting`."""
    count = len(key) * key.shape[2]
    hidden, module.waiting = module.waiting[:count].view(len(key), 1, 1, -1), module.waiting[count:]
    scores = query @ key.mT * scaling
    if attention_mask is not None:
        scores = scores + attention_mask
    weights = scores.masked_fill(hidden & ~torch.eye(key.shape[2], dtype=torch.bool), -torch.inf).softmax(-1)
    module.weights.append(weights)
    return (weights @ value).transpose(1, 2).contiguous(), None


AttentionInterface.register("hiding", _hiding)


class _Hiding:
    """An attention module's own config. The model keeps its name for the backend, and so builds its mask."""

    _attn_implementation = "hiding"

    def __init__(self, config):
        self._config = config

    def __getattr__(self, name):
        return getattr(self._config, name)


def dropping_oracle(request, repainted, k=0):
    """An oracle for prompts with `request`'s pixels, that drops whatever differs in `repainted`."""
    oracle, entering, embeds, hidden, state = MaskingOracle(request.variant, k), [], [], [], {}

    def enter(module, args, kwargs):
        states = (args[0] if args else kwargs["hidden_states"]).flatten(0, -2)
        state["hidden"] = hidden[len(entering) % len(hidden)] if hidden else torch.zeros(len(states)).bool()
        entering.append(states)

    def attend(module, args):
        module.waiting, module.weights = state["hidden"], []

    for stack in stacks_of(oracle.model):
        stack[0].register_forward_pre_hook(enter, with_kwargs=True)
        for module in (x for layer in stack for x in layer.children() if "Attention" in type(x).__name__):
            module.config = _Hiding(module.config)
            module.register_forward_pre_hook(attend)

    def run_both():
        first = decoder_of(oracle.model).layers[0]
        with first.register_forward_pre_hook(lambda _, args: embeds.append(args[0][0])):
            for own in (request, repainted):
                oracle.model(**batch(own), use_cache=False)

    run_both()
    calls = len(entering) // 2
    hidden += [(a != b).any(dim=1) for a, b in zip(entering[:calls], entering[calls:], strict=True)]
    run_both()
    oracle.drop(((embeds[-2] - embeds[-1]).abs().amax(dim=1) > 1e-5).nonzero()[:, 0].tolist(), 0)
    return oracle
