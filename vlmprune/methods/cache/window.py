"""The sink window of StreamingLLM (arXiv:2309.17453)."""

import math
from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.cache.base import CacheMethod, Entries
from vlmprune.plan.options import choice, whole_number


@dataclass(frozen=True, kw_only=True)
class Window(CacheMethod):
    """Keep only the first tokens and the newest ones, as a baseline that loses the image first.

    Paper: [StreamingLLM, arXiv:2309.17453](https://arxiv.org/abs/2309.17453).

    It is also called `sink`. It follows the paper, and has not been compared with the authors' code.

    Args:
        sinks: The number of tokens at the start that are always kept.
        positions: `"original"` leaves entries their positions. `"compact"` numbers them by their place in the
            cache, so that a stream can be longer than the model's context. Keys are then stored unrotated, so
            rounding errors cannot build up.
    """

    reads_question = False

    sinks: int = 4
    positions: str = "original"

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
