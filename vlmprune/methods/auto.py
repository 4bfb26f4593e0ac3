"""The best plan that we know for a family."""

from dataclasses import dataclass

from vlmprune.errors import OptionError
from vlmprune.methods.base import Method, option
from vlmprune.methods.tokens.divprune import DivPrune
from vlmprune.methods.vision.ink import Ink
from vlmprune.methods.vision.pixelprune import PixelPrune
from vlmprune.options import share

GROUP = 576  # an image of this many tokens is compared whole, as in DivPrune's published figures
UNMEASURED = "auto chose this plan from published results, and we have not measured it on this family"


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The best plan that we know for the model: ink, or divprune, which pixelprune may precede."""

    stage, sized_by, reads_question = "auto", "effort", False

    effort: float | str = option(0.5, "about the share of the work to keep; 1.0 is the stock model")

    def __post_init__(self) -> None:
        self._normalise(effort=share("effort", self.effort))

    def methods_for(self, plan: str, is_measured: bool, k: int) -> list[Method]:
        """From a family's `auto_plan`. Tokens are cut before layer `k`."""
        if is_measured or self.effort == 1:  # divprune with keep=1.0 is the stock model on any family
            return [self.choice_for(is_measured)]
        divprune = self.choice_for(is_measured).with_options({"k": k})
        plans: dict[str, list[Method]] = {
            "divprune": [divprune],
            # `keep` counts from all image tokens, so divprune takes only what pixelprune leaves above it.
            "pixelprune+divprune": [PixelPrune(), divprune],
            "ink": [self.as_ink()],
        }
        if plan not in plans:
            raise OptionError(f"a family's auto_plan must be one of {', '.join(plans)}, not {plan!r}")
        # The mark is on the method, since front ends pass a fitted plan on as its methods.
        plans[plan][-1]._normalise(caveat=UNMEASURED)
        return plans[plan]

    def choice_for(self, is_measured: bool) -> Method:
        if is_measured and self.effort != 1:
            return self.as_ink()
        return DivPrune(keep=float(self.effort), group=GROUP)

    def as_ink(self) -> Ink:
        effort = float(self.effort)
        return Ink(blank=max(0.01, round(effort**1.5, 2)), photo_tiles=round(max(0.0, 2 * effort - 1), 4))


def late_cut(layers: int) -> int:
    """With no encoder, tokens are little more than pixels until the decoder has worked on them."""
    return min(max(1, layers // 4), layers - 1)
