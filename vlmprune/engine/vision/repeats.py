"""Encoding each distinct image or tile of a call once."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from vlmprune.devices import upload
from vlmprune.models.base import IMAGE, Family

# A CPU encodes about one tile of 512 pixels at a time, so that its activations stay in the cache.
CPU_PIXEL_VALUES = 2**20
Encoder = Callable[..., Any]


def _first_equals(entries: Sequence[Sequence[Tensor]]) -> list[int]:
    """For each entry, the number of the first one whose tensors all equal its own."""
    sums = torch.stack([max(entry, key=Tensor.numel).sum(dtype=torch.float32) for entry in entries]).tolist()
    seen: dict[object, list[int]] = {}
    firsts = []
    for number, (entry, total) in enumerate(zip(entries, sums, strict=True)):
        alike = seen.setdefault((total, *(x.shape for x in entry)), [])
        firsts.append(next((i for i in alike if all(map(torch.equal, entries[i], entry))), number))
        if firsts[-1] == number:
            alike.append(number)
    return firsts


def encode_distinct_tiles(tower: Encoder, inputs: Mapping[str, Any]) -> Any:
    """For an encoder whose inputs and outputs all have one row for each tile."""
    tensors = {name: x for name, x in inputs.items() if isinstance(x, Tensor)}
    if len(counts := {len(x) for x in tensors.values()}) != 1 or (count := counts.pop()) < 2:
        return tower(**inputs)
    firsts = _first_equals(list(zip(*tensors.values(), strict=True)))
    distinct, places = torch.tensor(firsts).unique(return_inverse=True)
    pixels = max(tensors.values(), key=Tensor.numel)
    size = max(1, CPU_PIXEL_VALUES // pixels[0].numel()) if pixels.is_cpu else count
    if len(distinct) == count <= size:
        return tower(**inputs)
    outputs = []
    for part in distinct.split(size):
        outputs.append(
            tower(**{**inputs, **{name: x[upload(part, x.device)] for name, x in tensors.items()}})
        )
        leaves = [x for x in tree_leaves(outputs[-1]) if x is not None]
        if any(not isinstance(x, Tensor) or len(x) != len(part) for x in leaves):
            return tower(**inputs)  # this encoder lays its output out in some other way

    def joined(*parts: Any) -> Any:
        return None if parts[0] is None else torch.cat(parts)[upload(places, parts[0].device)]

    return tree_map(joined, *outputs)


def encode_distinct_images(family: Family, encoder: Encoder, inputs: Mapping[str, Any]) -> Any:
    """For an encoder that takes whole images of any size, one after another."""
    if family.pixels(IMAGE, inputs) is None or (count := len(family.entry_tokens(IMAGE, inputs))) < 2:
        return encoder(**inputs)
    entries = [family.select(IMAGE, inputs, [[number]]) for number in range(count)]
    firsts = _first_equals([list(entry.values()) for entry in entries])
    if len(set(firsts)) == count:
        return encoder(**inputs)
    outputs = {number: encoder(**{**inputs, **entries[number]}) for number in sorted(set(firsts))}
    whole = copy.copy(outputs[0])
    for name in ("pooler_output", "deepstack_features"):  # all that the decoder gets
        if (parts := [getattr(outputs[number], name, None) for number in firsts])[0] is not None:
            is_by_layer = name == "deepstack_features"
            setattr(
                whole, name, [_joined(x) for x in zip(*parts, strict=True)] if is_by_layer else _joined(parts)
            )
    return whole


def _joined(parts: Sequence[Any]) -> Any:
    return torch.cat(list(parts)) if isinstance(parts[0], Tensor) else [x for part in parts for x in part]
