"""Speculative decoding: checking drafted tokens in one pass, and keeping those that the model then chooses.

transformers' own loop still picks one token at a time, so logits processors, sampling, stopping criteria and
streamers see exactly what they would without drafts. A pass computes the logits that follow each drafted
token. When the loop feeds the token that was drafted, its logits are ready, and the decoder does not run.
When it feeds another, that row's remaining drafts are taken back from the cache.
"""

import copy
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.compat import given_cache
from vlmprune.engine.drafting.costs import WIDTHS, PassCosts
from vlmprune.engine.drafting.drafter import Drafter
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.linear import FastLinears
from vlmprune.report import DraftReport

MOST_AHEAD = 64  # the tokens by which one row of a batch may lead the slowest
USUAL_WIDTH = 32  # a pass is wider only for token ids that keep proving right, as in an audit
MOST_LOGITS = 2**26  # the values that may wait for the loop, which is 256 MiB in float32
BY_COLUMN = ("attention_mask", "token_type_ids", "mm_token_type_ids", "cache_position")
Forced = Callable[[int, Sequence[int]], Sequence[int]]
"""From a row's number and its answer so far: the tokens that a constraint will force next."""


class Ready(NamedTuple):
    """A token that is in the cache before the loop has chosen it."""

    token: int
    is_draft: bool
    logits: Tensor  # for the token after it
    likeliest: int  # by those logits


@dataclass
class Row:
    drafter: Drafter
    answer: list[int] = field(default_factory=list)
    ready: deque[Ready] = field(default_factory=deque)


class Feed(NamedTuple):
    """What one row would feed to the next pass."""

    tokens: list[int]  # the first is known or very likely, and the rest are drafts
    chances: list[float]  # of each draft
    is_padding: bool = False


