"""SnapKV (arXiv:2404.14469)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmprune.methods.cache.base import CacheMethod, Entries, at_most
from vlmprune.methods.cache.pooling import pooled, pooling_options
from vlmprune.plan.options import whole_number
from vlmprune.spans import Kind


@dataclass(frozen=True, kw_only=True)
class SnapKV(CacheMethod):
    """Keep the end of the prompt, and the entries that it attends to.

    Paper: [SnapKV, arXiv:2404.14469](https://arxiv.org/abs/2404.14469).

    The answer may then take up to half of the budget, after which its oldest entries are evicted. The
    authors' code compresses only the prompt, as `decode="grow"` does.

    Args:
        window: The number of tokens at the end of the prompt that score the others and are always kept. At
            most half of the budget is used for them.
        pooling: Smooths the scores of neighbouring positions, by `"avg"` or `"max"`, or not with `"none"`.
        kernel: The width of that pooling, which must be odd.
    """

    reads_question, needs = True, ("attention",)

    window: int = 32
    pooling: str = "avg"
    kernel: int = 5

    def __post_init__(self) -> None:
        self._normalise(
            window=whole_number("window", self.window, least=1), **pooling_options(self.pooling, self.kernel)
        )
        super().__post_init__()

    def _window_for(self, budget: Any) -> Any:
        return at_most(budget // 2, self.window)

    def observation_window(self, budget: int, is_prompt: bool) -> int:
        return int(self._window_for(budget)) if is_prompt else 0

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        return pooled(mass, entries, entries.newest(self._window_for), self.pooling, self.kernel)

    def score(self, entries: Entries) -> Tensor:
        return leaving_space_for_the_answer(entries, self._window_for)


def leaving_space_for_the_answer(entries: Entries, recent: Callable[[Any], Any]) -> Tensor:
    """The entries' scores, for a method that measures attention only in prompts.

    The answer's entries have no score yet, and may take up to half of the budget. Beyond that its oldest
    entries are evicted, so that a long answer never pushes out the best of the prompt.
    """
    if not entries.may_hold_answers:
        return entries.attention.masked_fill(entries.newest(recent), math.inf)
    unscored = (entries.kinds == Kind.ANSWER) & (entries.attention == 0)
    protected = entries.newest(recent) | (unscored & entries.newest(lambda budget: budget // 2))
    return torch.where(unscored, -1.0, entries.attention).masked_fill_(protected, math.inf)
