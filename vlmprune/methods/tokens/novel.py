"""Our own token method, which keeps the tokens that add most to those already kept."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.tokens.base import ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, weighed
from vlmprune.methods.tokens.groups import Groups
from vlmprune.methods.tokens.lazy import BLOCK_NUMBERS, States
from vlmprune.plan.options import Amount, share

RIDGE = 0.1  # keeps the DPP kernel full rank
# For keep="auto": the share kept of a photograph, the share kept when there are no pixels to look at, and
# the share of printed text above which every token is kept.
PHOTO_KEEP, UNSEEN_KEEP, ALL_AT = 0.25, 0.5, 0.5


@dataclass(frozen=True, kw_only=True)
class Novel(GreedyMethod):
    """Keep the tokens that differ most from the typical token and from one another.

    It subtracts the median token, and then greedily maximises the determinant of the kept tokens' Gram
    matrix, with 10% added to the diagonal. The background is therefore dropped first. With `group`, the
    median is still that of the whole row. It ignores the question. This method is our own.

    With `keep="auto"`, each image gets its own count. A photograph keeps `photo_keep` of its tokens. An image
    with printed text keeps more, and keeps all of them once half of it is text, so a full page saves nothing.
    Text is measured on a copy that is 384 pixels square, as the share of 12-pixel cells that hold strokes on
    a plain background. If the call has no pixels, or the model has no encoder, half of the tokens are kept
    (or `photo_keep`, if that is more), and the report says so.

    Args:
        keep: The image tokens to keep in each row. Give a fraction, a percentage, a count, or `"auto"` to
            keep more of an image that has more printed text.
        photo_keep: With `keep="auto"`, the share to keep of an image that has no text. `None` means 0.25.

    Example:
        ```python
        prune(model, "novel", keep="auto")
        ```
    """

    reads_question, loop = False, "volume"

    keep: Amount | None = 0.5
    photo_keep: float | str | None = None

    def __post_init__(self) -> None:
        if self.photo_keep is not None:
            if not self.follows_print:
                raise OptionError(f'photo_keep is for keep="auto", and keep is {self.keep!r}')
            self._normalise(photo_keep=share("photo_keep", self.photo_keep))
        super().__post_init__()

    @property
    def follows_print(self) -> bool:
        return isinstance(self.keep, str) and self.keep == "auto"

    def _checked_keep(self) -> Amount | None:
        return self.keep if self.follows_print else super()._checked_keep()

    def for_print(self, printed: float | None) -> Self:
        if not self.follows_print:
            return self
        least = float(self.photo_keep or PHOTO_KEEP)
        keep = max(least, UNSEEN_KEEP) if printed is None else least + (1 - least) * min(1, printed / ALL_AT)
        return self.with_options({"keep": min(1.0, keep), "photo_keep": None})

    def compare(self, tokens: ImageTokens) -> Comparison:
        states = tokens.states
        background = _median(states)
        lengths = torch.cat([(block - background).norm(dim=1) for block in states.blocks()])
        lengths /= lengths.max().clamp(min=1e-30)

        def pairs(groups: Groups) -> Tensor:
            kernel = weighed(states.at(groups.of(states.places)).sub_(background), lengths, groups)
            kernel.diagonal(dim1=1, dim2=2).mul_(1 + RIDGE)
            return kernel

        return Comparison(pairs)


def _median(states: States) -> Tensor:
    """A bounded number of columns at a time, so that a long video is never copied whole."""
    columns = states.source.split(max(1, BLOCK_NUMBERS // len(states.places)), dim=1)
    return torch.cat([States(x, states.places)().median(dim=0).values for x in columns])
