"""The best plan that we know for a family."""

from dataclasses import dataclass

from vlmprune.errors import OptionError
from vlmprune.methods.base import Method
from vlmprune.methods.tokens.base import TokenMethod
from vlmprune.methods.tokens.divprune import DivPrune
from vlmprune.methods.tokens.novel import Novel
from vlmprune.methods.vision.ink import Ink
from vlmprune.methods.vision.pixelprune import PixelPrune
from vlmprune.plan.options import share

GROUP = 576  # an image of this many tokens is compared whole, as in DivPrune's published figures
NOVEL_GROUP = 144  # small, because without Triton each token of a group can cost ten kernel launches
PLANS = ("tokens", "pixelprune+tokens", "ink")
UNMEASURED = "auto chose this plan for the model's family, and we have not measured it on this checkpoint"


@dataclass(frozen=True, kw_only=True)
class Auto(Method):
    """Use the best plan that we know for the model's family.

    The reference of models says which of these plans each family gets:

    - `ink` is for page readers, which need all of the text, and for small models whose encoder does nearly
      all of the work.
    - `pixelprune+novel` is for the encoder on which PixelPrune was published. `pixelprune` handles pages, and
      `novel` handles photographs.
    - `divprune`, after a quarter of the layers, is for models with no encoder, whose tokens start as little
      more than pixels.
    - `novel` is for all others, because a fixed share is too small for a page and too large for a photograph.

    The options of those methods follow from `effort`:

    - `ink` gets `blank = effort ** 1.5` and `photo_tiles = max(0, 2 * effort - 1)`. On one checkpoint, an
      effort below 0.5 also sets `resolution="auto"`.
    - `novel` gets `keep="auto"`, `photo_keep = effort ** 2` and `group=144`. After `pixelprune`, it acts only
      if more tokens are left than it would keep.
    - `divprune` gets `keep = effort` and `group=576`. Under vLLM it replaces `novel`, and the resolution is
      never changed, because vLLM must know an image's token count from its size alone.

    **We have measured `auto` only on two small checkpoints**, which the reference of models names. On any
    other checkpoint, the report has a note that says so. Those two are recognised by their configs, so a
    local copy or a fine-tune is treated like the original.

    The report names the plan that was chosen. The choice may change between releases, so name that plan
    yourself to pin it. `auto` can be combined only with a cache method.

    Args:
        effort: Roughly the share of the work to keep. A lower value prunes more, and 1.0 is the stock model.

    Example:
        ```python
        prune(model, "auto", effort=0.3)
        ```
    """

    stage, sized_by, reads_question = "auto", "effort", False

    effort: float | str = 0.5

    def __post_init__(self) -> None:
        self._normalise(effort=share("effort", self.effort))

    def methods_for(
        self, plan: str, is_measured: bool, k: int, is_fixed: bool, may_retile: bool = False
    ) -> list[Method]:
        """The methods for a family's `auto_plan`.

        Tokens are dropped before layer `k`. With `is_fixed`, their number must not depend on the pixels.
        """
        if self.effort == 1:  # the stock model, on any family
            return [DivPrune(keep=1.0, group=GROUP)]
        if is_measured:
            return [self.as_ink(may_retile)]
        if plan not in PLANS:
            raise OptionError(f"a family's auto_plan must be one of {', '.join(PLANS)}, not {plan!r}")
        last = self.as_ink(may_retile) if plan == "ink" else self._cut(k, is_fixed)
        # The note is stored on the method, because front ends rebuild a plan from its methods.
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
        """`ink` at this effort. A lower resolution costs accuracy, so it starts below the default effort."""
        effort = float(self.effort)
        return Ink(
            blank=max(0.01, round(effort**1.5, 2)),
            photo_tiles=round(max(0.0, 2 * effort - 1), 4),
            resolution="auto" if may_retile and effort < 0.5 else None,
        )


def late_cut(layers: int) -> int:
    """With no encoder, tokens are little more than pixels until the decoder has worked on them."""
    return min(max(1, layers // 4), layers - 1)
