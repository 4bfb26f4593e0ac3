"""The interface of a token method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self, TypeVar

from torch import Tensor

from vlmprune.methods.base import Method, option
from vlmprune.methods.tokens.inputs import ImageTokens as ImageTokens
from vlmprune.plan.options import Amount, amount, choice, whole_number

KEEP_HELP = "image tokens that survive in each row: a fraction, a percentage or a count"
K_HELP = "layers 0..k-1 see every token"
ENCODER_NEEDS = ("encoder", "encoder_keys", "class_tokens")


@dataclass(frozen=True)
class Cut:
    """One of a method's cuts, in one row."""

    number: int
    cuts: int
    total: int  # the row's image tokens
    left: int  # those that reach this cut

    @property
    def is_last(self) -> bool:
        return self.number == self.cuts - 1


Score = TypeVar("Score", bound=Callable[..., Tensor])


def ignoring_hidden(score: Score) -> Score:
    """Promise that a `score` never reads `hidden`, which lets layer k-1 skip the dropped tokens."""
    vars(score)["ignores_hidden"] = True
    return score


@dataclass(frozen=True, kw_only=True)
class TokenMethod(Method, ABC):
    """Drops image tokens before layer `k`. A subclass supplies `score`."""

    stage, sized_by = "tokens", "keep"
    offered = (*ENCODER_NEEDS, "keys", "attention")
    spared_share: ClassVar[float] = 0  # about how many `spared` marks
    reads_attention: ClassVar[bool] = True  # whether a cut must wait for a layer that has attention
    rotates: ClassVar[bool] = True  # false for attention without RoPE, over the image tokens alone

    k: int = option(0, K_HELP)
    keep: Amount | None = option(0.5, KEEP_HELP)
    positions: str = option("original", "original, or compact to renumber the survivors")
    per: str | None = option(None, "image or tile, to choose within each, with keep for each")

    def __post_init__(self) -> None:
        self._normalise(
            k=self._checked_k(),
            keep=self._checked_keep(),
            positions=choice("positions", self.positions, "original", "compact"),
            per=None if self.per is None else choice("per", self.per, "image", "tile"),
        )

    def _checked_k(self) -> int | None:
        return whole_number("k", self.k)

    def _checked_keep(self) -> Amount | None:
        return amount("keep", self.keep)

    @abstractmethod
    def score(self, tokens: ImageTokens) -> Tensor:
        """[N] scores. The highest survive; of equals, the earlier."""

    def score_rows(self, rows: Sequence[ImageTokens]) -> list[Tensor]:
        """`score` for each prompt of a batch. A method that can do them together overrides this."""
        return [self.score(copy(tokens)) for tokens in rows]  # what is read from a copy is freed with it

    def merge_dropped(self, tokens: ImageTokens, kept: Tensor) -> Tensor:
        """[len(kept), width]: what the survivors, whose indices are `kept`, carry into layer k."""
        return tokens.hidden[kept]

    @property
    def merges(self) -> bool:
        """Whether `merge_dropped` is to be called."""
        return type(self).merge_dropped is not TokenMethod.merge_dropped

    @property
    def ignores_hidden(self) -> bool:
        """Marked on `score` itself, so that a subclass with its own does not inherit the promise."""
        return getattr(self.score, "ignores_hidden", False) and not self.merges

    @property
    def reads_encoder(self) -> bool:
        return any(need in self.needs for need in ENCODER_NEEDS)

    @property
    def follows_print(self) -> bool:
        """Whether each image's `keep` comes from `for_print`."""
        return False

    def for_print(self, printed: float | None) -> Self:
        """With the `keep` for an image of which this share is print; None if its pixels are not there."""
        return self

    def cuts(self, layers: int) -> tuple[int, ...]:
        """The layers before which tokens go."""
        return (self.k,)

    def layer_average(self, total: int, layers: int, cuts: Sequence[int] = ()) -> float:
        """The image tokens that a layer gets, on average, of a row's `total`; with other `cuts`, if given."""
        cuts, left = cuts or self.cuts(layers), float(total)
        work = left * cuts[0]
        for number, (start, end) in enumerate(pairwise([*cuts, layers])):
            cut = Cut(number, len(cuts), total, round(left))
            passing = min(left, self.passing(cut))
            left = passing + (0 if cut.is_last else self.spared_share * (left - passing))
            work += left * (end - start)
        return work / layers

    def passing(self, cut: Cut) -> int:
        """How many pass this cut by their score. Each of several cuts keeps the same share."""
        last = self.survivors(cut.total)
        if cut.is_last:
            return last
        share = self.keep if isinstance(self.keep, float) else last / cut.total
        return max(last, round(cut.total * share ** ((cut.number + 1) / cut.cuts)))

    def checked_passing(self, cut: Cut) -> int:
        return whole_number(f"what {type(self).__name__}.passing returns", self.passing(cut), least=1)

    def spared(self, tokens: ImageTokens, cut: Cut) -> Tensor | None:
        """[N]: those that pass as well, whatever their score."""
        return None

    def scoring_queries(self, is_image: Tensor) -> slice:
        """Which of a prompt's tokens `ImageTokens.attention` is averaged over."""
        return slice(-1, None)

    def survivors(self, available: int) -> int:
        keep = amount("keep", self.keep)
        return min(available, keep if isinstance(keep, int) else max(1, round(available * keep)))
