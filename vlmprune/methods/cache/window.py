"""The sink window of StreamingLLM (arXiv:2309.17453)."""

import math
from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.cache.base import CacheMethod, Entries
from vlmprune.plan.options import choice, whole_number


@dataclass(frozen=True, kw_only=True)
class Window(CacheMethod):
    """Keep the first tokens and the newest: a baseline, as the image goes first (arXiv:2309.17453)."""

    reads_question = False

    sinks: int = option(4, "first tokens that always stay")
    positions: str = option("original", "original, or compact to use each entry's place in the cache")

    def __post_init__(self) -> None:
        self._normalise(
            sinks=whole_number("sinks", self.sinks),
            positions=choice("positions", self.positions, "original", "compact"),
        )
        super().__post_init__()

    @property
    def renumbers(self) -> bool:
        return self.positions == "compact"

    def fixed_parts(self) -> tuple[int, str]:
        return self.sinks, f"sinks={self.sinks}"

    def score(self, entries: Entries) -> Tensor:
        # Counted back from the newest, which float32 holds exactly however long the stream.
        recency = (entries.index - entries.tokens_seen).float()
        return recency.masked_fill_(entries.index < self.sinks, math.inf)
