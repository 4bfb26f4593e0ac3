"""The best plan that has been measured for a family."""

from dataclasses import dataclass

from vlmprune.methods.base import Method, option
from vlmprune.methods.tokens.divprune import DivPrune
from vlmprune.methods.vision.ink import Ink
from vlmprune.options import share

GROUP = 576  # an image of this many tokens is compared whole, as in DivPrune's published figures


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The best plan that we know for the model: ink where that has been measured, and else divprune."""

    stage, sized_by, reads_question = "auto", "effort", False

    effort: float | str = option(0.5, "about the share of the work to keep; 1.0 is the stock model")

    def __post_init__(self) -> None:
        self._normalise(effort=share("effort", self.effort))

    def choice_for(self, is_measured: bool) -> Method:
        if is_measured and self.effort != 1:
            return self.as_ink()
        return DivPrune(keep=float(self.effort), group=GROUP)

    def as_ink(self) -> Ink:
        effort = float(self.effort)
        return Ink(blank=max(0.01, round(effort**1.5, 2)), photo_tiles=round(max(0.0, 2 * effort - 1), 4))
