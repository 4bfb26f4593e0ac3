"""One way of running the benchmark's request."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from vlmprune.api import pruned
from vlmprune.engine.accounting import key_value_bytes
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.stopwatch import Stopwatch
from vlmprune.models import family_of
from vlmprune.plan import Plan
from vlmprune.report import Report
from vlmprune.timing import timed_generate

GREEDY = {"do_sample": False, "num_beams": 1, "eos_token_id": None}


@dataclass
class Arm:
    model: Any
    request: Mapping[str, Any]
    plan: Plan | None = None
    backend: str | None = None  # the decoder's attention, if not its own
    settings: Mapping[str, Any] = field(default_factory=dict)  # more for `generate`
    start: Any = None  # a prefill's output, which decoding goes on from

    @contextmanager
    def _ready(self) -> Iterator[None]:
        config = self.model.get_submodule(family_of(self.model).decoder_path).config
        own = config._attn_implementation
        config._attn_implementation = self.backend or own
        try:
            with nullcontext() if self.plan is None else pruned(self.model, self.plan.methods):
                yield
        finally:
            config._attn_implementation = own

    def prepare(self) -> None:
        """Run the prompt once, and keep its cache."""
        with self._ready():
            self.start = self.model.generate(
                **self.request, **GREEDY, **self.settings, max_new_tokens=1, return_dict_in_generate=True
            )

    @property
    def cache(self) -> Any:
        return self.start[CACHE_KEYWORD]

    @property
    def report(self) -> Report | None:
        return getattr(self.cache, "report", None)

    def cache_bytes(self) -> int:
        return self.report.cache_bytes if self.report else key_value_bytes(self.cache)

    def prefill(self) -> dict[str, float]:
        with self._ready(), Stopwatch() as selection:
            _, timing = timed_generate(
                self.model, **self.request, **GREEDY, **self.settings, max_new_tokens=1
            )
        stages = {"encoder": timing.encoder, "prefill": timing.prefill, "first_token": timing.first_token}
        return {**stages, "selection": selection.seconds()}

    def decode(self, tokens: int) -> float:
        """Seconds a token. The first step, which lays the cache out for decoding, is not timed."""
        turn = {
            "input_ids": self.start.sequences,
            "attention_mask": pad(self.request["attention_mask"], (0, 1), value=1),
            CACHE_KEYWORD: copy.deepcopy(self.cache),
            **{name: value for name, value in self.settings.items() if name != "prefill_chunk_size"},
        }
        with self._ready():
            return timed_generate(self.model, **turn, **GREEDY, max_new_tokens=tokens + 1)[1].decode / tokens

    def as_short(self) -> Arm:
        """The stock model on text that fills as much cache, row by row: the most that decoding could gain."""
        layers, last_word = self.cache.layers, int(self.request["input_ids"][0, -1])
        held = torch.stack([(layer.positions[:, 0] >= 0).sum(dim=1).cpu() for layer in layers])
        lengths = held.float().mean(dim=0).round()
        mask = (torch.arange(int(lengths.max())).flip(0) < lengths[:, None]).long().to(self.model.device)
        return Arm(self.model, {"input_ids": mask * last_word, "attention_mask": mask})
