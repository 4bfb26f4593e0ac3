"""A request that is ready for the model, and its answers as they grow."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from vlmprune.engine.drafting.drafter import Drafter
from vlmprune.engine.hf.batching import Continuation
from vlmprune.io.answers import Decoder
from vlmprune.io.schema import Schema
from vlmprune.io.stopping import CHECK_INTERVAL, is_looping
from vlmprune.report import Report
from vlmprune.serving.local.protocol import ChatRequest
from vlmprune.serving.local.reuse import PromptKey
from vlmprune.serving.local.sampling import Sampler
from vlmprune.serving.local.text import TextStream

LOWEST_LOGPROB = -9999.0  # as in OpenAI's API, because JSON has no infinity


class Delta(NamedTuple):
    """What one token has added to an answer."""

    choice: int
    reasoning: str
    content: str
    logprobs: list[tuple[int, float]]  # if they were asked for: the token's own, and then the likeliest
    finish_reason: str | None


@dataclass(eq=False)
class Job:
    """Other threads only read it, once it is done, and set `is_cancelled`."""

    name: str
    request: ChatRequest  # without its messages
    inputs: Any  # the processor's output, on the CPU; None once the prompt has run
    key: PromptKey
    limit: int  # the most tokens in each answer
    decoder: Decoder
    sampling: dict[str, Any]
    biases: dict[int, float]
    schema: Schema | None
    prediction: list[int]
    drafters: list[Drafter]  # one for each answer
    notes: list[str]
    notify: Callable[["Job"], None] = lambda job: None  # called by the scheduler after each change
    arrival: float = field(default_factory=time.monotonic)
    is_cancelled: bool = False
    is_done: bool = False
    error: Exception | None = None
    # Set by the scheduler:
    choices: list["Choice"] = field(default_factory=list)
    continuations: list[Continuation] = field(default_factory=list)
    deltas: list[Delta] = field(default_factory=list)
    audit_inputs: Any = None  # the `inputs`, if the answer will be audited
    report: Report | None = None
    cached_tokens: int = 0
    uses_prediction: bool = False
    reserved_bytes: int = 0
    reserved_until: int = 0  # the length of answer that those bytes cover

    @property
    def prompt_tokens(self) -> int:
        return len(self.key.tokens)


class Choice:
    """One of a job's answers. Called with logits, it returns the next token, or None if that one ends it."""

    def __init__(self, job: Job, number: int, sampler: Sampler) -> None:
        request, self.decoder = job.request, job.decoder
        self.number, self.sampler, self.limit, self.deltas = number, sampler, job.limit, job.deltas
        self.ends = () if request.ignore_eos else job.decoder.ends
        self.top_logprobs = (request.top_logprobs or 0) if request.logprobs else None
        # A schema leaves no room for reasoning, even if the template has opened one.
        prompt = None if job.schema else job.inputs["input_ids"][0].tolist()
        self.stream = TextStream(
            job.decoder, prompt, request.stop or (), bool(request.include_stop_str_in_output)
        )
        self.tokens: list[int] = []
        self.reasoning_tokens = 0
        self.error: Exception | None = None

    def __call__(self, logits: Tensor) -> int | None:
        try:
            token = self.sampler(logits)
        except ValueError as error:  # it is this request's alone, and the rest of the batch goes on
            self.error = error
            return None
        self.tokens.append(token)
        is_end = token in self.ends
        is_due = bool(self.ends) and len(self.tokens) % CHECK_INTERVAL == 0
        is_cut = len(self.tokens) >= self.limit or (is_due and is_looping(self.tokens, self.decoder.spelled))
        reasoning, content = self.stream.add(None if is_end else token, is_end or is_cut)
        self.reasoning_tokens += self.stream.is_reasoning
        reason = "stop" if is_end or self.stream.has_stopped else "length" if is_cut else None
        logprobs = [] if is_end or self.top_logprobs is None else _logprobs(logits, token, self.top_logprobs)
        self.deltas.append(Delta(self.number, reasoning, content, logprobs, reason))
        return None if reason else token


def _logprobs(logits: Tensor, token: int, count: int) -> list[tuple[int, float]]:
    """The model's own, before any bias, penalty or temperature."""
    logprobs = logits.log_softmax(dim=0).clamp_(min=LOWEST_LOGPROB)
    values, tokens = logprobs.topk(min(count, len(logprobs)))
    return [(token, float(logprobs[token])), *zip(tokens.tolist(), values.tolist(), strict=True)]
