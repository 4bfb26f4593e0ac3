"""MixKV (arXiv:2510.20707)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.pooling import pooled
from vlmprune.methods.cache.snapkv import SnapKV

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class MixKV(SnapKV):
    """Evict as SnapKV does, but favour unusual keys in heads whose keys are much alike.

    Paper: [MixKV, arXiv:2510.20707](https://arxiv.org/abs/2510.20707).

    An entry's importance is its SnapKV score plus the length of its value. That is mixed with how unusual its
    key is, and the more redundant the head's keys are, the more this counts. The length is left out on a
    model that normalises its values.

    The authors' code compresses only the prompt, as `decode="grow"` does. In its SnapKV variant it reads each
    head's redundancy from a table that was made for one model, whereas this computes it, as the paper does.
    """

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        # Prefill on a GPU is bound by launches, so the three scores are stacked and treated together.
        is_real, in_window = entries.index >= 0, entries.newest(self._window_for)
        attention = pooled(mass, entries, in_window, self.pooling, self.kernel)
        exempt = in_window >= is_real  # the window, and padding
        directions = entries.keys * (is_real / _lengths(entries.keys).clamp_(min=TINY))[..., None]
        with torch.autocast(directions.device.type, enabled=False):
            likeness = (directions @ directions.sum(dim=2)[..., None])[..., 0]  # to all keys, summed
        count = is_real.sum(dim=2, keepdim=True)
        redundancy = (likeness.sum(dim=2, keepdim=True) / count - 1) / (count - 1)

        # The values' lengths and the keys' diversity start from 0, and are scaled to the attention's mean.
        parts = torch.stack([_lengths(entries.values), -likeness, attention])
        parts[:2].sub_(parts[:2].masked_fill(exempt, torch.inf).amin(dim=3, keepdim=True))
        totals = parts.masked_fill_(exempt, 0).sum(dim=3, keepdim=True).clamp_(min=TINY)
        length, diversity = parts[:2] * (totals[2] / totals[:2])
        importance = attention if entries.values_are_normalised else attention + length
        return torch.where(exempt, attention, importance.lerp(diversity, redundancy))


def _lengths(states: Tensor) -> Tensor:
    lengths: Tensor = torch.linalg.vector_norm(states, dim=3, dtype=torch.float32)
    return lengths
