"""Keeping what the other tokens do not already say."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from vlmprune.errors import OptionError
from vlmprune.methods.base import option
from vlmprune.methods.tokens.base import KEEP_HELP, ImageTokens
from vlmprune.methods.tokens.greedy import Comparison, GreedyMethod, weighed
from vlmprune.methods.tokens.groups import Groups
from vlmprune.methods.tokens.lazy import BLOCK_NUMBERS, States
from vlmprune.plan.options import Amount, share

RIDGE = 0.1  # keeps the DPP kernel full rank
# Under keep="auto": what stays of a photograph and of an unseen image, and the print from which all does.
PHOTO_KEEP, UNSEEN_KEEP, ALL_AT = 0.25, 0.5, 0.5


@dataclass(frozen=True, kw_only=True)
class Novel(GreedyMethod):
    """Keep the tokens that are farthest from the typical one, and that those kept explain least."""

    reads_question, loop = False, "volume"

    keep: Amount | None = option(0.5, f"{KEEP_HELP}; or auto, for more the more print an image has")
    photo_keep: float | str | None = option(
        None, f"under keep=auto, the share that stays of an image with no print (default: {PHOTO_KEEP})"
    )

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
