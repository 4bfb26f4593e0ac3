"""Recording what a cache was built from, so that it never continues another conversation.

A cache's `history` is three NumPy arrays by row and column. It follows the rows through forks and beams.

- Tokens: each id, or a checksum of its embedding if the call brought `inputs_embeds`.
- Pixels: for an image token, a checksum of the pixels that it came from, or 0 if the call had none.
- Features: the first few values that the decoder got, which identify an image that comes already encoded.

The last two end with the last prompt that had an image. A decoding step only appends its id. It must not wait
for the device, so the tokens stay there as a tensor until `generate` returns.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.engine.hf.embeddings import identify_tokens
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.errors import InputError, warn
from vlmprune.models.base import MERGED, Family, Inputs

EMBEDDED = 1 << 62  # this bit is set in a checksum, and in no id
FEATURE_WIDTH = 8
# The values that are summed at once. That bounds the temporary memory, and on a device the launches.
CPU_BLOCK, DEVICE_BLOCK = 1 << 16, 1 << 21


def record(request: Request, arguments: Inputs, embeds: Tensor | None, cache: Any) -> None:
    """Add a finished forward. The model got `arguments`, and passed `embeds` to its decoder."""
    if not isinstance(cache, PrunedCache):
        return
    family, prompt, given = request.family, request.prompt, arguments.get("inputs_embeds")
    if cache.state.unflushed > 1 and given is None:  # nothing else has touched the cache since the last step
        cache.history += (arguments["input_ids"],)
        return
    _join(cache)
    seen = cache.state.columns - request.last_width
    is_prompt = prompt is None or seen < prompt.end
    ids, copies = arguments.get("input_ids"), request.copies(len(cache.state.rows))
    source = (
        family.as_decoded(arguments, generating=False)
        if prompt is None
        else {**prompt.pixels, **prompt.sizes}
    )
    if prompt is None:
        ids = source.get("input_ids")
    elif is_prompt and (ids is None or ids.shape[1] < prompt.ids.shape[1]):
        ids = prompt.ids.repeat_interleave(copies, dim=0)
    new = _tokens(family, ids, given)
    empty = np.zeros((len(new), 0), np.int64)
    tokens, pixels, features = (
        x if x.shape[1] <= seen else x[:, :seen]  # the cache may have been cropped
        for x in cache.history or (empty, empty, np.zeros((len(new), 0, FEATURE_WIDTH), np.float32))
    )
    has_images = any(prompt.images) if prompt else family.modalities(source)
    if is_prompt and has_images and embeds is not None:
        # The ids, the features and the pixels' sums come down in one copy, because each copy waits.
        leading = embeds.detach()[..., :FEATURE_WIDTH].float().contiguous().view(torch.long)
        lines = _pixel_lines(family, source)
        both, *on_host = _downloaded(torch.cat([new[..., None].to(leading), leading], dim=2), *lines.values())
        lines = dict(zip(lines, on_host, strict=True))
        tokens = torch.cat([torch.as_tensor(tokens).cpu(), both[..., 0]], dim=1)
        leading = both[..., 1:].contiguous().view(torch.float32)
        features = torch.cat([_widened(features, seen), leading], dim=1).numpy()
        first = 0 if family.takes_whole_conversation else seen
        sums = _pixel_checksums(
            family, source, lines, tokens[::copies, first : prompt.end if prompt else None]
        )
        sums = sums[:, seen - first :].repeat_interleave(copies, dim=0)
        pixels = torch.cat([_widened(pixels, seen), sums], dim=1).numpy()
    else:
        tokens = torch.cat([upload(torch.as_tensor(tokens), new.device), new], dim=1)
    cache.history = tokens.numpy() if tokens.is_cpu else tokens, pixels, features


def _join(cache: PrunedCache) -> None:
    """Add the ids of decode steps, which wait behind the three arrays, to the tokens."""
    if later := cache.history[3:]:
        tokens = torch.cat([upload(torch.as_tensor(cache.history[0]), later[0].device), *later], dim=1)
        cache.history = tokens, *cache.history[1:3]


def move_to_host(cache: PrunedCache) -> None:
    """Free the ids that decoding has left on the device."""
    _join(cache)
    cache.history = tuple(x.cpu().numpy() if isinstance(x, Tensor) else x for x in cache.history)


@torch.no_grad()
def check_continuation(family: Family, cache: Any, inputs: Inputs, ids: Tensor | None) -> None:
    """Empty a cache that holds another conversation, or refuse if the call cannot rebuild it."""
    if not isinstance(cache, PrunedCache):
        return
    embeds, seen = inputs.get("inputs_embeds"), cache.state.columns
    if embeds is not None and ids is not None and ids.shape != embeds.shape[:2]:
        ids = None
    inputs = family.as_decoded(identify_tokens(family, {**inputs, "input_ids": ids}), generating=True)
    if inputs.get("input_ids") is None and embeds is None:
        return
    tokens, mask = _tokens(family, inputs.get("input_ids"), embeds), inputs.get("attention_mask")
    real = torch.ones(tokens.shape, dtype=torch.bool) if mask is None else mask.cpu().bool()
    start, (copies, left) = real.shape[-1] - tokens.shape[1], divmod(len(cache.state.rows), len(tokens))
    if real.ndim != 2 or left or len(real) != len(tokens) or not 0 <= start <= seen < real.shape[1]:
        return  # these shapes are refused when the prompt is read

    def repeated(new: Tensor) -> Tensor:
        """The part of the call that repeats the cache, for each of the cache's rows."""
        return new[:, : seen - start].cpu().repeat_interleave(copies, dim=0)

    was_real = torch.ones(len(cache.state.rows), seen, dtype=torch.bool)
    for row, state in zip(was_real, cache.state.rows, strict=True):
        row[list(state.padding)] = False
    is_real = real[:, :seen].repeat_interleave(copies, dim=0)
    if not torch.equal(is_real.sum(dim=1), was_real.sum(dim=1)):
        return  # so is a mask that pads more or fewer of the cached tokens
    _join(cache)
    old_tokens, old_pixels, old_features = (_widened(x, seen)[:, start:seen].cpu() for x in cache.history)
    pixels = repeated(_pixel_checksums(family, inputs, _pixel_lines(family, inputs), tokens))
    features = repeated(_given_features(family, inputs, tokens))
    has_features = (features != 0).any(dim=2)
    # Encoding an image again in another batch changes the rounding, so features need only be close.
    tolerance = max(0.01, torch.finfo(family.model.dtype).eps ** 0.5)
    error = ((features - old_features) * has_features[..., None]).norm(dim=(1, 2))
    if not torch.equal(is_real, was_real):
        cause = "its padding lies elsewhere"
    elif (other := _differing(family, old_tokens, repeated(tokens)) & is_real[:, start:]).any():
        row, column = other.nonzero()[0].tolist()
        cause = f"token {start + column} of row {row // copies} differs"
    elif ((pixels != 0) & (pixels != old_pixels)).any() or (
        error > tolerance * features.norm(dim=(1, 2))
    ).any():
        cause = "an image differs, or was given in another form"
    else:
        return
    message = f"the cache was built from a conversation that is not the start of this prompt ({cause})"
    if start or (_is_image(family, repeated(tokens)) & (pixels == 0) & ~has_features).any():
        raise InputError(f"{message}: pass the whole conversation with all of its images, or pass no cache")
    warn(f"{message}, so it was emptied and the whole prompt is run again")
    cache.reset()


