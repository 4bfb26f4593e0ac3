"""The prompt that `generate` was given. It is read there, as `forward` may not get the image sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.models import Family
from vlmprune.spans import Located


@dataclass(frozen=True)
class Prompt:
    """Its tensors are by prompt, before beams or samples repeat them, and hold only the new columns."""

    ids: Tensor
    embeds: Tensor | None
    real: Tensor
    end: int  # a column of the whole conversation
    images: Located
    pixels: Mapping[str, Any]
    sizes: Mapping[str, Tensor]  # copies on the host of the sizes among `pixels`
    resent_images: Located | None = None  # with those that the cache holds, if all are encoded again

    def begins(self, family: Family, inputs: Mapping[str, Any], seen: int, copies: int) -> bool:
        """Whether a forward's arguments begin with this prompt. A custom loop may also run others."""
        ids, embeds, mask = (inputs.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        fed, own = (ids, self.ids) if embeds is None else (embeds, self.embeds)
        rows, width = self.real.shape
        if fed is None or len(fed) != rows * copies or fed.shape[1] < width or seen + width != self.end:
            return False
        pairs: list[tuple[Any, Any]] = [] if own is None else [(fed[::copies, :width], own)]
        if isinstance(mask, Tensor) and mask.ndim == 2:
            pairs.append((mask[::copies, seen : self.end] != 0, self.real))
        elif not self.real.all():
            return False
        if embeds is None and any(self.images) and not family.modalities(inputs):
            return False
        # Pixels that were repeated for beams are in an order that depends on the release and the family.
        for given, first in (
            (family.pixels(x, inputs), family.pixels(x, self.pixels)) for x in family.token_ids
        ):
            if given is not None and given is not first and (first is None or copies == 1):
                pairs.append((given, first))
        return _all_equal(pairs)


def _all_equal(pairs: list[tuple[Any, Any]]) -> bool:
    """With one wait for the device."""
    if not all(isinstance(a, Tensor) and isinstance(b, Tensor) and a.shape == b.shape for a, b in pairs):
        return False
    same = [(a == upload(b, a.device, a.dtype)).all() for a, b in pairs]
    return not same or bool(torch.stack([x.to(same[0].device) for x in same]).all())
