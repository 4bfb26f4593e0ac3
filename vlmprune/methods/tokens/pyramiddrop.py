"""PyramidDrop (arXiv:2410.17247)."""

from dataclasses import dataclass

from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import KEEP_HELP
from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.plan.options import Amount


@dataclass(frozen=True, kw_only=True)
class PyramidDrop(ProgressiveMethod):
    """FastV's rule at three depths, each of which keeps the same share (arXiv:2410.17247)."""

    quarters = 3

    keep: Amount | None = option(0.125, KEEP_HELP)