def _widened(columns: Any, width: int) -> Tensor:
    return pad(torch.as_tensor(columns), (0, 0) * (columns.ndim - 2) + (0, max(0, width - columns.shape[1])))


def _is_image(family: Family, ids: Tensor) -> Tensor:
    return torch.stack([family.is_token_of(x, ids) for x in family.token_ids]).any(dim=0)


def _tokens(family: Family, ids: Tensor | None, embeds: Tensor | None) -> Tensor:
    if embeds is None:
        assert ids is not None
        return ids
    sums = _line_checksums(family, embeds)[..., 0] % EMBEDDED + EMBEDDED
    if ids is None or ids.shape != sums.shape:
        return sums
    ids = ids.to(sums.device)
    return torch.where(_is_image(family, ids), ids.long(), sums)


def _differing(family: Family, old: Tensor, new: Tensor) -> Tensor:
    """Where one call gave an id and the other an embedding, the id is embedded to compare them."""
    low, high = torch.minimum(old, new).long(), torch.maximum(old, new)
    if (mixed := (low >= 0) & (low < EMBEDDED) & (high >= EMBEDDED)).any():
        embeds = family.model.get_input_embeddings()(low[mixed].to(family.model.device))
        low[mixed] = _tokens(family, None, embeds).cpu()
    return low != high


