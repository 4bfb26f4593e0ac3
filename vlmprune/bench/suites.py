"""The benchmarks. Each yields a title and a table."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import torch

from vlmprune.api import last_report, pruned
from vlmprune.bench.measure import interleaved, median_with_interval, paired_ratio, peak_bytes
from vlmprune.bench.synthetic import TOKENS_PER_IMAGE, Shape
from vlmprune.engine.compat import CACHE_KEYWORD
from vlmprune.timing import timed_generate

Table = tuple[str, list[list[str]]]
Settings = dict[str, Any] | None
WORDS, DECODE_STEPS = 44, 24
CACHE_METHODS = ("lookm", "h2o", "snapkv", "window")


def _under(model: Any, plan: Settings) -> AbstractContextManager[Any]:
    return nullcontext() if plan is None else pruned(model, **plan)


def _first_token(model: Any, plan: Settings, request: dict[str, Any], backend: str = "sdpa") -> float:
    model.set_attn_implementation(backend)
    with _under(model, plan):
        return timed_generate(model, **request, max_new_tokens=1)[1].first_token


def _mib(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"


def tokens(shape: Shape, rounds: int) -> Iterator[Table]:
    model, fastv = shape.model(layers=32), {"method": "fastv", "k": 3, "keep": 0.5}
    for images, repeats in ((1, 3 * rounds), (5, rounds)):
        run = partial(_first_token, model, request=shape.request(images, WORDS))
        trials = {
            "stock SDPA": partial(run, None),
            "fastv keep=1.0": partial(run, {**fastv, "keep": 1.0}),
            "fastv on eager attention": partial(run, fastv, backend="eager"),
            "fastv": partial(run, fastv),
        }
        seconds = interleaved(trials, repeats)
        rows = [["", "first token", "speed-up", "peak memory"]]
        for name, trial in trials.items():
            speed_up = paired_ratio(seconds["stock SDPA"], seconds[name])
            rows.append(
                [name, f"{median(seconds[name]):.3f} s", speed_up, _mib(peak_bytes(trial, shape.device))]
            )
        ratio = last_report(model).flop_ratio
        yield (
            f"{images * TOKENS_PER_IMAGE} image tokens, 32 layers, {repeats} rounds; FLOP ratio {ratio:.2f}",
            rows,
        )


def overhead(shape: Shape, rounds: int) -> Iterator[Table]:
    """What the hooks add does not depend on the width, and a narrow model shows it above the noise."""
    narrow = replace(shape, width=64)
    model, repeats = narrow.model(layers=32), 20 * rounds
    run = partial(_first_token, model, request=narrow.request(1, WORDS))
    seconds = interleaved(
        {"stock": partial(run, None), "keep": partial(run, {"method": "fastv", "keep": 1.0})}, repeats
    )
    added = [1000 * (keep - stock) for keep, stock in zip(seconds["keep"], seconds["stock"], strict=True)]
    title = f"Milliseconds that keep=1.0 adds to the first token: 32 layers of width 64, {repeats} rounds"
    yield title, [[f"{TOKENS_PER_IMAGE} image tokens", median_with_interval(added)]]


def _decoder(model: Any, plan: Settings, request: dict[str, Any]) -> Callable[[], float]:
    """A trial that decodes from a copy of one prefill, and returns the seconds a token."""
    with _under(model, plan):
        start = model.generate(**request, max_new_tokens=1, return_dict_in_generate=True)

    def trial() -> float:
        ids, cache = start.sequences, {CACHE_KEYWORD: deepcopy(start[CACHE_KEYWORD])}
        with _under(model, plan):
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids), **cache}
            return timed_generate(model, **inputs, max_new_tokens=DECODE_STEPS + 1)[1].decode / DECODE_STEPS

    return trial


def cache(shape: Shape, rounds: int) -> Iterator[Table]:
    model, request = shape.model(layers=8), shape.request(6, WORDS)
    length = request["input_ids"].shape[1]
    plans: dict[str, Settings] = {
        "stock": None,
        **{name: {"method": name, "budget": 0.2} for name in CACHE_METHODS},
    }
    prefill = interleaved(
        {name: partial(_first_token, model, plan, request) for name, plan in plans.items()}, rounds
    )
    trials = {name: _decoder(model, plan, request) for name, plan in plans.items()}
    for name in CACHE_METHODS:
        trials[f"{name} grow"] = _decoder(model, {"method": name, "budget": 0.2, "decode": "grow"}, request)
    decode = interleaved(
        {**trials, "short": _decoder(model, None, shape.request(0, length // 5))}, 3 * rounds
    )

    rows = [["", "cache bytes", "prefill time", "decoding speed", 'with decode="grow"']]
    for name, plan in plans.items():
        share, grow = 1.0, "-"
        if plan is not None:
            trials[name]()
            report = last_report(
                model
            )  # after decoding, so with the spare slot; stock's is cut back to the prompt
            share = report.cache_bytes / report.stock_cache_bytes * (length + DECODE_STEPS + 1) / length
            grow = paired_ratio(decode["short"], decode[f"{name} grow"])
        speed = paired_ratio(decode["short"], decode[name])
        rows.append([name, f"{share:.1%}", paired_ratio(prefill[name], prefill["stock"]), speed, grow])
    title = (
        f"{length} prompt tokens, budget 20%, 8 layers. Bytes and prefill are against stock;\n"
        f"decoding is against a stock prompt of {length // 5} tokens "
        f"({median(decode['short']) * 1000:.1f} ms a token)"
    )
    yield title, rows


def memory(shape: Shape, rounds: int) -> Iterator[Table]:
    model, requests = shape.model(layers=2), [shape.request(6 * times, WORDS * times) for times in (1, 10)]
    cases: dict[str, tuple[Settings, int | None]] = {
        "stock": (None, None),
        "lookm budget=0.2": ({"method": "lookm", "budget": 0.2}, None),
        "snapkv budget=0.2": ({"method": "snapkv", "budget": 0.2}, None),
        "lookm budget=1024, chunks of 512": ({"method": "lookm", "budget": 1024}, 512),
    }
    rows = [["", *(f"{request['input_ids'].shape[1]} tokens" for request in requests), "growth"]]
    for name, (plan, chunk) in cases.items():
        run = partial(model.generate, max_new_tokens=1, prefill_chunk_size=chunk)
        with _under(model, plan):
            short, long = (peak_bytes(partial(run, **request), shape.device) for request in requests)
        rows.append([name, _mib(short), _mib(long), f"{long / short:.1f}x"])
    yield "Peak memory to the first token, 2 layers", rows


SUITES = {"tokens": tokens, "overhead": overhead, "cache": cache, "memory": memory}
