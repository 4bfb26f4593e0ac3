"""One way of running the benchmark's request."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn.functional import pad

from vlmprune.apps.bench.flops import counting_encoder
from vlmprune.measure.runner import Result, Runner
from vlmprune.models.layers import layers_with_keys
from vlmprune.plan.plan import Plan

GREEDY = {"do_sample": False, "num_beams": 1, "eos_token_id": None}


@dataclass
class Arm:
    runner: Runner
    request: Mapping[str, Any]
    plan: Plan | None = None
    backend: str | None = None  # the decoder's attention, if not its own
    settings: Mapping[str, Any] = field(default_factory=dict)  # more for `generate`
    start: Result = field(init=False)  # a prefill, which decoding goes on from

    def _generate(self, inputs: Mapping[str, Any], **settings: Any) -> Result:
        with self.runner.attention(self.backend):
            return self.runner.generate(inputs, self.plan, **GREEDY, **{**self.settings, **settings})

    def prepare(self) -> None:
        """Run the prompt once, and keep its cache."""
        self.start = self._generate(self.request, max_new_tokens=1)
        self.start.show_warnings()

    def prefill(self) -> dict[str, float]:
        result = self._generate(self.request, max_new_tokens=1)
        stages = {name: getattr(result.timing, name) for name in ("encoder", "prefill", "first_token")}
        return {**stages, "selection": result.selection_seconds}

    def encoder_flops(self) -> int:
        with counting_encoder(self.runner.model) as counter:
            self.prefill()
        return counter.flops

    def decode(self, tokens: int) -> float:
        """Seconds a token. The first step, which lays the cache out for decoding, is not timed."""
        mask = pad(self.request["attention_mask"], (0, 1), value=1)
        turn = {"input_ids": self.start.output.sequences, "attention_mask": mask}
        cache = copy.deepcopy(self.start.cache)
        result = self._generate(turn, cache=cache, max_new_tokens=tokens + 1, prefill_chunk_size=None)
        return result.timing.decode / tokens

    def as_short(self) -> Arm:
        """The stock model on text that fills as much cache, row by row: the most that decoding could gain."""
        layers, last_word = layers_with_keys(self.start.cache), int(self.request["input_ids"][0, -1])
        held = torch.stack([(layer.positions[:, 0] >= 0).sum(dim=1).cpu() for layer in layers])
        lengths = held.float().mean(dim=0).round()
        mask = (
            (torch.arange(int(lengths.max())).flip(0) < lengths[:, None]).long().to(self.runner.model.device)
        )
        return Arm(self.runner, {"input_ids": mask * last_word, "attention_mask": mask})