def _given_features(family: Family, inputs: Inputs, tokens: Tensor) -> Tensor:
    """[rows, columns, FEATURE_WIDTH], with zeros where the call has no ready-made features."""
    found = torch.zeros(*tokens.shape, FEATURE_WIDTH)
    for modality in family.modalities(inputs):
        at, given = family.is_token_of(modality, tokens), family.features(modality, inputs)
        if modality in inputs.get(MERGED, ()):
            given = [inputs["inputs_embeds"][at]]
        if given is not None:
            parts = given["pooler_output"] if isinstance(given, Mapping) else given
            leading = torch.cat([x[..., :FEATURE_WIDTH].reshape(-1, FEATURE_WIDTH) for x in parts])
            if len(leading) == at.sum():  # otherwise they belong to the new images alone
                found[at.cpu()] = leading.float().cpu()
    return found


def _downloaded(*tensors: Tensor) -> list[Tensor]:
    flat = torch.cat([x.flatten().to(tensors[0].device) for x in tensors]).cpu()
    return [
        part.view(x.shape) for part, x in zip(flat.split([x.numel() for x in tensors]), tensors, strict=True)
    ]


def _pixel_lines(family: Family, inputs: Inputs) -> dict[str, Tensor]:
    """By modality: each line of its pixels, summed on the device so that little has to be copied."""
    given = {x: family.pixels(x, inputs) for x in family.token_ids if not family.takes_whole_conversation}
    return {x: _line_checksums(family, pixels) for x, pixels in given.items() if isinstance(pixels, Tensor)}


def _pixel_checksums(family: Family, inputs: Inputs, lines: Mapping[str, Tensor], tokens: Tensor) -> Tensor:
    """[rows, columns] on the CPU, with zeros where the call has no pixels."""
    found = torch.zeros(tokens.shape, dtype=torch.long)
    for modality in family.token_ids:
        if (pixels := family.pixels(modality, inputs)) is None:
            continue
        name = family.input_names(modality, inputs)[0]
        small = {x: value for x, value in inputs.items() if getattr(value, "ndim", 0) < 4}  # no pixel masks
        if modality in lines:
            small[name] = lines[modality].cpu()
        # An empty tile's sums are zero too, and counting those does not wait for the device.
        sizes = family.entry_tokens(modality, small if family.pads_with_empty_tiles else inputs)
        if sum(sizes) != (at := family.is_token_of(modality, tokens).cpu()).sum():
            continue  # they belong to the new images alone
        if modality in lines:
            entries = [family.select(modality, small, [[i]])[name] for i in range(len(sizes))]
        else:
            entries = [_line_checksums(family, torch.as_tensor(x)).cpu() for x in pixels]
        sums = torch.stack([_checksum(x) for x in entries])
        if len(sums) != len(sizes):  # one family takes a spare image for each row that has none
            sums = _checksum(sums).expand(len(sizes))
        found[at] = sums.repeat_interleave(torch.tensor(sizes))
    return found


def _weights(count: int, axis: int, device: torch.device) -> Tensor:
    """Odd numbers that look random. The first is 1, and a longer run begins with a shorter one."""
    mixed = torch.arange(count, device=device) * (0x2545F4914F6CDD1D + 0x632BE59BD9B4E01A * axis % EMBEDDED)
    return (mixed ^ (mixed >> 29)) * 0x5851F42D4C957F2D | 1


def _line_checksums(family: Family, values: Tensor) -> Tensor:
    """Weighted sums of the bits along the last axis. They are exact, and padding with zeros changes none."""
    width, dtype = values.shape[-1], family.model.dtype
    weights, blocks = (
        _weights(width, 0, values.device),
        values.detach()
        .reshape(-1, width)
        .split(max(1, (CPU_BLOCK if values.is_cpu else DEVICE_BLOCK) // width)),
    )
    sums = [(x.to(dtype).float().contiguous().view(torch.int32) * weights).sum(dim=1) for x in blocks]
    return torch.cat(sums).view(*values.shape[:-1], 1)


def _checksum(lines: Tensor) -> Tensor:
    for axis in range(1, lines.ndim + 1):
        lines = (lines * _weights(lines.shape[-1], axis, lines.device)).sum(dim=-1)
    return lines % EMBEDDED + EMBEDDED
