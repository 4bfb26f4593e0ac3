"""What the methods that choose one token at a time share.

A method says how tokens compare in pairs, and names a loop. Without `group`, a row is a single group.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import ClassVar, Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlmprune.errors import InputError
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.groups import Groups, grouped
from vlmprune.methods.tokens.loops import batched, fused, host, launcher
from vlmprune.methods.tokens.loops.problems import Problems, joined
from vlmprune.plan.options import whole_number

MOST_TOKENS = 32_768  # all pairs of these take 4 GiB
MOST_PAIRS = 2**26  # token pairs in one run of a loop on a device, unless a single group has more


def cosines(left: Tensor, right: Tensor | None = None) -> Tensor:
    """[..., m, n] from [..., m, width] and [..., n, width], or from `left` with itself."""
    with torch.autocast(left.device.type, enabled=False):
        left = normalize(left, dim=-1)
        right = left if right is None else normalize(right, dim=-1)
        return (left[0] @ right[0].T)[None] if left.shape[:-2] == (1,) else left @ right.mT


def likenesses(tokens: ImageTokens, groups: Groups) -> Tensor:
    """The cosines of the hidden states, of which only these groups' are copied."""
    states = tokens.states
    return groups.cleared(cosines(states.at(groups.of(states.places))))


def weighed(vectors: Tensor, weights: Tensor, groups: Groups) -> Tensor:
    """The cosine of each pair of `vectors` in these groups, times both tokens' `weights` ([N])."""
    own = groups.of(weights)
    return groups.cleared(cosines(vectors).mul_(own[:, None]).mul_(own[:, :, None]))


@dataclass(frozen=True)
class Comparison:
    """How a method compares the tokens of one row."""

    pairs: Callable[[Groups], Tensor]  # a new matrix for its loop, as `Problems.matrix`
    worth: Tensor | None = None  # [N]: scales the gains of a cover
    fallback: Tensor | None = None  # [N] in [0, 1): ranks the tokens that the loop leaves unchosen


@dataclass
class _Row:
    """Gathers the choices of one row's groups."""

    tokens: int
    fallback: Tensor | None = None
    picks: list[Tensor] = field(default_factory=list)
    gains: list[Tensor] = field(default_factory=list)
    checks: list[Tensor] = field(default_factory=list)  # not finite, if a token was not

    def scores(self) -> Tensor:
        """Scores that rank the choices in the order in which one loop over all groups would make them."""
        picks, gains, checks = (
            x[0] if len(x) == 1 else torch.cat(x) for x in (self.picks, self.gains, self.checks)
        )
        if len(picks) > 1:
            # A group's gains never rise, except by rounding. Among equal gains, the groups take turns.
            gains, order = gains.sort(descending=True).values.T.flatten().sort(descending=True, stable=True)
            picks = picks.T.flatten()[order]
        ranks = torch.arange(gains.numel(), 0, -1, dtype=gains.dtype, device=gains.device)
        scores = gains.new_zeros(self.tokens) if self.fallback is None else self.fallback
        scores = scores.index_add(0, picks.flatten(), ranks * (gains.flatten() > -torch.inf))
        return scores + checks.sum() * 0


_Part = tuple[_Row, Groups, Problems]


