"""Keeping a request's pixels and features in step with the tokens that are really fed."""

import copy
from collections.abc import Mapping
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from vlmprune.models.base import Family


def pixel_inputs(family: Family, inputs: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for modality in family.token_ids for name in family.input_names(modality, inputs)]
    names.append("placeholders")  # one family matches its images to rows by these
    return {name: inputs[name] for name in names if name in inputs}


def skip_seen_images(
    family: Family, inputs: dict[str, Any], identified: Mapping[str, Any], seen: int
) -> None:
    """A processor given the whole conversation returns every image, though the cache holds some."""
    for modality in family.modalities(identified):
        is_image = family.is_token_of(modality, identified["input_ids"])
        if not is_image[:, :seen].any():
            continue
        has_new, names = bool(is_image[:, seen:].any()), family.input_names(modality, inputs)
        if (features := family.features(modality, inputs)) is not None:
            is_new = is_image.nonzero()[:, 1].cpu() >= seen
            _set_features(inputs, modality, _unseen_features(features, is_new) if has_new else None)
        if all(inputs.get(name) is None for name in names):
            continue
        selected = {}
        if has_new:
            sizes = family.entry_tokens(modality, inputs, most=int(is_image.sum()) + 1)
            if (unseen := _entries_by_row(sizes, is_image, seen)) is None:
                continue  # they are the new images' alone
            selected = family.select(modality, inputs, unseen)
        for name in names:
            inputs.pop(name, None)
        inputs.update(selected)


def _unseen_features(features: Any, is_new: Tensor) -> Any:
    """`features` is an encoder's output, or a tensor or list from it, by row, image, tile or token."""
    if isinstance(features, Mapping):
        unseen: Any = copy.copy(features)
        unseen.pooler_output = _unseen_features(features["pooler_output"], is_new)
        if deepstack := getattr(features, "deepstack_features", None):
            unseen.deepstack_features = [_unseen_features(x, is_new) for x in deepstack]
        return unseen
    sizes = [x.shape[:-1].numel() for x in features]
    if sum(sizes) != len(is_new):
        return features  # they are the new images' alone
    parts = zip(features, is_new.split(sizes), strict=True)
    kept = [x if new.all() else x.flatten(0, -2)[new] for x, new in parts if new.any()]
    return torch.stack(kept) if isinstance(features, Tensor) else kept


def _set_features(inputs: dict[str, Any], modality: str, features: Any) -> None:
    name = "image_hidden_states" if inputs.get("mm_encoder_outputs") is None else "mm_encoder_outputs"
    if isinstance(given := inputs.pop(name), Mapping):
        features = {x: own for x, own in {**given, modality: features}.items() if own is not None} or None
    if features is not None:
        inputs[name] = features


def repeat_by_row(
    family: Family, inputs: dict[str, Any], given: Mapping[str, Any], ids: Tensor, repeats: int
) -> None:
    """For beams, transformers 5.17 repeats each image in place, which mixes up those of one row."""
    for modality in family.token_ids:
        fed, own = family.pixels(modality, inputs), family.pixels(modality, given)
        if (
            not isinstance(fed, Tensor)
            or own is None
            or not torch.equal(fed, own.repeat_interleave(repeats, dim=0))
        ):
            continue
        rows = _entries_by_row(family.entry_tokens(modality, given), family.is_token_of(modality, ids), 0)
        if rows is not None and any(len(row) > 1 for row in rows):
            inputs.update(family.select(modality, given, [row for row in rows for _ in range(repeats)]))


def _entries_by_row(sizes: list[int], is_image: Tensor, seen: int) -> list[list[int]] | None:
    """By row: the indices of the pixel inputs whose tokens lie past the first `seen` columns.

    `sizes` has the tokens of each. The result is None if they do not add up to the image tokens.
    """
    rows, columns = (x.tolist() for x in is_image.cpu().nonzero().unbind(dim=1))
    if sum(sizes) != len(rows):
        return None
    entries: list[list[int]] = [[] for _ in is_image]
    for number, end in enumerate(accumulate(sizes)):
        if columns[end - 1] >= seen:
            entries[rows[end - 1]].append(number)
    return entries
