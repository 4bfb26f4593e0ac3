"""Smoothing of scores along positions, so that a kept entry brings its neighbours."""

import torch
from torch import Tensor
from torch.nn import functional

from vlmprune.errors import OptionError
from vlmprune.methods.cache.base import Entries
from vlmprune.plan.options import choice, whole_number


def pooling_options(pooling: object, kernel: object) -> dict[str, object]:
    width = whole_number("kernel", kernel, least=1)
    if width % 2 == 0:
        raise OptionError(f"kernel must be odd, so that it centres on an entry, not {width}")
    return {"pooling": choice("pooling", pooling, "avg", "max", "none"), "kernel": width}


def pooled(scores: Tensor, entries: Entries, exempt: Tensor, pooling: str, kernel: int) -> Tensor:
    """Pool the scores in position order. Exempt entries keep their score, and add nothing to others."""
    if pooling == "none":
        return scores
    pool = functional.avg_pool1d if pooling == "avg" else functional.max_pool1d
    lent = scores.masked_fill(exempt | (entries.index < 0), 0)
    if entries.in_order:
        return torch.where(exempt, scores, pool(lent, kernel, stride=1, padding=kernel // 2))
    order = entries.index.argsort(dim=-1)
    smoothed = pool(lent.gather(-1, order), kernel, stride=1, padding=kernel // 2)
    return torch.where(exempt, scores, torch.empty_like(scores).scatter_(-1, order, smoothed))
