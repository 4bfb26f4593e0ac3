"""The interface of a token method."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from torch import Tensor

from vlmprune.methods.base import Method, option
from vlmprune.options import Amount, amount, choice, whole_number

KEEP_HELP = "image tokens that survive in each row: a fraction, a percentage or a count"
K_HELP = "layers 0..k-1 see every token"


@dataclass(frozen=True)
class ImageTokens:
    """The N image tokens of one prompt, in order, as they arrive at layer k. All on one device."""

    hidden: Tensor
    """[N, width] in float32."""
    attention: Tensor | None
    """[N]: what the prompt's last token gave each in layer k-1, averaged over heads. None when k is 0."""
    image: Tensor
    """[N]: which of the prompt's pictures each belongs to, from 0."""
    thumbnail: Tensor
    """[N]: true for the tokens of a tiled picture's small overview."""
    cells: Tensor
    """[N, 2]: row and column in the picture's grid of tokens. A thumbnail has a grid of its own."""
    boxes: Tensor
    """[N, 4]: left, top, right and bottom, as fractions of the encoder's view of the picture."""
    previous: Tensor
    """[N]: the token at the same place in the frame before, or -1 if there is none."""

    def __len__(self) -> int:
        return len(self.hidden)


Score = TypeVar("Score", bound=Callable[..., Tensor])


def ignoring_hidden(score: Score) -> Score:
    """Promise that a `score` never reads `hidden`, which lets layer k-1 skip the dropped tokens."""
    vars(score)["ignores_hidden"] = True
    return score


@dataclass(frozen=True, kw_only=True)
class TokenMethod(Method, ABC):
    """Drops image tokens before layer `k`. A subclass supplies `score`."""

    stage = "tokens"

    k: int = option(0, K_HELP)
    keep: Amount | None = option(0.5, KEEP_HELP)
    positions: str = option("original", "original, or compact to renumber the survivors")

    def __post_init__(self) -> None:
        self._normalise(
            k=whole_number("k", self.k),
            keep=amount("keep", self.keep),
            positions=choice("positions", self.positions, "original", "compact"),
        )

    @abstractmethod
    def score(self, tokens: ImageTokens) -> Tensor:
        """[N] scores. The highest survive; of equals, the earlier."""

    @property
    def ignores_hidden(self) -> bool:
        """Marked on `score` itself, so that a subclass with its own does not inherit the promise."""
        return getattr(self.score, "ignores_hidden", False)

    def scoring_queries(self, is_image: Tensor) -> slice:
        """Which of a prompt's tokens `ImageTokens.attention` is averaged over."""
        return slice(-1, None)

    def survivors(self, available: int) -> int:
        keep = amount("keep", self.keep)
        return min(available, keep if isinstance(keep, int) else max(1, round(available * keep)))
