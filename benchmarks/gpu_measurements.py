"""What the GPU benchmark measures. Each measurement yields its result so far, whenever it has more."""

import gc
import re
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import pairwise
from statistics import median
from typing import Any

import torch
from transformers import CompileConfig

from benchmarks.cuda_graphs import counting_graphs
from vlmprune.api import pruned
from vlmprune.apps.bench.arms import GREEDY, Arm
from vlmprune.apps.bench.drafts import DraftRequest, measure_drafts, summarise_drafts
from vlmprune.apps.bench.measure import Spread, paired_ratio, peak_bytes, shuffled_rounds, spread
from vlmprune.apps.bench.run import STAGES, total_flop_ratio
from vlmprune.apps.bench.shapes import SHAPES, PageShape, Shape
from vlmprune.io.loading import pick_dtype
from vlmprune.measure.runner import Runner
from vlmprune.measure.timing import clock
from vlmprune.methods import METHODS
from vlmprune.plan.plan import make_plan

Results = Iterator[dict[str, Any]]
STOCK, MAIN_SHAPE, DECODING_BATCH = "stock", "llava-next", 8
# Each request has an image's height and width, and a number of words. The longest is first, so that stock's
# static cache is allocated once. It is repeated last, when a graph for dynamic lengths may serve it.
REQUESTS = (((672, 672), 140), ((672, 672), 44), ((672, 672), 90), ((336, 672), 60), ((672, 672), 140))


