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
from vlmprune.methods.base import Method, option
from vlmprune.plan.options import Amount, amount, choice
from vlmprune.spans import Kind

BUDGET_FLOOR = 32
ALL_QUERIES = sys.maxsize
SCHEDULE_HELP = "how layers share the total: flat, pyramid (most to the first) or middle"
# Where answers were measured to read the image, as shares of the depth.
MIDDLE, MIDDLE_WIDTH = 0.62, 0.13
LEAST_IN_A_LAYER = 16


@dataclass
class Entries:
    """Cache entries, in any slot order. Tensors are [batch, kv_heads, slots].

    Axis 1 is always one layer's KV heads. Where layers are scored together, each is a row of its own.
    """

    index: Tensor  # counts the tokens that reached this layer, from 0; -1 for padding
    kinds: Tensor
    scores: Tensor | None
    tokens_seen: Tensor  # [batch, 1, 1]: how many tokens have reached this layer
    budgets: (
        Sequence[int] | Tensor
    )  # by row; as [batch, 1, 1] where a decoding loop's are not all one constant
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
        """[batch, kv_heads, slots, head_dim] as they are stored: after RoPE, in the model's dtype."""
        return self._read("keys")

    @property
    def values(self) -> Tensor:
        return self._read("values")

    @property
    def positions(self) -> Tensor:
        """Each entry's place among its row's tokens, dropped ones included; -1 for padding."""
        return self._read("positions")

    @property
    def is_image(self) -> Tensor:
        return (self.kinds == Kind.IMAGE) & (self.index >= 0)

    @property
    def attention(self) -> Tensor:
        """What each entry has received, as `rescore` left it."""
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
        """Marks the newest `count_for(budget)` entries of each row. It must take a tensor too."""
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
    """Holds every layer's cache to `budget` entries per KV head. A subclass supplies `score`."""

    stage, sized_by = "cache", "budget"
    offered = ("attention", "keys", "values")

    budget: Amount = option(
        0.2, "entries per layer and KV head, text included: a count, or a fraction of the first prompt"
    )
    decode: str = option("bounded", "bounded, or grow to compress prompts only")
    schedule: str = option("flat", SCHEDULE_HELP)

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
        """[batch, kv_heads, slots]. The lowest are evicted; of equals, the later."""

    @property
    def scored(self) -> bool:
        """Whether each entry carries the attention that it has received."""
        return "attention" in self.needs

    def observation_window(self, budget: int, is_prompt: bool) -> int:
        """How many of a forward's last queries make up the attention mass that `rescore` gets."""
        return ALL_QUERIES

    def query_weights(self, from_end: Tensor) -> Tensor | float:
        """How much each of those queries counts; the last is 1 from the end."""
        return 1.0

    def rescore(self, entries: Entries, mass: Tensor) -> Tensor:
        """The entries' new `attention`, given the mass that they have just received."""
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
        """Each layer gets a little, and the rest of the total goes by these `weights`."""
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
