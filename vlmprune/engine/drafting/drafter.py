"""Drafting the next tokens of one answer, each with its chance of being right.

Guesses come from the prediction and from the answer's own earlier text. Every token of the answer shows which
guesses would have been right, so each kind's chance is learned without spending a decoder pass on it.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vlmprune.engine.drafting.reference import Guess, Place, Reference, TokenReference, Vocabulary

ORDERS = (8, 4, 2, 1)  # the lengths of the contexts that are looked up in the answer so far
PATTERN_ORDERS = (16, 12, 8, 3)  # the same, with all numbers alike, which finds the form of tags and tables
NUMBER = -1
# The chance of each kind of guess before any has been seen, by its level of confidence.
PRIORS = {
    "copy": (0.25, 0.5, 0.7, 0.9),
    "begin": (0.2, 0.3, 0.4, 0.5),
    "literal": (0.05, 0.1, 0.15, 0.2),
    "skip": (0.25,),
    "close": (0.05,),
    "markup": (0.05,),
    "repeat": (0.05, 0.15, 0.35, 0.6),
    "pattern": (0.05, 0.15, 0.3, 0.5),
}
PRIOR_WEIGHT = 2.0  # a prior counts as this many observations
MEMORY = 0.98  # what each observation leaves of the earlier ones, so that a prediction may turn good or bad
LEAST_CHANCE = 0.05  # drafting stops where the chance of getting so far is lower


class State(NamedTuple):
    """All that drafting needs to know of the tokens so far."""

    place: Place
    recent: tuple[int, ...] = ()
    pattern: tuple[int, ...] = ()  # `recent`, with NUMBER for each number
    markup: int | None = None  # the last special token


@dataclass
class Experience:
    """What has been learned from the answer so far."""

    successors: dict[Hashable, tuple[int, int]] = field(default_factory=dict)  # the last, and its repeats
    records: dict[Hashable, tuple[float, float]] = field(default_factory=dict)  # hits and trials

    def copy(self) -> Experience:
        return Experience(dict(self.successors), dict(self.records))

    def chance(self, kind: Any, details: Hashable) -> float:
        chance = PRIORS[kind[0]][kind[1]]
        for key in (kind, (kind, details)):  # the kind as a whole is the prior for its particular case
            hits, trials = self.records.get(key, (0.0, 0.0))
            chance = (hits + PRIOR_WEIGHT * chance) / (trials + PRIOR_WEIGHT)
        return chance

    def record(self, kind: Hashable, details: Hashable, was_right: bool) -> None:
        for key in (kind, (kind, details)):
            hits, trials = self.records.get(key, (0.0, 0.0))
            self.records[key] = MEMORY * hits + was_right, MEMORY * trials + 1

    def follow(self, context: Hashable, token: int) -> None:
        last, repeats = self.successors.get(context, (token, 0))
        self.successors[context] = token, repeats + 1 if last == token else 0


class Drafter:
    def __init__(
        self, reference: Reference | None, vocabulary: Vocabulary | None, experience: Experience | None = None
    ) -> None:
        self.reference, self.vocabulary, self.experience = reference, vocabulary, experience or Experience()
        self.state = State(Place())

    @property
    def copied_tokens(self) -> int:
        """How many of the answer's last tokens have followed a prediction of token ids."""
        return self.state.place.matched // 3 if isinstance(self.reference, TokenReference) else 0

    def observe(self, token: int) -> None:
        """Take the answer's next token."""
        state, experience = self.state, self.experience
        for kind, details, guess in list(self._guesses(state)):
            experience.record(kind, details, guess == token)
        for name, tokens, orders in self._contexts(state):
            for order in orders:
                experience.follow((name, tokens[-order:]), token)
        if self.vocabulary is not None and token in self.vocabulary.special:
            experience.follow(("markup", state.markup), token)
        self.state = self.after(state, token)

    def after(self, state: State, token: int) -> State:
        place = state.place if self.reference is None else self.reference.after(state.place, token)
        is_special = self.vocabulary is not None and token in self.vocabulary.special
        recent = (*state.recent[1 - ORDERS[0] :], token)
        pattern = (*state.pattern[1 - PATTERN_ORDERS[0] :], NUMBER if self._is_number(token) else token)
        return State(place, recent, pattern, token if is_special else state.markup)

    def draft(self, ahead: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """Tokens to follow the answer and the tokens `ahead` of it, and the chance of reaching each."""
        state, tokens, chances, chance = self.state, list[int](), list[float](), 1.0
        for token in ahead:
            state = self.after(state, token)
        while len(tokens) < most:
            options = [
                (self.experience.chance(kind, details), x) for kind, details, x in self._guesses(state)
            ]
            best, token = max(options, default=(0.0, 0))
            if (chance := chance * best) < LEAST_CHANCE:
                break
            tokens.append(token)
            chances.append(chance)
            state = self.after(state, token)
        return tokens, chances

    def _is_number(self, token: int) -> bool:
        return self.vocabulary is not None and self.vocabulary.text(token).strip().isdigit()

    def _contexts(self, state: State) -> Iterator[tuple[str, tuple[int, ...], tuple[int, ...]]]:
        yield "repeat", state.recent, ORDERS
        if NUMBER in state.pattern:
            yield "pattern", state.pattern, PATTERN_ORDERS

    def _guesses(self, state: State) -> Iterator[Guess]:
        place, successors = state.place, self.experience.successors
        copied, boundary = None, None
        if self.reference is not None:
            for guess in self.reference.guesses(place):
                copied = guess[2] if copied is None else copied
                yield guess
            boundary = self.reference.boundary(place)
        is_copying = self.reference is not None and not place.strayed and place.matched > 0
        for name, tokens, orders in self._contexts(state):
            for level, order in zip((3, 2, 1, 0), orders, strict=True):
                if len(tokens) >= order and (found := successors.get((name, tokens[-order:]))) is not None:
                    # While the prediction is being followed, a guess that contradicts it is rarely right.
                    rivalry = is_copying and (found[0] == copied, boundary)
                    yield (name, level, rivalry), (min(found[1], 3), self._is_number(found[0])), found[0]
                    break
        if is_copying and (tag := self._next_tag(state.markup)) is not None:
            yield ("markup", 0, boundary), (tag, state.pattern[-1:] == (NUMBER,)), tag

    def _next_tag(self, last: int | None) -> int | None:
        """The special token that closes the `last` one, or else the one that followed it before."""
        if last is None or self.vocabulary is None:
            return None
        if (closing := self.vocabulary.closing.get(last)) is not None:
            return closing
        return self.experience.successors.get(("markup", last), (None, 0))[0]
