"""FastV (arXiv:2403.06764)."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import K_HELP, KEEP_HELP, ImageTokens, TokenMethod, ignoring_hidden
from vlmprune.methods.tokens.random import Random
from vlmprune.plan.options import Amount, choice, fraction_below_one


@dataclass(frozen=True, kw_only=True)
class FastV(TokenMethod):
    """Keep the image tokens that the prompt attends to most in layer k-1 (arXiv:2403.06764)."""

    reads_question = True

    k: int = option(3, K_HELP)
    keep: Amount | None = option(None, KEEP_HELP)
    r: float | str | None = option(None, "the fraction dropped, as the paper states it; instead of keep")
    query: str = option("last", "whose attention counts: last (token), all, or text (after the last image)")

    def __post_init__(self) -> None:
        if self.r is not None and self.keep is not None:
            raise OptionError("give keep (what survives) or r (what is dropped), not both")
        if self.keep is None:
            dropped = 0.5 if self.r is None else fraction_below_one("r", self.r)
            self._normalise(keep=round(1 - dropped, 12), r=None)
        self._normalise(query=choice("query", self.query, "last", "all", "text"))
        super().__post_init__()

    def with_options(self, options: dict[str, Any]) -> Self:
        return super().with_options({"keep": None, **options} if options.get("r") is not None else options)

    def scoring_queries(self, is_image: Tensor) -> slice:
        if self.query == "all":
            return slice(None)
        after_images = int(is_image.nonzero()[-1]) + 1
        if self.query == "text" and after_images < len(is_image):
            return slice(after_images, None)
        return slice(-1, None)

    @ignoring_hidden
    def score(self, tokens: ImageTokens) -> Tensor:
        # No layer has attended at k=0, where the paper drops at random.
        return Random().score(tokens) if tokens.attention is None else tokens.attention
