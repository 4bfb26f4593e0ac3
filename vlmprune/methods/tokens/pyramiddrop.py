"""PyramidDrop (arXiv:2410.17247)."""

from dataclasses import dataclass

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import KEEP_HELP, Cut
from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.options import Amount


@dataclass(frozen=True, kw_only=True)
class PyramidDrop(ProgressiveMethod):
    """FastV's rule at three depths, each of which keeps the same share (arXiv:2410.17247)."""

    quarters = 3

    keep: Amount | None = option(0.125, KEEP_HELP)

    def passing(self, cut: Cut) -> int:
        last = self.survivors(cut.total)
        share = self.keep if isinstance(self.keep, float) else last / cut.total
        return last if cut.is_last else max(last, round(cut.total * share ** ((cut.number + 1) / cut.cuts)))
