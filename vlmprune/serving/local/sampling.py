"""Choosing an answer's next token from its logits, by the settings of its request."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from vlmprune.errors import InputError
from vlmprune.serving.local.protocol import BadField, ChatRequest

LEAST_TEMPERATURE = 1e-5  # dividing by a lower one would overflow, and it means greedy decoding anyway
# A checkpoint may set these, and a request cannot.
OTHER_CUTOFFS = ("typical_p", "epsilon_cutoff", "eta_cutoff", "top_h")
Processor = Callable[[Tensor, Tensor], Tensor]  # a transformers logits processor


def sampling_settings(request: ChatRequest, defaults: Any) -> dict[str, Any]:
    """The arguments for `generate`. The checkpoint's `defaults` fill in what the request leaves out.

    A request's temperature replaces all of the checkpoint's sampling settings, because a checkpoint that
    ships with `top_k=1` would otherwise stay greedy.
    """
    settings: dict[str, Any] = {"do_sample": bool(defaults.do_sample)}
    if request.temperature is not None:
        settings = {"do_sample": request.temperature >= LEAST_TEMPERATURE}
        if settings["do_sample"]:
            settings |= {"temperature": request.temperature, "top_k": 0, "top_p": 1.0, "min_p": None}
            settings |= {name: None for name in OTHER_CUTOFFS if hasattr(defaults, name)}
    if settings["do_sample"]:
        top_k = None if request.top_k is None else min(max(0, request.top_k), 2**31)
        given = {"top_k": top_k, "top_p": request.top_p, "min_p": request.min_p}
        settings |= {name: value for name, value in given.items() if value is not None}
    if request.repetition_penalty is not None:
        settings["repetition_penalty"] = request.repetition_penalty
    return settings


def token_biases(request: ChatRequest, vocabulary_size: int) -> dict[int, float]:
    for token in request.logit_bias or ():
        if not (token.isdecimal() and len(token) < 10 and int(token) < vocabulary_size):
            raise BadField(
                "logit_bias", f"its keys must be token ids from 0 to {vocabulary_size - 1}, not {token!r:.40}"
            )
    return {int(token): bias for token, bias in (request.logit_bias or {}).items()}


class Adjustments:
    """OpenAI's `logit_bias` and penalties, as a logits processor. The penalties count only the answer."""

    def __init__(self, request: ChatRequest, biases: dict[int, float], prompt_width: int) -> None:
        self.frequency, self.presence = request.frequency_penalty or 0, request.presence_penalty or 0
        self.biases, self.prompt_width = biases, prompt_width
        self._bias: Tensor | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self._bias is None:
            self._bias = torch.zeros_like(scores[0])
            self._bias[list(self.biases)] = scores.new_tensor(list(self.biases.values()))
        counts = torch.bincount(input_ids[0, self.prompt_width :], minlength=scores.shape[1])
        return scores + self._bias - self.frequency * counts - self.presence * (counts > 0)


class Sampler:
    """For one answer. It has a generator of its own, so that no other request can change its samples."""

    def __init__(
        self, model: Any, prompt: Tensor, settings: dict[str, Any], own: Sequence[Processor], seed: int | None
    ) -> None:
        """The `own` processors run after the penalties of `settings`, and before its temperature."""
        self.ids, self.generator = prompt.to(model.device), None
        # transformers hands a custom decoding loop the processors that its own loop would apply.
        self.processors = model.generate(
            input_ids=torch.zeros_like(self.ids),
            attention_mask=torch.ones_like(self.ids),
            **settings,
            num_beams=1,
            num_return_sequences=1,
            logits_processor=list(own),
            custom_generate=_processors,
            pruning=False,
        )
        if settings["do_sample"]:
            self.generator = torch.Generator()
            self.generator.manual_seed(self.generator.seed() if seed is None else seed % 2**63)

    def __call__(self, logits: Tensor) -> int:
        scores = logits[None].to(self.ids.device)
        for processor in self.processors:
            scores = processor(self.ids, scores)
        best, token = scores[0].max(dim=0)
        if not best.isfinite():
            raise InputError("no token can follow: the settings forbid them all, or the logits overflowed")
        if self.generator is not None:
            token = torch.multinomial(scores[0].softmax(dim=0).cpu(), 1, generator=self.generator)
        if self.processors:
            self.ids = torch.cat([self.ids, token.to(self.ids).view(1, 1)], dim=1)
        return int(token)


def _processors(model: Any, input_ids: Tensor, logits_processor: Any, **_: Any) -> list[Processor]:
    return list(logits_processor)
