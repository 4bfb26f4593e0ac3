"""LOOK-M (arXiv:2406.18139)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.cache.accumulating import AccumulatingMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.merging import merge_into_nearest
from vlmprune.plan.options import choice
from vlmprune.spans import Kind


@dataclass(frozen=True, kw_only=True)
class LookM(AccumulatingMethod):
    """As H2O, but prompt text comes first and evicted image entries are merged (arXiv:2406.18139)."""

    reads_question = True

    merge: str = option(
        "pivotal", "what becomes of evicted image entries: pivotal, weighted, average or none"
    )

    def __post_init__(self) -> None:
        self._normalise(merge=choice("merge", self.merge, "pivotal", "weighted", "average", "none"))
        super().__post_init__()

    def score(self, entries: Entries) -> Tensor:
        # -1/x puts all else below any text, in order; adding a constant to text would round scores away.
        below_text = -1 / entries.attention.clamp(min=1e-30)
        priority = torch.where(entries.kinds == Kind.TEXT, entries.attention, below_text)
        return priority.masked_fill_(entries.newest(self.recent_entries), math.inf)

    @property
    def merges(self) -> bool:
        return self.merge != "none"

    def merge_evicted(
        self,
        keys: Tensor,
        values: Tensor,
        kept: Tensor,
        evicted: Tensor,
        kinds: Tensor,
        absent: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        return merge_into_nearest(keys, values, kept, evicted, kinds == Kind.IMAGE, absent, self.merge)

    def text_capacity(self, budget: int) -> tuple[int, int]:
        recent = self.recent_entries(budget)
        return recent, budget - recent
