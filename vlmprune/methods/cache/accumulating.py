"""What H2O and LOOK-M share: a recent window, and scores that sum all the attention received."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.cache.base import CacheMethod
from vlmprune.plan.options import Amount, amount


@dataclass(frozen=True, kw_only=True)
class AccumulatingMethod(CacheMethod):
    """The base class of methods that keep the newest entries, and score the others by summed attention.

    Args:
        recent: The newest entries, which are always kept. Give a count, or a fraction of the budget.
    """

    needs = ("attention",)

    recent: Amount = 0.5

    def __post_init__(self) -> None:
        self._normalise(recent=amount("recent", self.recent, allow_zero=True))
        if self.recent == 1.0:
            raise OptionError("recent=1.0 leaves no entry to choose by score: use the window method for that")
        super().__post_init__()

    def recent_entries(self, budget: Any) -> Any:
        if isinstance(self.recent, int):
            return self.recent
        if isinstance(budget, Tensor):  # in fixed point, as float32 is too coarse and MPS has no float64
            return (budget * round(float(self.recent) * 2**40) + 2**20) // 2**40
        return int(float(self.recent) * budget + 1e-9)  # 0.29 of 100 is 29, not 28.999...

    def fixed_parts(self) -> tuple[int, str]:
        if isinstance(self.recent, int) and self.recent:
            return self.recent, f"recent={self.recent}"
        return super().fixed_parts()
