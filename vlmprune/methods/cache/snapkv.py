"""SnapKV (arXiv:2404.14469)."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from vlmprune.methods.base import option
from vlmprune.methods.cache.base import CacheMethod, Entries, at_most
from vlmprune.methods.cache.pooling import KERNEL_HELP, POOLING_HELP, pooled, pooling_options
from vlmprune.plan.options import whole_number
from vlmprune.spans import Kind


@dataclass(frozen=True, kw_only=True)
class SnapKV(CacheMethod):
    """Keep the end of the prompt and the entries that it attends to (arXiv:2404.14469)."""

    reads_question, needs = True, ("attention",)

    window: int = option(
        32, "the prompt's last tokens, which score the rest and stay; at most half the budget"
    )
    pooling: str = option("avg", POOLING_HELP)
    kernel: int = option(5, KERNEL_HELP)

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
    """Priorities, for a method that scores prompts only.

    Under a bound the answer, which no prompt has scored yet, may take up to half the budget. Past that it
    slides, so the best of the prompt is never flushed.
    """
    if not entries.may_hold_answers:
        return entries.attention.masked_fill(entries.newest(recent), math.inf)
    unscored = (entries.kinds == Kind.ANSWER) & (entries.attention == 0)
    protected = entries.newest(recent) | (unscored & entries.newest(lambda budget: budget // 2))
    return torch.where(unscored, -1.0, entries.attention).masked_fill_(protected, math.inf)
