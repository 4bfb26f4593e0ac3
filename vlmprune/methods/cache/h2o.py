"""H2O (arXiv:2306.14048)."""

import math
from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.cache.accumulating import AccumulatingMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.pooling import pooled, pooling_options


@dataclass(frozen=True, kw_only=True)
class H2O(AccumulatingMethod):
    """Keep the newest entries, and those that have received the most attention.

    Paper: [H2O, arXiv:2306.14048](https://arxiv.org/abs/2306.14048).

    Attention is summed over all queries, of both the prompt and the answer. It follows the paper, and has not
    been compared with the authors' code.

    Args:
        pooling: Smooths the scores of neighbouring positions, by `"avg"` or `"max"`, or not with `"none"`.
        kernel: The width of that pooling, which must be odd.
    """

    reads_question = True

    pooling: str = "none"
    kernel: int = 5

    def __post_init__(self) -> None:
        self._normalise(**pooling_options(self.pooling, self.kernel))
        super().__post_init__()

    def score(self, entries: Entries) -> Tensor:
        recent = entries.newest(self.recent_entries)
        return pooled(entries.attention, entries, recent, self.pooling, self.kernel).masked_fill(
            recent, math.inf
        )
