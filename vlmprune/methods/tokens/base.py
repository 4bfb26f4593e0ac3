"""The interface of a token method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, ClassVar, TypeVar

import torch
from torch import Tensor

from vlmprune.methods.base import Method, option
from vlmprune.methods.tokens.lazy import States
from vlmprune.options import Amount, amount, choice, whole_number

KEEP_HELP = "image tokens that survive in each row: a fraction, a percentage or a count"
K_HELP = "layers 0..k-1 see every token"


@dataclass(frozen=True)
class ImageTokens:
    """The N image tokens of one prompt, in order, as they arrive at layer k. All on one device."""

    hidden: Tensor
    """[N, width] in float32."""
    attention: Tensor | None
    """[N]: what the prompt's last token gave each in layer k-1 (or the nearest with attention), averaged over
    heads. None when k is 0."""
    image: Tensor
    """[N]: which of the prompt's images each belongs to, from 0."""
    thumbnail: Tensor
    """[N]: true for the tokens of a tiled image's small overview."""
    cells: Tensor
    """[N, 2]: row and column in the image's grid of tokens. A thumbnail has a grid of its own."""
    boxes: Tensor
    """[N, 4]: left, top, right and bottom, as fractions of the encoder's view of the image."""
    previous: Tensor
    """[N]: the token at the same place in the frame before, or -1 if there is none."""
    count: int
    """How many will survive, for a method that chooses one at a time."""
    question: Tensor
    """[T, width] in float32: the input embeddings of the text after the last image, or else of all text."""
    _features: Tensor | None = None  # [N, any width] before the projector, where `reads_encoder`
    _saliency: Tensor | None = None  # [N]: attention received in the encoder, likewise
    _has_previous: bool | None = None  # whether any token has one, if the host knows

    if not TYPE_CHECKING:  # or any misspelt field would pass for one

        def __getattribute__(self, name: str) -> object:
            """A field that was given as `later` is made when it is first read."""
            value, fields = object.__getattribute__(self, name), object.__getattribute__(self, "__dict__")
            if name in fields and callable(value):
                value = fields[name] = value()
            return value

    @property
    def states(self) -> States:
        """`hidden` with no copy made, for a method that reads it a part at a time."""
        if isinstance(given := vars(self)["hidden"], States):
            return given
        return States(self.hidden, torch.arange(len(self.hidden), device=self.hidden.device))

    def __len__(self) -> int:
        given = vars(self)["hidden"]
        return len(given.places if isinstance(given, States) else self.hidden)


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
    spared_share: ClassVar[float] = 0  # about how many `spared` marks
    reads_attention: ClassVar[bool] = True  # whether a cut must wait for a layer that has attention
    rotates: ClassVar[bool] = True  # false for attention without RoPE, over the image tokens alone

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

    def score_rows(self, rows: Sequence[ImageTokens]) -> list[Tensor]:
        """`score` for each prompt of a batch. A method that can do them together overrides this."""
        return [self.score(copy(tokens)) for tokens in rows]  # what is read from a copy is freed with it

    @property
    def ignores_hidden(self) -> bool:
        """Marked on `score` itself, so that a subclass with its own does not inherit the promise."""
        return getattr(self.score, "ignores_hidden", False)

    @property
    def reads_encoder(self) -> bool:
        return False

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
        """How many pass this cut by their score."""
        return self.survivors(cut.total)

    def spared(self, tokens: ImageTokens, cut: Cut) -> Tensor | None:
        """[N]: those that pass as well, whatever their score."""
        return None

    def scoring_queries(self, is_image: Tensor) -> slice:
        """Which of a prompt's tokens `ImageTokens.attention` is averaged over."""
        return slice(-1, None)

    def survivors(self, available: int) -> int:
        keep = amount("keep", self.keep)
        return min(available, keep if isinstance(keep, int) else max(1, round(available * keep)))
