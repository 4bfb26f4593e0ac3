"""Token Merging (arXiv:2210.09461)."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import torch
from torch.nn.functional import normalize, pad

from vlmprune.methods.vision.base import Groups, Patches, VisionMethod
from vlmprune.methods.vision.grouping import best_pairs, numbered
from vlmprune.plan.options import share

CLASS_TOKEN_LEEWAY = 0.03


@dataclass(frozen=True, kw_only=True)
class ToMe(VisionMethod):
    """Between the encoder's layers, merge the patches whose keys are most alike.

    Paper: [Token Merging, arXiv:2210.09461](https://arxiv.org/abs/2210.09461).

    The same number of pairs is merged before each layer but the first. The decoder still gets every image
    token. It needs a tiled encoder. It follows the paper, and has not been compared with the authors' code.

    Args:
        patches: The share of patches that the encoder's layers work on, on average. At most half can merge at
            a time, and the report says so if that cannot reach this share.
    """

    sized_by, reads_keys = "patches", True

    patches: float | str = 0.7

    def __post_init__(self) -> None:
        self._normalise(patches=share("patches", self.patches))

    def merges_before(self, layer: int) -> bool:
        return layer > 0

    def groups(self, patches: Patches) -> Groups | None:
        assert patches.keys is not None
        (tiles, tokens, _), first = patches.keys.shape, patches.class_tokens
        rate = _rate(float(self.patches), patches.side**2, patches.layers)
        if not (merges := min(rate, (tokens - first) // 2)):
            return None
        keys = normalize(patches.keys.float(), dim=2)[:, first:]
        with torch.autocast(keys.device.type, enabled=False):
            targets = best_pairs(-keys[:, ::2] @ keys[:, 1::2].mT, keys.shape[1], merges)
        index = pad(numbered(targets) + first, (first, 0)) if first else numbered(targets)
        return Groups(index, [tokens - merges] * tiles)

    def shortfall(self, share: float) -> str | None:
        if share <= float(self.patches) + CLASS_TOKEN_LEEWAY:
            return None
        return f"patches={self.patches} is out of this encoder's reach: its layers got {share:.0%}"

    def why_idle(self) -> str:
        return f"patches={self.patches} leaves none to merge"


@lru_cache(maxsize=64)
def _rate(average: float, patches: int, layers: int) -> int:
    """The paper's r: the fewest merges a layer that meet the average. Half can merge at a time."""

    def meets(rate: int) -> bool:
        left, total = patches, 0
        for _ in range(layers):
            total, left = total + left, left - min(rate, left // 2)
        return total <= average * patches * layers

    return bisect_left(range(patches // 2), True, key=meets)
