"""LOOK-M (arXiv:2406.18139)."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.cache.accumulating import AccumulatingMethod
from vlmprune.methods.cache.base import Entries
from vlmprune.methods.cache.merging import merge_into_nearest
from vlmprune.plan.options import choice
from vlmprune.spans import Kind


@dataclass(frozen=True, kw_only=True)
class LookM(AccumulatingMethod):
    """Evict as H2O does, but keep the prompt's text first, and merge the evicted image entries.

    Paper: [LOOK-M, arXiv:2406.18139](https://arxiv.org/abs/2406.18139).

    An evicted image entry is merged into the kept entry with the most similar key. Generated text has no
    priority.

    The authors' code keeps all text in addition to the budget. Here text counts towards the budget, and if it
    does not fit, one warning names a budget that would hold it. Scores are in float32, whereas their float16
    scores tie for most image entries. The paper compresses only the prompt, as `decode="grow"` does.

    Args:
        merge: How evicted image entries are merged. `"average"` takes a plain mean, `"weighted"` weights each
            by its similarity, `"pivotal"` first averages each with the kept entry, and `"none"` discards
            them.
    """

    reads_question = True

    merge: str = "pivotal"

    def __post_init__(self) -> None:
        self._normalise(merge=choice("merge", self.merge, "pivotal", "weighted", "average", "none"))
        super().__post_init__()

    def score(self, entries: Entries) -> Tensor:
        # -1/x ranks the other entries below all text. Adding a constant to text would lose precision.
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