@dataclass(frozen=True, kw_only=True)
class GreedyMethod(TokenMethod):
    """The base class of methods that choose one token at a time, by comparing all pairs of tokens.

    A subclass defines `compare`, and names its `loop`.

    With `group`, a row is split in prompt order into the fewest equal runs, regardless of where its images
    end. Each choice goes to the group that offers the greatest gain, so a detailed group keeps more than a
    blank one, and `keep` is met exactly. A row that fits in one group gets the method's ordinary result.

    The loops run as Triton kernels on CUDA devices of compute capability 8.0 or more, and in NumPy on a CPU.
    Other GPUs use NumPy on the host without `group`, and plain torch with it. The choices differ only where
    gains tie to within rounding. The kernels are compiled on first use. They are tested under Triton's
    interpreter and compiled for sm_80 and sm_90, but have not been run on a GPU.

    Args:
        group: Compare tokens only within runs of at most this many, so that time and memory grow linearly.
            Content that repeats between runs is then kept in each. `None` compares all pairs, of at most
            32,768 tokens.
    """

    loop: ClassVar[Literal["spread", "cover", "volume"]]
    reads_attention = False

    group: int | None = None

    def __post_init__(self) -> None:
        if self.group is not None:
            self._normalise(group=whole_number("group", self.group, least=2))
        super().__post_init__()

    @abstractmethod
    def compare(self, tokens: ImageTokens) -> Comparison: ...

    def score(self, tokens: ImageTokens) -> Tensor:
        return self._scores([tokens])[0]

    def score_rows(self, rows: Sequence[ImageTokens]) -> list[Tensor]:
        has_own_score = type(self).score is not GreedyMethod.score
        return super().score_rows(rows) if has_own_score else self._scores(rows)

    def _scores(self, given: Sequence[ImageTokens]) -> list[Tensor]:
        like, rows = given[0].states.source, [_Row(len(tokens)) for tokens in given]
        # With no Triton, thousands of steps in one large group are quicker on the host than as launches.
        loops = fused if launcher.uses_triton(like) else host if like.is_cpu or not self.group else batched
        waiting: list[_Part] = []
        for row, tokens in zip(rows, given, strict=True):
            for part in self._parts(row, copy(tokens)):  # what is read from the copy is freed with it
                if waiting and _padded_pairs([*waiting, part]) > MOST_PAIRS:
                    _run(getattr(loops, self.loop), waiting)
                waiting.append(part)
                del part
                if loops is host or _padded_pairs(waiting) > MOST_PAIRS:
                    _run(getattr(loops, self.loop), waiting)
        if waiting:
            _run(getattr(loops, self.loop), waiting)
        return [row.scores() for row in rows]

    def _parts(self, row: _Row, tokens: ImageTokens) -> Iterator[_Part]:
        source = tokens.states.source
        parts = list(grouped(len(tokens), self.group or len(tokens), source.shape[1], source.device))
        if (size := parts[0].sizes[0]) > MOST_TOKENS:
            raise InputError(
                f"{self.name} compares all pairs of image tokens, and takes {MOST_TOKENS:,} at most, "
                f"not {size:,}: set group=576 to compare them in groups of that size, or use fewer frames"
            )
        comparison = self.compare(tokens)
        row.fallback, steps = comparison.fallback, min(tokens.count, size)
        for groups in parts:
            worth = None if comparison.worth is None else groups.of(comparison.worth)
            yield row, groups, Problems(comparison.pairs(groups), groups.sizes, steps, worth)


def _padded_pairs(parts: Iterable[_Part]) -> int:
    groups, rows, tokens = zip(*(problems.matrix.shape for _, _, problems in parts), strict=True)
    return sum(groups) * max(rows) * max(tokens)


def _run(loop: Callable[[Problems], tuple[Tensor, Tensor]], waiting: list[_Part]) -> None:
    """Run the loop once for all the parts, hand each row its choices, and empty the list."""
    problems = joined([x for _, _, x in waiting])
    owners = [(row, groups, x.steps) for row, groups, x in waiting]
    waiting.clear()
    checks = problems.matrix[:, :, 0].sum(dim=1)  # a token that is not finite spoils all of its pairs
    counts = [len(groups.sizes) for _, groups, _ in owners]
    results = (x.split(counts) for x in (*loop(problems), checks))
    for (row, groups, steps), picks, gains, check in zip(owners, *results, strict=True):
        row.picks.append(groups.tokens.gather(1, picks[:, :steps].clamp(max=max(groups.sizes) - 1)))
        row.gains.append(gains[:, :steps])
        row.checks.append(check)
