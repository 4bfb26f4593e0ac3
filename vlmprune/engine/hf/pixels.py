"""Keeping a request's pixel inputs in step with the tokens that are really fed."""

from collections.abc import Mapping
from itertools import accumulate
from typing import Any

from torch import Tensor

from vlmprune.models import Family


def pixel_inputs(family: Family, inputs: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for modality in family.token_ids for name in family.input_names(modality, inputs)]
    return {name: inputs[name] for name in names if name in inputs}


def skip_seen_images(family: Family, inputs: dict[str, Any], ids: Tensor, seen: int) -> None:
    """A processor given the whole conversation returns every image, though the cache holds some."""
    for modality, token in family.token_ids.items():
        if family.pixels(modality, inputs) is None or not (ids[:, :seen] == token).any():
            continue
        unseen = _entries_by_row(family.entry_tokens(modality, inputs), ids == token, seen)
        if unseen is not None:
            selected = family.select(modality, inputs, unseen) if any(unseen) else {}
            for name in family.input_names(modality, inputs):
                inputs.pop(name, None)
            inputs.update(selected)


def repeat_by_row(family: Family, inputs: dict[str, Any], given: Mapping[str, Any], repeats: int) -> None:
    """For beams, transformers 5.17 repeats each image in place, which mixes up those of one row."""
    for modality, token in family.token_ids.items():
        if family.pixels(modality, inputs) is None:
            continue
        rows = _entries_by_row(
            family.entry_tokens(modality, given), inputs["input_ids"][::repeats] == token, 0
        )
        if rows is not None and any(len(row) > 1 for row in rows):
            inputs.update(family.select(modality, given, [row for row in rows for _ in range(repeats)]))


def _entries_by_row(sizes: list[int], is_image: Tensor, seen: int) -> list[list[int]] | None:
    """Those that end past the first `seen` columns, or None unless the entries fill just these tokens."""
    rows, columns = is_image.cpu().nonzero().unbind(dim=1)
    if sum(sizes) != len(rows):
        return None
    entries: list[list[int]] = [[] for _ in is_image]
    for number, end in enumerate(accumulate(sizes)):
        if columns[end - 1] >= seen:
            entries[int(rows[end - 1])].append(number)
    return entries
