"""FEATHER (arXiv:2412.13180)."""

from bisect import bisect_left
from dataclasses import dataclass

from torch import Tensor

from vlmprune.methods.tokens.base import Cut, ImageTokens
from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.plan.options import Amount, amount

STRIDE, PUBLISHED_SHARE = 3, 0.3


@dataclass(frozen=True, kw_only=True)
class Feather(ProgressiveMethod):
    """Drop tokens at two depths by attention without RoPE, and keep an even grid at the first.

    Paper: [FEATHER, arXiv:2412.13180](https://arxiv.org/abs/2412.13180).

    After a quarter of the layers it keeps the best 30% of the tokens, together with those on a grid of every
    third row and column. After half of the layers it keeps 9% of what is left. It follows the paper, and has
    not been compared with the authors' code.

    Args:
        keep: The image tokens that the second cut leaves in each row. Give a fraction, a percentage or a
            count, and both cuts are scaled to match. `None` uses the paper's shares.
    """

    quarters, rotates, spared_share = 2, False, 1 / STRIDE**2

    keep: Amount | None = None

    def _checked_keep(self) -> Amount | None:
        return None if self.keep is None else amount("keep", self.keep)

    def survivors(self, available: int) -> int:
        if self.keep is None:
            return max(1, round(available * _final_share(PUBLISHED_SHARE)))
        return super().survivors(available)

    def passing(self, cut: Cut) -> int:
        last = self.survivors(cut.total)
        if self.keep is None:
            published = cut.left * PUBLISHED_SHARE**2 if cut.number else cut.total * PUBLISHED_SHARE
            return last if cut.cuts == 1 else max(1, round(published))
        if cut.is_last:
            return last
        return bisect_left(
            range(cut.total), float(last), lo=last, key=lambda n: cut.total * _final_share(n / cut.total)
        )

    def spared(self, tokens: ImageTokens, cut: Cut) -> Tensor | None:
        shows = (tokens.boxes[:, 2:] > tokens.boxes[:, :2]).all(dim=1)
        return None if cut.is_last else shows & (tokens.cells % STRIDE == 0).all(dim=1)


def _final_share(share: float) -> float:
    """What is left if the first cut keeps this share and the grid, and the second its square."""
    return (share + (1 - share) / STRIDE**2) * share**2
