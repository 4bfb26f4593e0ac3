"""The one way in which the commands run a request, with or without a plan, and measure it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from vlmprune.api import last_report, pruned
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.engine.stopwatch import Stopwatch
from vlmprune.errors import collecting_warnings, warn
from vlmprune.io.answers import Answer, Decoder
from vlmprune.io.stopping import Stopping
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.features import Encoded
from vlmprune.measure.timing import Timing, timed_forward, timed_generate
from vlmprune.models import family_of
from vlmprune.models.base import Inputs
from vlmprune.models.layers import describe_layers, layers_with_keys, recurrent_states
from vlmprune.plan.plan import Plan
from vlmprune.report import Report


@dataclass(frozen=True)
class Result:
    output: Any  # transformers' own
    timing: Timing  # with the time that cached features once took
    selection_seconds: float  # the part of it that the plan spent on scoring and choosing
    report: Report | None  # None for the stock model
    flops: int
    warnings: list[str]

    @property
    def cache(self) -> Any:
        return cache_of(self.output)

    @property
    def key_value_bytes(self) -> int:
        """With recurrent states, and without bookkeeping or free slots."""
        held = [
            x
            for layer in layers_with_keys(self.cache)
            for x in (layer.tensors() if getattr(layer, "packed_width", 0) else (layer.keys, layer.values))
        ]
        return sum(x.nbytes for x in held + recurrent_states(self.cache))

    @property
    def cache_bytes(self) -> int:
        return self.report.cache_bytes if self.report else self.key_value_bytes

    def show_warnings(self) -> None:
        for message in self.warnings:
            warn(message)


def cache_of(output: Any) -> Any:
    return output.get(CACHE_KEYWORD)


class Runner:
    """For a model that no other thread is using, and that has no plan of its own."""

    def __init__(self, model: Any, processor: Any = None, encoder_cache: EncoderCache | None = None) -> None:
        """With an `encoder_cache`, requests are batches of one, and each image is encoded once."""
        self.model, self.processor, self.encoder_cache = model, processor, encoder_cache
        self.decoder = model.get_submodule(family_of(model).decoder_path)
        self._is_warm = False

    def generate(
        self, inputs: Inputs, plan: Plan | None = None, cache: Any = None, **settings: Any
    ) -> Result:
        """`settings` are for the model's `generate`, and `cache` is one to continue."""
        arguments = {**inputs, **settings, "return_dict_in_generate": True}
        if cache is not None:
            arguments[CACHE_KEYWORD] = cache
        return self._run(inputs, plan, lambda: timed_generate(self.model, self.decoder, arguments))

    def answer(
        self,
        inputs: Inputs,
        plan: Plan | None,
        decoder: Decoder,
        max_new_tokens: int | None,
        stops_loops: bool = True,
        **settings: Any,
    ) -> tuple[Answer, Result]:
        """Answer a batch of one without sampling, until an end token, a loop or the token limit."""
        stopping = Stopping(decoder, self.model.config, inputs, max_new_tokens, stops_loops)
        result = self.generate(inputs, plan, **stopping.settings(), do_sample=False, **settings)
        return stopping.answers(result.output.sequences)[0], result

    def forward(self, inputs: Inputs, plan: Plan | None = None) -> Result:
        return self._run(inputs, plan, lambda: timed_forward(self.model, {**inputs, "use_cache": True}))

    def warm_up(self, inputs: Inputs, plan: Plan | None = None) -> None:
        """Once, so that the first timed request does not pay for it. Only a GPU needs true shapes."""
        if self._is_warm:
            return
        if self.model.device.type == "cpu":
            ids = inputs["input_ids"].new_ones(1, 8)
            inputs, plan = {"input_ids": ids - 1, "attention_mask": ids}, None
        request = {name: value for name, value in inputs.items() if name != "labels"}
        Runner(self.model, self.processor).generate(request, plan, max_new_tokens=2)
        self._is_warm = True

    @contextmanager
    def attention(self, backend: str | None) -> Iterator[None]:
        """Run the decoder on another attention backend; None keeps its own."""
        own = self.decoder.config._attn_implementation
        self.decoder.config._attn_implementation = backend or own
        try:
            yield
        finally:
            self.decoder.config._attn_implementation = own

    def _run(self, inputs: Inputs, plan: Plan | None, call: Callable[[], tuple[Any, Timing]]) -> Result:
        model, layers = self.model, describe_layers(self.decoder)
        plan = plan and plan.fitted(family_of(model), len(layers), model.config)
        if plan is not None and plan.quantiser is not None:
            for head_dim in {layer.head_dim for layer in layers if layer.has_keys}:
                plan.quantiser.warm_up(head_dim, model.device)
        replaying: AbstractContextManager[list[Encoded]] = nullcontext([])
        if self.encoder_cache is not None:
            replaying = self.encoder_cache.replaying(inputs, plan)
        with (
            replaying as encoded,
            nullcontext() if plan is None else pruned(model, plan.methods, processor=self.processor),
            collecting_warnings() as warned,
            torch.no_grad(),
            Stopwatch() as selection,
        ):
            output, timing = call()
        timing = replace(timing, encoder=timing.encoder + sum(x.seconds for x in encoded))
        seconds = selection.seconds() + sum(x.selection_seconds for x in encoded)
        report, (rows, width) = last_report(model) if plan else None, inputs["input_ids"].shape
        flops = report.flops if report else rows * sum(layer.flops(width) for layer in layers)
        return Result(output, timing, seconds, report, flops, warned)