class Speculation:
    """The drafts of one `generate` call."""

    def __init__(
        self,
        drafters: Sequence[Drafter],
        ends: Collection[int],
        pad: int | None,
        limit: int | None,
        forced: Forced | None,
        vocabulary_size: int,
        linears: FastLinears,
    ) -> None:
        """After one of the `ends` a row is fed `pad`. No answer is longer than `limit`."""
        self.rows = [Row(drafter) for drafter in drafters]
        self.ends, self.pad, self.limit, self.forced = {*ends, pad}, pad, limit, forced
        self.vocabulary_size, self.linears = vocabulary_size, linears
        most = MOST_AHEAD if len(drafters) > 1 else WIDTHS[-1]
        self.most_ahead = max(2, min(most, MOST_LOGITS // (len(drafters) * vocabulary_size)))
        self.is_running = False  # whether the decoder is inside one of its passes
        self.passes = self.drafted = self.accepted = 0
        self._costs: PassCosts | None = None
        self._step: object = None  # the decode step that holds the rows' ready tokens
        self._output: Any = None

    def report(self) -> DraftReport:
        return DraftReport(self.passes, self.accepted, self.drafted - self.accepted)

    def next_logits(self, forward: Callable[[dict[str, Any]], Any], inputs: dict[str, Any]) -> Any:
        """The model's output for the token that the loop feeds to each row. The cache is not advanced."""
        cache, fed = given_cache(inputs), inputs["input_ids"][:, 0].tolist()
        for row, token in zip(self.rows, fed, strict=True):
            # A flush, as when the caller reads the cache, drops every token that the loop has not chosen.
            if row.ready and (row.ready[0].token != token or cache.step is not self._step):
                row.ready.clear()
            row.answer.append(token)
            row.drafter.observe(token)
        if not all(row.ready for row in self.rows):
            self._run_pass(forward, inputs, cache)
        ready = [row.ready.popleft() for row in self.rows]
        self.accepted += sum(x.is_draft for x in ready)
        output = copy.copy(self._output)
        output.logits = (torch.stack([x.logits for x in ready]) if len(ready) > 1 else ready[0].logits[None])[
            :, None
        ]
        return output

    def _run_pass(
        self, forward: Callable[[dict[str, Any]], Any], inputs: dict[str, Any], cache: PrunedCache
    ) -> None:
        device = inputs["input_ids"].device
        self._costs = costs = self._costs or PassCosts(len(self.rows), device.type == "cpu")
        # A recurrent state can be rewound only within the last pass, so no row may stay ahead.
        for row in self.rows if cache.recurrent_layers else ():
            row.ready.clear()
        until_flush = USUAL_WIDTH if cache.step is None else cache.step.most_steps - cache.state.unflushed
        feeds = [self._feed(number, row, until_flush) for number, row in enumerate(self.rows)]
        # The batch is as slow as its slowest row, so a row counts for less the further it is ahead.
        weights = [
            1e-3 if x.is_padding else 1 / (1 + len(row.ready))
            for row, x in zip(self.rows, feeds, strict=True)
        ]
        width = costs.best_width([feed.chances for feed in feeds], weights)
        leads = [len(row.ready) for row in self.rows]
        if cache.step is not None:
            cache.step.take_back([cache.state.unflushed + lead for lead in leads])

        if self.linears.prepare(len(self.rows) * width):
            costs.forget()
        began = time.perf_counter()
        if width > 1 or any(leads):
            filler = [feed.tokens[:1] or row.answer[-1:] for row, feed in zip(self.rows, feeds, strict=True)]
            ids = [(feed.tokens + own * width)[:width] for feed, own in zip(feeds, filler, strict=True)]
            inputs = _with_tokens(inputs, ids, leads)
        self.is_running = True
        try:
            with self.linears.serving():
                self._output = output = forward(inputs)
        finally:
            self.is_running = False
        logits, output.logits = output.logits, None
        # Only a row that can lead another needs to know its likeliest tokens.
        likeliest = (
            logits.argmax(dim=2).tolist() if len(self.rows) > 1 or not logits.is_cpu else [[0] * width]
        )
        costs.record(width, time.perf_counter() - began)

        self.passes, self._step = self.passes + 1, cache.step
        for row, feed, own, best in zip(self.rows, feeds, logits, likeliest, strict=True):
            tokens = feed.tokens[:width]
            own = own[: len(tokens)].clone() if len(self.rows) > 1 and width > 1 else own  # to free the rest
            row.ready += (
                Ready(x, i > 0 and not feed.is_padding, own[i], best[i]) for i, x in enumerate(tokens)
            )
            self.drafted += 0 if feed.is_padding else max(0, len(tokens) - 1)

    def _feed(self, number: int, row: Row, until_flush: int) -> Feed:
        """A row that is ahead goes on from its last token that greedy decoding would accept."""
        if row.answer[-1] in self.ends and self.pad is not None and len(self.rows) > 1:
            first = [self.pad] if row.ready else row.answer[-1:]
            tokens = (first + [self.pad] * USUAL_WIDTH)[: max(0, self.most_ahead - len(row.ready))]
            return Feed(tokens, [1.0] * (len(tokens) - 1), is_padding=True)
        if row.ready and self.forced is not None:  # a constraint may overrule the likeliest tokens
            return Feed([], [])
        ready = list(row.ready)
        kept = next((i for i in range(1, len(ready)) if ready[i].token != ready[i - 1].likeliest), len(ready))
        row.ready = deque(ready[:kept])
        ahead = [x.likeliest for x in ready[:kept]]  # the tokens after the answer, up to the first new one
        room = self.most_ahead - kept
        if self.limit is not None:  # the last token of an answer is never fed
            room = min(room, self.limit - len(row.answer) - kept)
        if ahead and (room < 1 or not self.ends.isdisjoint(ahead)):
            return Feed([], [])
        forced = [] if self.forced is None else self.forced(number, row.answer)
        room = min(room, until_flush - kept)
        tokens, chances = drafts_after(row.drafter, ahead, forced, room, self.ends, self.vocabulary_size)
        return Feed([(ahead or row.answer)[-1], *tokens], chances)


def drafts_after(
    drafter: Drafter,
    ahead: Sequence[int],
    forced: Sequence[int],
    room: int,
    ends: Collection[int | None],
    vocabulary_size: int,
) -> tuple[list[int], list[float]]:
    """Drafts and their chances, for a pass with `room` for so many tokens, the known one included."""
    most = max(0, min(room, max(USUAL_WIDTH, 8 * (drafter.copied_tokens - 16))) - 1)
    forced = list(forced)[:most]
    tokens, chances = drafter.draft([*ahead, *forced], most - len(forced))
    tokens, chances = forced + tokens, [1.0] * len(forced) + chances
    # A tokenizer may know more tokens than the model has embeddings for.
    count = next((i for i, x in enumerate(tokens) if x in ends or x >= vocabulary_size), len(tokens))
    return tokens[:count], chances[:count]


def _with_tokens(inputs: Mapping[str, Any], ids: list[list[int]], leads: list[int]) -> dict[str, Any]:
    """The loop's arguments for one token, changed to feed `ids`, which begin `leads` positions later."""
    positions, width = inputs["position_ids"], len(ids[0])
    offsets = upload(torch.tensor(leads)[:, None] + torch.arange(width), positions.device)
    own = {
        "input_ids": upload(torch.tensor(ids), inputs["input_ids"].device),
        "position_ids": positions + offsets,
    }
    own |= {"logits_to_keep": 0} if "logits_to_keep" in inputs else {}
    return {name: value for name, value in inputs.items() if name not in BY_COLUMN} | own
