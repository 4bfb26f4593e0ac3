"""PyramidDrop (arXiv:2410.17247)."""

from dataclasses import dataclass

from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.plan.options import Amount


@dataclass(frozen=True, kw_only=True)
class PyramidDrop(ProgressiveMethod):
    """Drop tokens by FastV's rule at three depths, keeping the same share each time.

    Paper: [PyramidDrop, arXiv:2410.17247](https://arxiv.org/abs/2410.17247).

    The cuts come after a quarter, a half and three quarters of the layers, and `keep` is what the last one
    leaves. The authors' code renumbers positions, as `positions="compact"` does.
    """

    quarters = 3

    keep: Amount | None = 0.125
