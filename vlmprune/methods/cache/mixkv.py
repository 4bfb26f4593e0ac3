"""MixKV (arXiv:2510.20707)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.snapkv import SnapKV

TINY = 1e-12


@dataclass(frozen=True, kw_only=True)
class MixKV(SnapKV):
    """As SnapKV, but a head whose keys are much alike prefers the unusual ones (arXiv:2510.20707)."""

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        attention, is_real = super().rescore(entries, mass), entries.index >= 0
        is_older = is_real & ~entries.newest(self._window_for)
        keys = normalize(entries.keys.float(), dim=3).masked_fill_(~is_real[..., None], 0)
        count = is_real.sum(dim=2, keepdim=True)
        mean = keys.sum(dim=2, keepdim=True) / count[..., None].clamp(min=1)
        redundancy = (count * mean.square().sum(dim=3) - 1) / (count - 1).clamp(min=1)
        lengths = torch.linalg.vector_norm(entries.values, dim=3, dtype=torch.float32)
        length, diversity = _fitted(torch.stack([lengths, -(keys * mean).sum(dim=3)]), attention, ~is_older)
        return torch.where(is_older, (attention + length).lerp(diversity, redundancy), attention)


def _fitted(values: Tensor, scores: Tensor, exempt: Tensor) -> Tensor:
    """Shifted to begin at 0, and scaled to the mean of the `scores`, over all but the `exempt`."""
    values = (values - values.masked_fill(exempt, torch.inf).amin(dim=-1, keepdim=True)).masked_fill_(
        exempt, 0
    )
    total = scores.masked_fill(exempt, 0).sum(dim=-1, keepdim=True)
    return values * (total / values.sum(dim=-1, keepdim=True).clamp(min=TINY))
