"""FastV (arXiv:2403.06764)."""

from dataclasses import dataclass
from typing import Any, Self

from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod, ignoring_hidden
from vlmprune.methods.tokens.random import Random
from vlmprune.plan.options import Amount, choice, fraction_below_one


@dataclass(frozen=True, kw_only=True)
class FastV(TokenMethod):
    """Keep the image tokens that the prompt attends to most in the layer before the cut.

    Paper: [FastV, arXiv:2403.06764](https://arxiv.org/abs/2403.06764).

    Attention is read in layer `k - 1`, and averaged over heads. At `k=0` no layer has run yet, so the choice
    is random, as in the paper. The authors' code reads the last token's attention, although the paper
    describes all queries; `query` offers both.

    Args:
        keep: The image tokens to keep in each row. Give a fraction, a percentage or a count. It is 0.5 if
            neither this nor `r` is given.
        r: The fraction to drop, which is how the paper states it. Give it instead of `keep`.
        query: Whose attention counts. `"last"` is the prompt's last token, `"all"` is every token, and
            `"text"` is the text after the last image.

    Example:
        ```python
        prune(model, "fastv", k=2, r=0.75)
        ```
    """

    reads_question = True

    k: int = 3
    keep: Amount | None = None
    r: float | str | None = None
    query: str = "last"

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
