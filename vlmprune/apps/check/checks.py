"""Each check compares a pruned run with a reference, or counts what is in the cache."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.api import BY_TOKEN
from vlmprune.apps.check import vision
from vlmprune.apps.check.reference import forced, logits_of, reference
from vlmprune.errors import first_line
from vlmprune.io.chat import Part, Turn, chat_inputs, placed
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.runner import Result, Runner, cache_of
from vlmprune.methods import METHODS, CacheMethod, FastV
from vlmprune.methods.cache.kivi import CHANNELS
from vlmprune.methods.cache.quantising import BLOCK
from vlmprune.models import family_of
from vlmprune.models.base import IMAGE, Family
from vlmprune.models.layers import describe_layers, layers_with_keys
from vlmprune.plan.cuts import place_cuts
from vlmprune.plan.plan import Plan, make_plan

QUESTION, LONGER = (
    "What is in this picture?",
    "Look closely, and say in a few plain words what is in this picture.",
)
STEPS, BUDGET = 4, 12
BITS = 2  # so few that quantising moves the logits far more than 16-bit arithmetic does
# Two right runs differ by rounding, as the stock model does on two backends. This is the leeway on that.
LEEWAY, LEAST_TOLERANCE = 4, 1e-4


@dataclass(frozen=True)
class Outcome:
    name: str
    passed: bool
    detail: str


def run_checks(model: Any, processor: Any, image: Part, plan: Plan | None = None) -> Iterator[Outcome]:
    """Those of the set-up, and then those of a fitted `plan`."""
    family = family_of(model)(model, processor)

    def inputs(*questions: str, other: Part = image) -> Any:
        chats = [(Turn("user", (other if i else image, x)),) for i, x in enumerate(questions)]
        return placed(chat_inputs(processor, model.config, chats), model.device, model.dtype)

    solo = inputs(QUESTION)
    batch, features = inputs(QUESTION, LONGER), EncoderCache(family)
    with features.replaying(solo):  # also for the batch, which shows the same image twice
        checks = Checks(Runner(model), solo)
        cache_methods = [
            name for name, method in METHODS.items() if issubclass(method, CacheMethod) and method.is_builtin
        ]
        named: dict[str, Callable[[], tuple[bool, str]]] = {
            "keep=1.0 equals stock": checks.keeps_everything,
            "fastv equals stock with its dropped keys masked": checks.drops_as_masking,
            "fastv keeps the most attended tokens": checks.keeps_the_attended,
            "h2o equals stock with its evicted keys masked": checks.evicts_as_masking,
            **{f"{name} holds its budget": partial(checks.holds_budget, name) for name in cache_methods},
            "a padded row equals its solo run": partial(checks.pads, batch),
            "a second turn continues the cache": checks.continues,
            "unprune restores the model": checks.restores,
        }
        yield from _outcomes(named)
    # These run the encoder itself, on enough images to fill a block of the quantised cache.
    count = math.ceil(BLOCK / sum(visual.tokens for visual in features.visuals(solo)))
    chat = (Turn("user", (*(_grainy(image, seed) for seed in range(count)), QUESTION)),)
    grainy = Checks(
        checks.runner, placed(chat_inputs(processor, model.config, [chat]), model.device, model.dtype)
    )
    named = {"kivi equals stock with its image entries rounded": grainy.quantises_as_rounding}
    for name, probe in vision.PROBES.items():
        if not (probing := make_plan(probe, None, {})).misfit(type(family)):
            named[name] = partial(grainy.encodes_as_stock, family, probing)
    yield from _outcomes(named)
    if plan is not None:  # with the encoder itself, which the plan may act in
        named = {"the plan treats a padded row as it does alone": partial(checks.pads_under, plan, batch)}
        if not all(method.is_builtin for method in plan.methods):
            others = inputs(QUESTION, LONGER, other=_turned(image))
            named |= {
                "the plan ignores the other rows of a batch": partial(checks.pads_under, plan, others),
                "what the plan keeps does not depend on the answer": partial(checks.is_causal, plan),
                "the plan holds its budget": partial(checks.holds_sizes, plan),
            }
        yield from _outcomes(named)


def _turned(image: Part) -> Part:
    assert isinstance(image, Image.Image)
    return ImageOps.invert(image.rotate(180))


def _grainy(image: Part, seed: int) -> Part:
    """The image with noise, so that no two of its patches are equal."""
    assert isinstance(image, Image.Image)
    noise = np.random.default_rng(seed).integers(256, size=(48, 64, 3), dtype=np.uint8)
    return Image.blend(image.convert("RGB"), Image.fromarray(noise).resize(image.size), 0.3)


def _outcomes(named: Mapping[str, Callable[[], tuple[bool, str]]]) -> Iterator[Outcome]:
    for name, check in named.items():
        try:
            yield Outcome(name, *check())
        except Exception as error:  # one fault should not hide the state of the rest
            yield Outcome(name, False, f"{type(error).__name__}: {first_line(error)}")


def _distance(logits: Tensor, expected: Tensor) -> float:
    return float((logits - expected).norm() / (expected - expected.mean(dim=1, keepdim=True)).norm())


class Checks:
    def __init__(self, runner: Runner, inputs: Any) -> None:
        self.runner, self.inputs = runner, inputs
        self.length, self.layers = inputs["input_ids"].shape[1], describe_layers(runner.decoder)
        (cut,) = place_cuts(FastV(k=min(3, len(self.layers) - 1)), self.layers)
        self.k, self.scoring_layer = cut.layer, cut.reads or 0
        self.answer = inputs["input_ids"][0, -STEPS:].tolist()  # any words will do
        self.stock = logits_of(forced(runner, inputs, self.answer))
        eager, self.attention = reference(runner, inputs, self.answer)
        rounding = max(_distance(self.stock, eager), torch.finfo(runner.model.dtype).eps)
        self.tolerance = max(LEAST_TOLERANCE, LEEWAY * rounding)

    def _run(self, method: str, inputs: Any = None, **options: Any) -> Result:
        return forced(self.runner, inputs or self.inputs, self.answer, make_plan(method, None, options))

    def _compare(self, logits: Tensor, expected: Tensor, is_pruned: bool = True) -> tuple[bool, str]:
        error, effect = _distance(logits, expected), _distance(self.stock[-len(expected) :], expected)
        detail = f"logits differ by {error:.1e}, and {self.tolerance:.1e} is allowed"
        if not is_pruned:
            return error <= self.tolerance, detail
        # Or a model that removed nothing could pass.
        return error <= self.tolerance and error < effect, f"{detail}; pruning moves them by {effect:.1e}"

    def keeps_everything(self) -> tuple[bool, str]:
        return self._compare(logits_of(self._run("fastv", k=self.k, keep=1.0)), self.stock, is_pruned=False)

    def _fastv(self) -> tuple[Tensor, list[int], list[int]]:
        """Its logits, and the positions of all image tokens and of those kept."""
        result = self._run("fastv", k=self.k, keep=0.25)
        assert result.report is not None
        logits, images = logits_of(result), result.report.rows[0].images
        every = [position for image in images for position in image.positions()]
        return logits, every, [position for image in images for position in image.kept_positions]

    def drops_as_masking(self) -> tuple[bool, str]:
        logits, every, kept = self._fastv()
        dropped = torch.tensor(sorted(set(every) - set(kept)))

        def hidden(layer: int, keys: int) -> Tensor | None:
            return torch.isin(torch.arange(keys), dropped)[None] if layer >= self.k else None

        return self._compare(logits, reference(self.runner, self.inputs, self.answer, hidden)[0])

    def keeps_the_attended(self) -> tuple[bool, str]:
        _, every, kept = self._fastv()
        attention = self.attention[self.scoring_layer]
        best, held = float(attention[every].topk(len(kept)).values.sum()), float(attention[kept].sum())
        share = held / best if best else 1
        detail = f"{len(kept)} of {len(every)} tokens, with {share:.2%} of the most attention possible"
        return len(kept) == round(len(every) / 4) and held >= 0.99 * best, detail

    def _watched(self, plan: Plan) -> tuple[Result, list[list[Tensor]]]:
        """The result, and the positions that each layer with keys held after each call."""
        held: list[list[Tensor]] = []

        def note(module: Any, args: Any, output: Any) -> None:
            held.append([layer.positions[0].cpu() for layer in layers_with_keys(cache_of(output))])

        with self.runner.model.register_forward_hook(note):
            return forced(self.runner, self.inputs, self.answer, plan), held

    def evicts_as_masking(self) -> tuple[bool, str]:
        result, held = self._watched(make_plan("h2o", None, {"budget": max(BUDGET, self.length // 4)}))

        def hidden(layer: int, keys: int) -> Tensor | None:
            if keys == self.length or (source := self.layers[layer].source) is None:
                return None
            positions = held[keys - self.length - 1][self.layers[source].rank]
            return torch.ones(len(positions), keys, dtype=torch.bool).scatter_(1, positions, False)

        expected, _ = reference(self.runner, self.inputs, self.answer, hidden)
        return self._compare(logits_of(result), expected)

    def quantises_as_rounding(self) -> tuple[bool, str]:
        """A number may round either way, so stock goes on with the stored ones, once they are found near."""
        result, errors = self._run("kivi", bits=BITS), list[float]()

        def round_entries(cache: Any) -> None:
            for stock, own in zip(layers_with_keys(cache), layers_with_keys(result.cache), strict=True):
                if not (count := getattr(own, "packed_width", 0)):
                    continue
                places, width = own.positions[0, 0, :count].to(stock.keys.device), stock.values.shape[3]
                sharing = (2, BLOCK), (3, width if width % CHANNELS else CHANNELS)  # numbers with one range
                for name, (axis, size) in zip(("keys", "values"), sharing, strict=True):
                    exact, stored = getattr(stock, name)[:, :, places], getattr(own, name)[:, :, :count]
                    low, high = exact.float().unflatten(axis, (-1, size)).aminmax(dim=axis + 1)
                    steps = (high - low).norm() * size**0.5 / (2**BITS - 1)
                    errors.append(float((stored.float() - exact).norm() / steps))
                    getattr(stock, name)[:, :, places] = stored

        expected, _ = reference(self.runner, self.inputs, self.answer, after_prompt=round_entries)
        if not errors:
            return all(x.slides for x in self.layers if x.has_keys), "no entry was quantised"
        passed, detail = self._compare(logits_of(result), expected)
        return passed and max(errors) <= 0.5, f"entries are off by {max(errors):.2f} of a step; {detail}"

    def encodes_as_stock(self, family: Family, plan: Plan) -> tuple[bool, str]:
        tower = family.tower(IMAGE)
        with vision.recording(tower) as survivors:
            result = forced(self.runner, self.inputs, self.answer, plan)
        assert result.report is not None
        logits, images = logits_of(result), result.report.rows[0].images
        if result.report.reason and not isinstance(plan.vision, vision.Merging):  # as for a single tile
            passed, detail = self._compare(logits, self.stock, is_pruned=False)
            return passed, f"there is nothing to leave out at this image size; {detail}"
        dropped = [x for image in images for x in set(image.positions()) - set(image.kept_positions)]
        encoder: AbstractContextManager[None] = nullcontext()
        if isinstance(plan.vision, vision.Merging):
            encoder = vision.averaging(tower)
        elif isinstance(plan.vision, vision.Dropping):
            with vision.recording(tower) as patches:
                forced(self.runner, self.inputs, self.answer[:1])
            encoder = vision.masking(tower, torch.cat(patches), torch.cat(survivors))

        def hidden(layer: int, keys: int) -> Tensor | None:
            return torch.isin(torch.arange(keys), torch.tensor(dropped))[None] if dropped else None

        with encoder:
            expected, _ = reference(self.runner, self.inputs, self.answer, hidden)
        passed, detail = self._compare(logits, expected)
        if self.runner.model.dtype == torch.float32:
            return passed, detail
        # The tolerance knows only the decoder's rounding, and in 16 bits the encoder adds its own.
        return passed or _distance(logits, expected) < _distance(self.stock, expected) / 2, detail

    def holds_budget(self, method: str) -> tuple[bool, str]:
        result, held = self._watched(make_plan(method, None, {"budget": BUDGET}))
        most = max(positions.shape[1] for call in held for positions in call)
        tensors = [x for layer in layers_with_keys(result.cache) for x in (layer.keys, layer.values)]
        slots = max(x.untyped_storage().nbytes() // x[:, :, 0].nbytes for x in tensors)
        detail = f"at most {most} entries of {BUDGET} after each call, in storage for {slots}"
        return most == BUDGET and slots <= BUDGET + 1, detail  # decoding keeps one slot free

    def pads(self, batch: Any) -> tuple[bool, str]:
        # These two never choose by a score, which rounding could tip.
        plan = partial(self._run, "grid+window", k=self.k, keep=0.25, budget=max(BUDGET, self.length // 2))
        return self._compare(logits_of(plan(batch)), logits_of(plan()))

    def pads_under(self, plan: Plan, batch: Any) -> tuple[bool, str]:
        padded, solo = (logits_of(forced(self.runner, x, self.answer, plan)) for x in (batch, self.inputs))
        passed, detail = self._compare(padded, solo, is_pruned=False)
        if passed or self.runner.model.dtype == torch.float32:
            return passed, detail
        # In 16 bits, rounding can tip a near tie between tokens. That must matter less than pruning does.
        effect = _distance(self.stock, solo)
        return _distance(padded, solo) < effect, f"{detail}; pruning moves them by {effect:.1e}"

    def is_causal(self, plan: Plan) -> tuple[bool, str]:
        """Each of two answers is given whole, after the prompt, as in training."""
        firsts, kept = [], []
        for answer in (self.answer, self.answer[::-1]):
            inputs = {
                x: pad(self.inputs[x], (0, STEPS), value=x == "attention_mask")
                for x in BY_TOKEN
                if x in self.inputs
            }
            inputs["input_ids"][0, -STEPS:] = inputs["input_ids"].new_tensor(answer)
            inputs["labels"] = pad(inputs["input_ids"][:, -STEPS:], (self.length, 0), value=-100)
            result = self.runner.forward({**self.inputs, **inputs}, plan)
            assert result.report is not None
            firsts.append(result.output.logits[:, -STEPS - 1].float().cpu())
            kept.append([image.kept_indices for image in result.report.rows[0].images])
        if kept[0] != kept[1]:
            return (
                False,
                "two answers left different image tokens: a method must keep no state between calls, and "
                "must seed its random choices",
            )
        return self._compare(firsts[0], firsts[1], is_pruned=False)

    def holds_sizes(self, plan: Plan) -> tuple[bool, str]:
        (result, held), found, passed = self._watched(plan), [], True
        report = result.report
        assert report is not None
        if plan.tokens is not None and plan.tokens.per is None and not plan.tokens.follows_print:
            wanted = plan.tokens.survivors(report.image_tokens_in)
            found.append(f"{report.image_tokens_out} image tokens stay, and keep allows {wanted}")
            passed = report.image_tokens_out <= wanted
        if (bound := plan.bound) is not None:
            budgets = bound.layer_budgets(bound.budget_for(self.length), len(held[0]))
            calls = held if plan.evicts_while_decoding else held[:1]
            over = max(x.shape[1] - most for call in calls for x, most in zip(call, budgets, strict=True))
            found.append(f"the fullest layer is {max(0, over)} entries over its budget")
            passed = passed and over <= 0
        return passed, "; ".join(found) or "it has no budget for a whole prompt to check"

    def continues(self) -> tuple[bool, str]:
        plan = make_plan("grid", None, {"k": self.k, "keep": 0.25})
        whole, first = (forced(self.runner, self.inputs, x, plan) for x in (self.answer, self.answer[:1]))
        ids = torch.cat(
            [first.output.sequences, first.output.sequences.new_tensor([self.answer[1:2]])], dim=1
        )
        turn = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        second = forced(self.runner, turn, self.answer[2:], plan, first.cache)
        return self._compare(logits_of(second), logits_of(whole)[2:])

    def restores(self) -> tuple[bool, str]:
        is_same = torch.equal(logits_of(forced(self.runner, self.inputs, self.answer)), self.stock)
        return is_same, "the logits are identical" if is_same else "the logits have changed"
