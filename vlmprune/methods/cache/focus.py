"""A cache for the place in the image that the question points to."""

from dataclasses import dataclass

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.cache.base import SCHEDULE_HELP, CacheMethod, Entries
from vlmprune.methods.cache.pooling import pooled
from vlmprune.methods.cache.snapkv import with_room_for_the_answer
from vlmprune.spans import Kind

OBSERVERS, RECENT = 32, 4
NEIGHBOURS = 0.45  # the share of a score that is the mean of three entries in a row
SHARED, FADING = 0.9, 0.8  # the share that comes from all heads and earlier layers, and its fall a layer


@dataclass(frozen=True, kw_only=True)
class Focus(CacheMethod):
    """As SnapKV, but heads and layers agree on where to look, and middle layers get most of the budget."""

    reads_question = True

    schedule: str = option("middle", SCHEDULE_HELP)

    def observers(self, budget: int, is_prompt: bool) -> int:
        return OBSERVERS if is_prompt else 0

    def query_weights(self, from_end: Tensor) -> Tensor:
        """The last token counts for as much as all the observers together."""
        return 1.0 + OBSERVERS * (from_end == 1)

    def rescore(self, entries: Entries, received: Tensor) -> Tensor:
        # The heads that will read the answer off the image have yet to look; others have found the place.
        is_image = (entries.kinds == Kind.IMAGE) & (entries.index >= 0)
        own = received.lerp(pooled(received, entries, ~is_image, "avg", 3), NEIGHBOURS) * is_image
        index, tokens = entries.index.clamp(min=0).flatten(1).long(), tuple(entries.given)
        votes = own.new_zeros(len(own), max(tokens)).scatter_add_(1, index, own.flatten(1))
        # A cut renumbers a row's tokens, and its votes then begin again.
        if "votes" in entries.notes:
            carried = entries.notes["votes"].to(own.device)[:, : max(tokens)]
            is_same = entries.notes["tokens"] == torch.tensor(tokens)
            votes += FADING * carried * is_same.to(own.device, non_blocking=True)[:, None]
        entries.notes.update(votes=votes, tokens=torch.tensor(tokens))
        shared = votes.gather(1, index).view_as(own) * is_image
        shared *= own.sum(dim=2, keepdim=True) / shared.sum(dim=2, keepdim=True).clamp(min=1e-30)
        return torch.where(is_image, own.lerp(shared, SHARED), received)

    def priority(self, entries: Entries) -> Tensor:
        return with_room_for_the_answer(entries, lambda budget: min(RECENT, budget // 2))
