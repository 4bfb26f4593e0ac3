"""Positions on three axes (M-RoPE).

An image advances them by less than its length. The stock models keep that shortfall on the model, where
another request overwrites it; here it travels with the cache.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from vlmprune.engine.history import History
from vlmprune.models import Family
from vlmprune.spans import number_tokens


def spatial_positions(
    family: Family, ids: Tensor, real: Tensor, inputs: Mapping[str, Any], history: History
) -> Tensor:
    """[3, batch, columns] for a call's new tokens."""
    if family.modalities(inputs):
        own = family.rope_positions(ids, real.to(ids.device), inputs)
    else:
        own = number_tokens(real, [0] * len(ids)).clamp_(min=0).to(ids.device).expand(3, -1, -1)
    firsts = [row.length + (row.shifts[-1][1] if row.shifts else 0) for row in history.rows] or [0] * len(ids)
    return own + torch.tensor(firsts, device=ids.device)[:, None]
