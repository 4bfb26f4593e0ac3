"""The interface of a cache method, and the arithmetic of budgets."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.errors import OptionError
from vlmprune.methods.base import Method
from vlmprune.plan.options import Amount, amount, choice
from vlmprune.spans import Kind

BUDGET_FLOOR = 32
ALL_QUERIES = sys.maxsize
# The centre and width of the layers where answers were measured to attend to the image, as shares of depth.
MIDDLE, MIDDLE_WIDTH = 0.62, 0.13
LEAST_IN_A_LAYER = 16


@dataclass
class Entries:
    """The entries of a cache layer, in any order, as `CacheMethod.score` gets them.

    Tensors are `[batch, kv_heads, slots]` unless stated otherwise. While decoding, several layers may be
    scored together as extra rows of the batch, so a method must never mix rows.

    Attributes:
        keys: `[batch, kv_heads, slots, head_dim]`, after RoPE and in the model's dtype. While decoding,
            reading them copies the cache.
        values: The values, in the same form as `keys`.
        positions: Each entry's position among its row's tokens, counting dropped ones, or -1 for padding.
        is_image: Whether the entry holds an image token.
        attention: All the attention that the entry has received, averaged over the query heads of its KV
            head. Needs `"attention"`.
    """

    index: Tensor  # counts the tokens that reached this layer, from 0; -1 for padding
    kinds: Tensor
    scores: Tensor | None
    tokens_seen: Tensor  # [batch, 1, 1]: how many tokens have reached this layer
    budgets: Sequence[int] | Tensor  # by row; a [batch, 1, 1] tensor while decoding, unless all are equal
    shared: dict[str, Tensor]  # the method's own, carried from layer to layer within one forward
    in_order: bool = False  # whether the slots are known to be sorted by `index`
    most_seen: int | None = None  # in prefill, the largest of `tokens_seen`, without a wait for the device
    may_hold_answers: bool = True
    layer: int | None = None  # in prefill: which of the layers with keys this is, from 0
    values_are_normalised: bool = False  # in prefill: whether their lengths differ only by rounding
    read: Callable[[str], Tensor] | None = None  # gathers the keys, values or positions, if they are wanted
    # Where the newest entries start, by their counts. Layers that have seen the same tokens share it.
    starts: dict[tuple[int, ...], Tensor] = field(default_factory=dict, repr=False)
    _known: dict[str, Tensor] = field(default_factory=dict, repr=False)

    @property
    def keys(self) -> Tensor:
        return self._read("keys")

    @property
    def values(self) -> Tensor:
        return self._read("values")

    @property
    def positions(self) -> Tensor:
        return self._read("positions")

    @property
    def is_image(self) -> Tensor:
        return (self.kinds == Kind.IMAGE) & (self.index >= 0)

    @property
    def attention(self) -> Tensor:
        if self.scores is None:
            raise OptionError(
                "entries.attention was read, and is not there: add 'attention' to the method's needs"
            )
        return self.scores

    def _read(self, name: str) -> Tensor:
        assert self.read is not None
        if name not in self._known:
            self._known[name] = self.read(name)
        return self._known[name]

    def newest(self, count_for: Callable[[Any], Any]) -> Tensor:
        """Mark the newest entries of each row.

        Args:
            count_for: Gives their number from the row's budget, as in `lambda budget: budget // 4`. It must
                accept both an int and a tensor.

        Returns:
            A boolean mask of shape `[batch, kv_heads, slots]`.
        """
        if isinstance(self.budgets, Tensor):
            return self.index >= (self.tokens_seen - count_for(self.budgets)).clamp_(min=0)
        counts = tuple(map(count_for, self.budgets))
        if counts not in self.starts:
            count: Any = counts[0]
            if min(counts) < max(counts):
                count = upload(torch.tensor(counts, dtype=self.index.dtype), self.index.device)
                count = count[:, None, None]
            self.starts[counts] = (self.tokens_seen - count).clamp_(min=0)
        return self.index >= self.starts[counts]


def at_most(count: Any, limit: int) -> Any:
    """`min`, for an int or a tensor."""
    return count.clamp(max=limit) if isinstance(count, Tensor) else min(count, limit)


@dataclass(frozen=True, kw_only=True)
class CacheMethod(Method, ABC):
    """The base class of cache methods that evict entries, to hold each layer's KV cache to a budget.

    The budget counts text, image and generated tokens together, but not padding. A fraction refers to the
    row's first prompt. It is rounded down, and raised to at least 32 entries; if a later turn is much longer
    than that prompt, a warning names a count to use instead. A count is met exactly, and `1.0` sets no bound.

    A call attends to the stored entries and to its own tokens, and each layer then evicts, so the budget
    holds after every call. With grouped-query attention, the query heads' scores are averaged, and each KV
    head makes one choice. A cache that may grow reserves about 6% more slots at a time, and reports count
    those.

    The `"pyramid"` schedule ([arXiv:2406.02069](https://arxiv.org/abs/2406.02069)) falls from 1.5 times the
    budget in the first layer to 0.5 times in the last. The `"middle"` schedule gives most to the layers
    around 62% of the depth, where the model that we measured reads the image. Under both, `budget` is the
    mean over layers.

    To write a method, subclass this class, define `score`, and decorate it with `register_method`. Options
    and `revision` work as they do for a `TokenMethod`.

    Args:
        budget: The entries that each layer and KV head may hold, including text. Give a count, or a fraction
            or percentage of the first prompt.
        decode: `"bounded"` also evicts while decoding. `"grow"` compresses only the prompts.
        schedule: How the layers share the total. `"flat"` gives each the same, `"pyramid"` gives most to the
            first layers, and `"middle"` to those just past the middle.

    Attributes:
        needs: Set it to `{"attention"}` if the method reads `Entries.attention`.
    """

    stage, sized_by = "cache", "budget"
    offered = ("attention", "keys", "values")

    budget: Amount = 0.2
    decode: str = "bounded"
    schedule: str = "flat"

    def __post_init__(self) -> None:
        self._normalise(
            budget=amount("budget", self.budget),
            decode=choice("decode", self.decode, "bounded", "grow"),
            schedule=choice("schedule", self.schedule, "flat", "pyramid", "middle"),
        )
        if isinstance(self.budget, int):
            self._check_capacity(self.budget)

    @abstractmethod
    def score(self, entries: Entries) -> Tensor:
        """Score a layer's entries, after a prompt and at each decoding step once the cache is full.

        Args:
            entries: The entries, in any order. Padding is ignored, whatever its score.

        Returns:
            `[batch, kv_heads, slots]` scores. The lowest are evicted, and the later entry loses a tie.
        """

    @property
    def scored(self) -> bool:
        """Whether each entry carries the attention that it has received."""
        return "attention" in self.needs

    def observation_window(self, budget: int, is_prompt: bool) -> int:
        """Override this to count the attention of only the last queries of a call.

        Args:
            budget: The row's budget, as a number of entries.
            is_prompt: Whether the call runs a prompt, as opposed to a decoding step.

        Returns:
            How many of the last queries make up the `mass` that `rescore` gets. The default is all.
        """
        return ALL_QUERIES

    def query_weights(self, from_end: Tensor) -> Tensor | float:
        """The weight of each query in the observation window. `from_end` is 1 for the last query."""
        return 1.0

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        """Override this to accumulate attention in another way than by summing it.

        Args:
            entries: The layer's entries.
            mass: `[batch, kv_heads, slots]`, the attention that they received in this call.

        Returns:
            The new value of `entries.attention`.
        """
        return entries.attention + mass

    @property
    def merges(self) -> bool:
        """Whether `merge_evicted` is to be called."""
        return False

    def merge_evicted(
        self,
        keys: Tensor,
        values: Tensor,
        kept: Tensor,
        evicted: Tensor,
        kinds: Tensor,
        absent: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """New keys and values for the `kept` slots, of which the `absent` are padding.

        `kinds` are the evicted slots'. Those that must be merged into nothing are given as text.
        """
        raise NotImplementedError

    def fixed_parts(self) -> tuple[int, str]:
        """The entries that the method always holds, and the option that says so."""
        return 1, "the newest entry"

    def text_capacity(self, budget: int) -> tuple[int, int] | None:
        """If the method protects text: the newest entries that it keeps, and its places for older text."""
        return None

    @property
    def renumbers(self) -> bool:
        """Whether entries take their place in the cache as position. All heads must then keep the same."""
        return False

    @property
    def unbounded(self) -> bool:
        return self.budget == 1.0

    def share_of(self, prompt_tokens: int) -> int:
        """The budget as asked for, before any floor."""
        if isinstance(self.budget, int):
            return self.budget
        # In decimal: 0.29 of 100 is 29, though the floats multiply to 28.999...
        return int(Fraction(str(self.budget)) * prompt_tokens)

    def budget_for(self, prompt_tokens: int) -> int:
        if isinstance(self.budget, int):
            return self.budget
        budget = max(BUDGET_FLOOR, self.share_of(prompt_tokens))
        self._check_capacity(budget)
        return budget

    def layer_budgets(self, budget: int, layers: int) -> tuple[int, ...]:
        if self.schedule == "flat" or layers == 1:
            return (budget,) * layers
        if self.schedule == "middle":
            depths = [((i + 0.5) / layers - MIDDLE) / MIDDLE_WIDTH for i in range(layers)]
            return self._shared_out(budget, [math.exp(-(depth**2) / 2) for depth in depths])
        swing = min(budget // 2, budget - self.fixed_parts()[0] - 1)
        # Rounding towards zero keeps the offsets symmetric, so the total is exact.
        return tuple(budget + int(Fraction(swing * (layers - 1 - 2 * i), layers - 1)) for i in range(layers))

    def _shared_out(self, budget: int, weights: Sequence[float]) -> tuple[int, ...]:
        """Give each layer a minimum, and divide the rest of the total in proportion to `weights`."""
        least = min(budget, max(budget // 4, LEAST_IN_A_LAYER, self.fixed_parts()[0] + 1))
        sums = [0, *accumulate(weights)]
        # Rounding the running total keeps the whole exact.
        ends = [round((budget - least) * len(weights) * (x / sums[-1])) for x in sums]
        return tuple(least + end - start for start, end in pairwise(ends))

    def _check_capacity(self, budget: int) -> None:
        fixed, cause = self.fixed_parts()
        if budget <= fixed:
            raise OptionError(
                f"a budget of {budget} entries is too small for {self.name} with {cause}: "
                f"it needs at least {fixed + 1}"
            )
