"""The best plan that we know for a family."""

from dataclasses import dataclass

from vlmprune.errors import OptionError
from vlmprune.methods.base import Method, option
from vlmprune.methods.tokens.base import TokenMethod
from vlmprune.methods.tokens.divprune import DivPrune
from vlmprune.methods.tokens.novel import Novel
from vlmprune.methods.vision.ink import Ink
from vlmprune.methods.vision.pixelprune import PixelPrune
from vlmprune.plan.options import share

GROUP = 576  # an image of this many tokens is compared whole, as in DivPrune's published figures
NOVEL_GROUP = 144  # a step of its loop is ten kernels where there is no Triton, and a group takes this many
PLANS = ("tokens", "pixelprune+tokens", "ink")
UNMEASURED = "auto chose this plan for the model's family, and we have not measured it on this checkpoint"


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """The best plan that we know for the model: ink, or novel sized by the print, after any pixelprune."""

    stage, sized_by, reads_question = "auto", "effort", False

    effort: float | str = option(0.5, "about the share of the work to keep; 1.0 is the stock model")

    def __post_init__(self) -> None:
        self._normalise(effort=share("effort", self.effort))

    def methods_for(
        self, plan: str, is_measured: bool, k: int, is_fixed: bool, may_retile: bool = False
    ) -> list[Method]:
        """From a family's `auto_plan`. Tokens are cut before layer `k`, to a share that may be fixed."""
        if self.effort == 1:  # the stock model, on any family
            return [DivPrune(keep=1.0, group=GROUP)]
        if is_measured:
            return [self.as_ink(may_retile)]
        if plan not in PLANS:
            raise OptionError(f"a family's auto_plan must be one of {', '.join(PLANS)}, not {plan!r}")
        last = self.as_ink(may_retile) if plan == "ink" else self._cut(k, is_fixed)
        # The mark is on the method, since front ends pass a fitted plan on as its methods.
        last._normalise(caveat=UNMEASURED)
        # `keep` counts from all image tokens, so the cut takes only what pixelprune leaves above it.
        return [PixelPrune(), last] if plan.startswith("pixelprune") else [last]

    def choice_for(self, is_measured: bool) -> Method:
        return self.methods_for(PLANS[0], is_measured, 0, False)[0]

    def _cut(self, k: int, is_fixed: bool) -> TokenMethod:
        if is_fixed:
            return DivPrune(k=k, keep=float(self.effort), group=GROUP)
        return Novel(
            k=k, keep="auto", photo_keep=max(0.01, round(float(self.effort) ** 2, 4)), group=NOVEL_GROUP
        )

    def as_ink(self, may_retile: bool = False) -> Ink:
        """Choosing the resolution costs some score, so it begins below the default effort."""
        effort = float(self.effort)
        return Ink(
            blank=max(0.01, round(effort**1.5, 2)),
            photo_tiles=round(max(0.0, 2 * effort - 1), 4),
            resolution="auto" if may_retile and effort < 0.5 else None,
        )


def late_cut(layers: int) -> int:
    """With no encoder, tokens are little more than pixels until the decoder has worked on them."""
    return min(max(1, layers // 4), layers - 1)
