"""Continuous batching: a decoding loop whose answers begin and end at different times.

`generate` runs each prompt, and its caller then takes the cache over as a `Continuation`. One thread must
make every call but `drafters`.
"""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from vlmprune.devices import upload
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.decode import can_decode
from vlmprune.engine.drafting.costs import WIDTHS, PassCosts
from vlmprune.engine.drafting.drafter import Drafter
from vlmprune.engine.drafting.predictions import Prediction, drafters_for
from vlmprune.engine.hf.drafts import draft_obstacle, mixes_tokens
from vlmprune.engine.hf.history import move_to_host
from vlmprune.engine.hf.hooks import ATTRIBUTE
from vlmprune.engine.hf.scope import SCOPE, Scope, setting
from vlmprune.engine.inputs.request import Request
from vlmprune.engine.joint import JointStep, Member
from vlmprune.engine.kv.cache import PrunedCache
from vlmprune.engine.linear import FastLinears
from vlmprune.engine.speculative import USUAL_WIDTH, Forced, drafts_after
from vlmprune.report import DraftReport


@dataclass(eq=False)
class Continuation:
    """One answer that is being decoded."""

    cache: PrunedCache
    choose: Callable[[Tensor], int | None]  # from the logits to the next token, or None once the answer ends
    limit: int  # the most tokens that the answer may have
    drafter: Drafter | None = None
    forced: Forced | None = None
    answer: list[int] = field(default_factory=list)  # all but the last are in the cache, until it has ended
    has_ended: bool = False
    passes: int = 0
    drafted: int = 0
    accepted: int = 0

    def take(self, logits: Tensor) -> int | None:
        token = self.choose(logits)
        self.has_ended = token is None
        if token is not None:
            self.answer.append(token)
            if self.drafter is not None:
                self.drafter.observe(token)
        return token

    def drafts(self) -> DraftReport:
        return DraftReport(self.passes, self.accepted, self.drafted - self.accepted)


