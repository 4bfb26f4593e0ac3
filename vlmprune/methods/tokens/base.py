"""The interface of a token method."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import ClassVar, Self, TypeVar

from torch import Tensor

from vlmprune.methods.base import Method
from vlmprune.methods.tokens.inputs import ImageTokens as ImageTokens
from vlmprune.plan.options import Amount, amount, choice, whole_number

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
    """The base class of token methods, which drop image tokens before a decoder layer.

    Text, tile markers and the prompt's last token are never dropped, and the kept tokens stay in order. A
    fractional `keep` leaves `round(N * keep)` of a row's N image tokens, and at least one. N counts all the
    images and frames of the row, including tokens that a vision method has already removed. A later turn of a
    conversation prunes only its own new images.

    To write a method, subclass this class, define `score`, and decorate it with `register_method`. Annotated
    attributes become options, and each needs a default. All requests and threads share the object, so keep no
    state on it.

    Args:
        k: The decoder layer before which tokens are dropped. Layers 0 to `k - 1` see every token.
        keep: The image tokens to keep in each row. Give a fraction, a percentage or a count.
        positions: `"original"` leaves the kept tokens their positions, and `"compact"` renumbers them.
        per: `"image"` or `"tile"` applies `keep` to each image or tile. `None` applies it to the whole row.

    Attributes:
        needs: The optional fields of `ImageTokens` that the method reads, as a set of `"encoder"`,
            `"encoder_keys"`, `"class_tokens"` and `"keys"`.
        reads_question: Set it to `False` to promise that the choice ignores the text. The method then also
            prunes training examples whose question has labels.
        revision: Stored answers are made again when this number changes, or when the file that defines the
            class does. Raise it after you edit a module that this file imports.
    """

    stage, sized_by = "tokens", "keep"
    offered = (*ENCODER_NEEDS, "keys", "attention")
    spared_share: ClassVar[float] = 0  # roughly the share of tokens that `spared` marks
    reads_attention: ClassVar[bool] = True  # whether a cut must wait for a layer that has attention
    rotates: ClassVar[bool] = True  # false for attention without RoPE, over the image tokens alone

    k: int = 0
    keep: Amount | None = 0.5
    positions: str = "original"
    per: str | None = None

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
        """Score the image tokens of one prompt. It never sees padding or an answer.

        Args:
            tokens: The prompt's N image tokens.

        Returns:
            `[N]` scores. The `tokens.count` highest are kept, and the earlier token wins a tie.
        """

    def score_rows(self, rows: Sequence[ImageTokens]) -> list[Tensor]:
        """`score` for each prompt of a batch. A method that can do them together overrides this."""
        return [self.score(copy(tokens)) for tokens in rows]  # what is read from a copy is freed with it

    def merge_dropped(self, tokens: ImageTokens, kept: Tensor) -> Tensor:
        """Override this to change the kept tokens, for example by merging the dropped ones into them.

        To merge before the projector, use `k=0` and return `tokens.project(merged_features)`. To add a new
        token, keep one that you would have dropped and overwrite it. Gradients flow through `tokens.hidden`
        and `tokens.project`, but not into the encoder through its features.

        Args:
            tokens: The same tokens that `score` got.
            kept: The indices of the kept tokens, in order.

        Returns:
            `[len(kept), width]`: the hidden states that enter layer `k`.
        """
        return tokens.hidden[kept]

    @property
    def merges(self) -> bool:
        """Whether `merge_dropped` is to be called."""
        return type(self).merge_dropped is not TokenMethod.merge_dropped

    @property
    def ignores_hidden(self) -> bool:
        """The flag is on `score` itself, so a subclass that overrides `score` does not inherit it."""
        return getattr(self.score, "ignores_hidden", False) and not self.merges

    @property
    def reads_encoder(self) -> bool:
        return any(need in self.needs for need in ENCODER_NEEDS)

    @property
    def follows_print(self) -> bool:
        """Whether each image's `keep` comes from `for_print`."""
        return False

    def for_print(self, printed: float | None) -> Self:
        """A copy with the `keep` for an image of which this share is printed text (None if unknown)."""
        return self

    def cuts(self, layers: int) -> tuple[int, ...]:
        """Override this to drop tokens at several layers. `score` is called at each of them.

        Args:
            layers: The number of decoder layers.

        Returns:
            The layers before which tokens are dropped, in rising order.
        """
        return (self.k,)

    def layer_average(self, total: int, layers: int, cuts: Sequence[int] = ()) -> float:
        """How many of a row's `total` image tokens a layer gets on average. `cuts` replaces the method's."""
        cuts, left = cuts or self.cuts(layers), float(total)
        work = left * cuts[0]
        for number, (start, end) in enumerate(pairwise([*cuts, layers])):
            cut = Cut(number, len(cuts), total, round(left))
            passing = min(left, self.passing(cut))
            left = passing + (0 if cut.is_last else self.spared_share * (left - passing))
            work += left * (end - start)
        return work / layers

    def passing(self, cut: Cut) -> int:
        """Override this to size each of several cuts.

        By default every cut keeps the same share, and the last one leaves `keep`.

        Args:
            cut: Has `number` (from 0), `total` (the row's image tokens) and `left` (those that reach it).

        Returns:
            How many tokens this cut keeps by their score.
        """
        last = self.survivors(cut.total)
        if cut.is_last:
            return last
        share = self.keep if isinstance(self.keep, float) else last / cut.total
        return max(last, round(cut.total * share ** ((cut.number + 1) / cut.cuts)))

    def checked_passing(self, cut: Cut) -> int:
        return whole_number(f"what {type(self).__name__}.passing returns", self.passing(cut), least=1)

    def spared(self, tokens: ImageTokens, cut: Cut) -> Tensor | None:
        """[N]: marks the tokens that this cut keeps in addition, whatever their score."""
        return None

    def scoring_queries(self, is_image: Tensor) -> slice:
        """Override this to average `ImageTokens.attention` over other queries than the last token.

        Args:
            is_image: For each token of the prompt, whether it is an image token.

        Returns:
            The slice of the prompt whose attention counts.
        """
        return slice(-1, None)

    def survivors(self, available: int) -> int:
        keep = amount("keep", self.keep)
        return min(available, keep if isinstance(keep, int) else max(1, round(available * keep)))
