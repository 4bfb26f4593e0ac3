"""H2O (arXiv:2306.14048)."""

import math
from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.cache.accumulating import AccumulatingMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.pooling import KERNEL_HELP, POOLING_HELP, pooled, pooling_options


@dataclass(frozen=True, kw_only=True)
class H2O(AccumulatingMethod):
    """Keep the newest entries and those that have received the most attention (arXiv:2306.14048)."""

    reads_question = True

    pooling: str = option("none", POOLING_HELP)
    kernel: int = option(5, KERNEL_HELP)

    def __post_init__(self) -> None:
        self._normalise(**pooling_options(self.pooling, self.kernel))
        super().__post_init__()

    def score(self, entries: Entries) -> Tensor:
        recent = entries.newest(self.recent_entries)
        return pooled(entries.attention, entries, recent, self.pooling, self.kernel).masked_fill(
            recent, math.inf
        )
