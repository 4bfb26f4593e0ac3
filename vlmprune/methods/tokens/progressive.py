"""What the methods that cut at several depths share."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden
from vlmprune.plan.options import whole_number


@dataclass(frozen=True, kw_only=True)
class ProgressiveMethod(TokenMethod):
    """The base class of methods that drop tokens at several depths, by the last token's attention.

    By default there is a cut after each of the first `quarters` quarters of the layers.

    Args:
        k: The layer before which the first cut is made. `None` means after a quarter of the layers.
    """

    reads_question = True
    quarters: ClassVar[int]

    k: int | None = None  # type: ignore[assignment]

    def _checked_k(self) -> int | None:
        if self.k == 0 and not isinstance(self.k, bool):
            raise OptionError(f"{self.name} scores by attention in layer k-1, so k must be 1 or more")
        return None if self.k is None else whole_number("k", self.k, least=1)

    def cuts(self, layers: int) -> tuple[int, ...]:
        if self.k is None:
            return tuple(sorted({max(1, layers * (i + 1) // 4) for i in range(self.quarters)}))
        return tuple(sorted({self.k + max(0, layers - self.k) * i // 3 for i in range(self.quarters)}))

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        assert tokens.attention is not None
        return tokens.attention
