"""Timing the stages of one request."""

import time
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Timing:
    """In seconds. `encoder` runs to the decoder's start, and `prefill` from there to the first logits."""

    encoder: float
    prefill: float
    decode: float
    decode_steps: int

    @property
    def first_token(self) -> float:
        return self.encoder + self.prefill

    @property
    def per_token(self) -> float | None:
        return self.decode / self.decode_steps if self.decode_steps else None


def clock(device: torch.device) -> float:
    """The time, once the device has finished what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def timed_forward(model: Any, arguments: dict[str, Any]) -> tuple[Any, Timing]:
    began = clock(model.device)
    output = model(**arguments)
    return output, Timing(0, clock(model.device) - began, 0, 0)


def timed_generate(model: Any, decoder: Any, arguments: dict[str, Any]) -> tuple[Any, Timing]:
    now = partial(clock, model.device)

    def on_decoder(*_: object) -> None:
        if not decoder_began:
            decoder_began.append(now())

    def on_logits(input_ids: Tensor, scores: Tensor) -> Tensor:
        logits_at.append(now())
        return scores

    decoder_began: list[float] = []
    logits_at: list[float] = []
    processors = [*arguments.get("logits_processor", ()), on_logits]
    with decoder.register_forward_pre_hook(on_decoder):
        began = now()
        output = model.generate(**{**arguments, "logits_processor": processors})
    stages = decoder_began[0] - began, logits_at[0] - decoder_began[0], logits_at[-1] - logits_at[0]
    return output, Timing(*stages, decode_steps=len(logits_at) - 1)