class Measurements:
    """Measures models at their true size, or tiny ones in a rehearsal. It holds one model at a time."""

    def __init__(self, device: torch.device, is_rehearsal: bool) -> None:
        self.device, self.is_rehearsal = device, is_rehearsal
        self.dtype = pick_dtype("auto", device)
        self.rounds, self.tokens = (1, 3) if is_rehearsal else (9, 24)
        self._models: dict[str, Any] = {}

    def steps(self, part: str) -> dict[str, Callable[[], Results]]:
        """Return the measurements of one part, by name."""
        gc.freeze()  # Otherwise each garbage collection would scan everything that has been imported.

        def names(*stages: str) -> list[str]:
            return [name for stage in stages for name, method in METHODS.items() if method.stage == stage]

        if part == "first-token":
            return {name: partial(self.first_token, name) for name in names("tokens", "auto")}
        if part == "pages":
            return {
                f"{name}, {shape}": partial(self.first_token, name, shape)
                for shape in ("qwen3-vl", "qwen3.5")
                for name in ("pixelprune", "ink", "auto")
            }
        if part == "decoding":
            return {name: partial(self.decoding, name) for name in (*names("cache"), "stock")}
        if part == "drafts":
            return {f"batch {batch}": partial(self.drafts, batch) for batch in (1, DECODING_BATCH)}
        if part == "prefill":
            return {name: partial(self.first_token, name) for name in names("cache", "vision")}
        if part == "shapes":
            requests = [
                ("llava-next", 4),
                ("onevision", 1),
                ("onevision", 4),
                ("llava-1.5", 1),
                ("llava-1.5", 4),
            ]
            steps: dict[str, Callable[[], Results]] = {
                f"{name}, {shape}, batch {batch}": partial(self.first_token, name, shape, batch)
                for shape, batch in requests
                for name in ("fastv", "auto", "lookm")
            }
            steps["auto, llava-1.5, 64 frames"] = partial(self.first_token, "auto", "llava-1.5", 1, 64)
            return steps
        method = part.removeprefix("compiled-")
        return {method: partial(self.compiled, method)}

    def shape(self, name: str) -> Shape:
        if not self.is_rehearsal:
            return next(x for size, x in SHAPES.items() if re.fullmatch(rf"{name}-\d+b", size))
        small = SHAPES[f"{name}-cpu"].narrowed(64)
        if isinstance(small, PageShape):
            return replace(small, layers=4, tower=small.tower | {"depth": 1}, area=small.area // 4)
        return replace(small, layers=4, tower=small.tower | {"patch_size": small.tower["image_size"] // 4})

    def model(self, name: str) -> Any:
        if name not in self._models:
            self._models.clear()
            self._models[name] = self.shape(name).model(self.device, self.dtype)
        return self._models[name]

    def arm(self, method: str, shape: str, batch: int, pictures: int | None = None) -> Arm:
        model, own = self.model(shape), self.shape(shape)
        request = replace(own, pictures=pictures or own.pictures).request(model, batch)
        return Arm(Runner(model), request, None if method == STOCK else make_plan(method, None, {}))

    def drafts(self, batch: int) -> Results:
        arm, requests = self.arm(STOCK, MAIN_SHAPE, batch), []
        settings = {"max_new_tokens": 8 * self.tokens, "eos_token_id": None}
        for _ in range(self.rounds // 3 + 2):  # The first round is the warm-up.
            requests.append(measure_drafts(arm.runner, DraftRequest("", arm.request, settings.copy), True))
            yield {"drafts": summarise_drafts(requests[1:])}

    def first_token(
        self, method: str, shape: str = MAIN_SHAPE, batch: int = 1, pictures: int | None = None
    ) -> Results:
        own = self.arm(method, shape, batch, pictures)
        arms, peaks = {STOCK: Arm(own.runner, own.request), "pruned": own}, {}
        for name, arm in arms.items():
            arm.prefill()  # This warm-up keeps Triton's compiling and tuning out of the timings.
            peaks[name] = peak_bytes(arm.prefill, self.device) if self.device.type == "cuda" else None
        own.prepare()
        report = own.start.report
        assert report is not None
        del own.start
        runs = shuffled_rounds({name: arm.prefill for name, arm in arms.items()}, self.rounds)
        seconds = {name: {x: [run[x] for run in runs[name]] for x in STAGES} for name in arms}
        speed = {x: paired_ratio(seconds[STOCK][x], seconds["pruned"][x]) for x in ("first_token", "prefill")}
        ratios = {"first_token": report.flop_ratio, "prefill": report.flop_ratio}
        if isinstance(self.shape(shape), PageShape):
            ratios["first_token"] = total_flop_ratio(report, *(arm.encoder_flops() for arm in arms.values()))
        yield {
            "plan": report.plan,
            "tokens": _lengths(own.request),
            "seconds": {name: {x: spread(values) for x, values in seconds[name].items()} for name in arms},
            "peak_bytes": peaks,
            "speed_up": speed,
            "flop_ratio": ratios["first_token"],
            "of_flop_ratio": {x: _divided(ratio, ratios[x]) for x, ratio in speed.items()},
        }

    def decoding(self, method: str) -> Results:
        """Time decoding. Stock is measured separately, because its cache needs the most GPU memory."""
        arms = {"own": self.arm(method, MAIN_SHAPE, DECODING_BATCH)}
        arms["own"].prepare()
        if method != STOCK:
            arms["limit"] = arms["own"].as_short()
            arms["limit"].prepare()
        trials = {name: partial(arm.decode, self.tokens) for name, arm in arms.items()}
        seconds = {name: x[1:] for name, x in shuffled_rounds(trials, self.rounds + 1).items()}
        yield {
            "tokens": _lengths(arms["own"].request),
            "cache_bytes": arms["own"].start.cache_bytes,
            "per_token": {name: spread(values) for name, values in seconds.items()},
            "of_limit": paired_ratio(seconds["limit"], seconds["own"]) if "limit" in arms else None,
        }

    def compiled(self, method: str) -> Results:
        """Answer each request uncompiled, and then twice compiled. The second pass should reuse graphs."""
        model, shape = self.model(MAIN_SHAPE), self.shape(MAIN_SHAPE)
        requests = [shape.request_of(model, [(1, size, words)]) for size, words in REQUESTS]
        config = CompileConfig(backend="eager", mode=None) if self.is_rehearsal else CompileConfig()
        compiling = {"compile_config": config} | (
            {"cache_implementation": "static"} if method == STOCK else {}
        )
        result: dict[str, Any] = {"tokens": [_lengths(request)[0] for request in requests]}
        # The plan stays attached, as detaching it frees the memory that graphs were recorded on.
        with nullcontext() if method == STOCK else pruned(model, method):
            for name, settings in (("plain", {}), ("first_pass", compiling), ("second_pass", compiling)):
                for request in requests:
                    result.setdefault(name, []).append(self._answer(model, request, settings))
                    yield result
        plain, compiled = ([x["per_token"] for x in result[name]] for name in ("plain", "second_pass"))
        yield {**result, "speed_up": paired_ratio(plain, compiled)}

    def _answer(self, model: Any, request: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        def on_logits(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            times.append(clock(self.device))
            return scores

        times = [clock(self.device)]
        with counting_graphs() as graphs:
            model.generate(
                **request, **GREEDY, **settings, max_new_tokens=self.tokens, logits_processor=[on_logits]
            )
        first, *steps = (later - earlier for earlier, later in pairwise(times))
        return {"first_token": first, "decoding": sum(steps), "per_token": median(steps), "graphs": graphs}


def _lengths(request: Any) -> list[int]:
    return list(request["attention_mask"].sum(dim=1).tolist())


def _divided(figure: Spread, divisor: float) -> Spread:
    return {name: value / divisor for name, value in figure.items()}
