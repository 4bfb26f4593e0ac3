"""The prompt that `generate` was given. It is read there, as `forward` may not get the image sizes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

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
    resent_images: Located | None = None  # with those that the cache holds, if all are encoded again

    def begins(self, family: Family, inputs: Mapping[str, Any], seen: int, copies: int) -> bool:
        """Whether a forward's arguments begin with this prompt. A custom loop may also run others."""
        ids, embeds, mask = (inputs.get(name) for name in ("input_ids", "inputs_embeds", "attention_mask"))
        fed, own = (ids, self.ids) if embeds is None else (embeds, self.embeds)
        rows, width = self.real.shape
        if fed is None or len(fed) != rows * copies or fed.shape[1] < width or seen + width != self.end:
            return False
        if own is not None and not _equal(fed[::copies, :width], own):
            return False
        real = mask[::copies, seen : self.end] != 0 if isinstance(mask, Tensor) and mask.ndim == 2 else None
        if not (self.real.all() if real is None else _equal(real, self.real)):
            return False
        if embeds is None and any(self.images) and not family.modalities(inputs):
            return False
        # Pixels that were repeated for beams are in an order that depends on the release and the family.
        pairs = [(family.pixels(x, inputs), family.pixels(x, self.pixels)) for x in family.token_ids]
        return all(a is None or a is b or (b is not None and (copies > 1 or _equal(a, b))) for a, b in pairs)


def _equal(left: Any, right: Any) -> bool:
    return isinstance(left, Tensor) and isinstance(right, Tensor) and torch.equal(left, right.to(left))