class Batcher:
    def __init__(self, model: Any, ends: Collection[int]) -> None:
        """The `model` must keep its plan from now on. The tokens that end an answer are never drafted."""
        self.model, self.hooks, self.ends = model, vars(model)[ATTRIBUTE], ends
        self.family = self.hooks.family.bound_to(model)
        self.vocabulary_size = self.family.vocabulary_size
        self.mixes_tokens = mixes_tokens(self.family.decoder) is not None
        self.linears = FastLinears(self.family.decoder, model.get_output_embeddings())
        self.linears.copy_weights()
        self._costs: dict[int, PassCosts] = {}  # by the number of answers in a pass

    @contextmanager
    def encoding(self) -> Iterator[None]:
        """Within this, a direct call of the image encoder runs as it would within a request."""
        with setting(SCOPE, Scope(self.hooks, Request(self.hooks.plan, self.family))):
            yield

    def drafters(self, prediction: Prediction, count: int) -> list[Drafter]:
        return drafters_for([prediction] * count, self.family.tokenizer)

    def draft_obstacle(self, cache: PrunedCache) -> str | None:
        return draft_obstacle(Request(cache.state.plan, self.family), cache.state, lambda name: None)

    def prefill(self, inputs: Any, cache: PrunedCache | None, **settings: Any) -> tuple[PrunedCache, Tensor]:
        """The cache of one prompt, and the logits of its answer's first token."""
        settings |= {"max_new_tokens": 1, "do_sample": False, "num_beams": 1, "num_return_sequences": 1}
        settings |= {"use_cache": True, "return_dict_in_generate": True, "output_logits": True}
        self._costs.clear()  # they were measured at other lengths of context
        with self.linears.serving():
            output = self.model.generate(
                **inputs, **({} if cache is None else {CACHE_KEYWORD: cache}), **settings
            )
        return output[CACHE_KEYWORD], output.logits[0][0]

    @torch.no_grad()
    def step(self, continuations: Sequence[Continuation]) -> None:
        """Give each answer at least one more token."""
        together = [x for x in continuations if self._can_join(x.cache)]
        for alone in (x for x in continuations if x not in together):
            cache, ids = alone.cache, torch.tensor([alone.answer[-1:]], device=self.model.device)
            with self.linears.serving():
                output = self.model(input_ids=ids, **{CACHE_KEYWORD: cache}, pruning=cache.state.plan.methods)
            alone.passes += 1
            alone.take(output.logits[0, -1].float())
        if together:
            self._step_together(together)

    def close(self, continuation: Continuation) -> PrunedCache:
        """The cache of an answer that has ended, ready to serve a later turn."""
        cache, answer = continuation.cache, continuation.answer
        if answer and self._can_join(cache):
            cache.history += (torch.tensor([answer]),)
        cache.end_generation()
        move_to_host(cache)
        return cache

    def _can_join(self, cache: PrunedCache) -> bool:
        return cache.step is not None or (
            not self.mixes_tokens and can_decode(cache.state, self.family.decoder, {})
        )

    def _step_together(self, continuations: Sequence[Continuation]) -> None:
        count = len(continuations)
        if count not in self._costs:
            self._costs[count] = PassCosts(1, self.model.device.type == "cpu")
        feeds = self._feeds(continuations, self._costs[count])
        began, width = time.perf_counter(), sum(map(len, feeds))
        logits = self._logits(continuations, feeds)
        logits[0, 0].item()  # wait for the device, so that the pass is timed
        self._costs[count].record(
            next((x for x in WIDTHS if x >= width), WIDTHS[-1]), time.perf_counter() - began
        )
        for continuation, feed, own in zip(
            continuations, feeds, logits.split([*map(len, feeds)]), strict=True
        ):
            continuation.passes += 1
            continuation.drafted += len(feed) - 1
            for draft, row in zip([*feed[1:], -1], own, strict=True):
                continuation.cache.advance(flushes=False)
                if continuation.take(row) != draft:
                    break
                continuation.accepted += 1

    def _feeds(self, continuations: Sequence[Continuation], costs: PassCosts) -> list[list[int]]:
        """Each answer's last token and its drafts. The likeliest drafts of the whole batch fill the pass."""
        drafts = [self._drafts(x) for x in continuations]
        ranked = sorted(((x, i) for i, (_, chances) in enumerate(drafts) for x in chances), reverse=True)
        width = costs.best_width([[1.0] * (len(drafts) - 1) + [chance for chance, _ in ranked]], [1.0])
        owners = [i for _, i in ranked[: max(0, width - len(drafts))]]
        return [[x.answer[-1], *drafts[i][0][: owners.count(i)]] for i, x in enumerate(continuations)]

    def _drafts(self, continuation: Continuation) -> tuple[list[int], list[float]]:
        drafter, cache, answer = continuation.drafter, continuation.cache, continuation.answer
        if drafter is None:
            return [], []
        until_flush = USUAL_WIDTH if cache.step is None else cache.step.most_steps - cache.state.unflushed
        room = min(until_flush, continuation.limit - len(answer))
        forced = [] if continuation.forced is None else continuation.forced(0, answer)
        return drafts_after(drafter, [], forced, room, self.ends, self.vocabulary_size)

    def _logits(self, continuations: Sequence[Continuation], feeds: list[list[int]]) -> Tensor:
        """[tokens, vocabulary], for the feeds laid end to end."""
        positions: list[int] = []
        for continuation, feed in zip(continuations, feeds, strict=True):
            first = continuation.cache.state.next_positions[0]
            positions += range(first, first + len(feed))
        both = upload(torch.tensor([[x for feed in feeds for x in feed], positions]), self.model.device)
        inputs = {
            "input_ids": both[:1],
            "position_ids": both[1:].expand(3, 1, -1) if self.family.spatial_positions else both[1:],
            CACHE_KEYWORD: continuations[0].cache,
            "use_cache": True,
        }
        joint = JointStep([Member(x.cache, len(feed)) for x, feed in zip(continuations, feeds, strict=True)])
        scope = Scope(self.hooks, Request(self.hooks.plan, self.family, joint=joint), inputs)
        with setting(SCOPE, scope), self.linears.serving():
            logits: Tensor = self.model(**self.family.for_model(inputs)).logits[0].float()
        return logits
