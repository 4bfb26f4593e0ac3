"""The rows of the table: the unpruned model, each method at each size, and the controls that match them."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from vlmprune.cuts import place_cuts
from vlmprune.errors import OptionError
from vlmprune.evaluate.sweep.settings import Sweep
from vlmprune.methods import Random, TokenMethod
from vlmprune.methods.tokens.progressive import ProgressiveMethod
from vlmprune.models.layers import LayerSpec
from vlmprune.plan import Plan, check_shared_options, make_plan, plan_for_call, takes_option
from vlmprune.runner.journal import Measured

UNPRUNED, NO_IMAGE = "unpruned", "no image"


@dataclass(frozen=True)
class Treatment:
    """What is done to one question."""

    plan: Plan | None = None
    image_tokens: int | None = None  # shrink the images until they make about this many
    share: float = 1.0  # the same as a share of the unpruned model's, by which a video loses frames instead
    blind: bool = False
    longest_edge: int | None = None


@dataclass(frozen=True)
class Arm:
    series: str  # the same at every size
    size: str = ""
    plan: Plan | None = None
    is_swept: bool = False  # whether its size came from the sweep's budgets
    layer_average: int | None = None  # solve `keep` for this many image tokens
    matches: Arm | None = None  # for a control: the arm whose cost it is given
    controls: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.series} {self.size}".strip()

    @property
    def role(self) -> str:
        return "method" if self.plan else UNPRUNED if self.series == UNPRUNED else "control"

    @property
    def stage(self) -> str | None:
        plan = (self.matches or self).plan
        return None if plan is None else "vision" if plan.vision else "cache" if plan.cache else "tokens"

    def treatment(self, measured: Mapping[str, Measured], layers: Sequence[LayerSpec]) -> Treatment:
        """Given what the earlier arms measured on this question."""
        if self.plan is not None:
            return Treatment(self._plan_for(measured[UNPRUNED], layers))
        if self.matches is None:
            return Treatment(blind=self.series == NO_IMAGE)
        cost, plan = measured[self.matches.name], self.matches._plan_for(measured[UNPRUNED], layers)
        if plan.vision is not None:  # as much work for the encoder
            tokens, k, keep = round(cost.image_tokens * cost.encoder_share), 0, None
        elif plan.cache is None:
            assert plan.tokens is not None
            tokens, (k, *later) = round(cost.image_tokens_layer_average), _cuts(plan.tokens, layers)
            k, keep = (0, _keep(tokens)) if later else (k, plan.tokens.keep)
        else:  # as many image tokens as fill the same cache, beside all the text and as long an answer
            others = cost.prompt_tokens - cost.image_tokens + cost.answer_tokens_cached
            tokens = round(cost.cache_entries) - others
            k, keep = 0, _keep(tokens)
        if self.series == "resize":
            return Treatment(image_tokens=max(1, tokens), share=tokens / max(1, cost.image_tokens))
        return Treatment(Plan(tokens=Random(k=k, keep=keep)))

    def _plan_for(self, unpruned: Measured, layers: Sequence[LayerSpec]) -> Plan:
        assert self.plan is not None
        method = self.plan.tokens
        if self.layer_average is None or method is None:
            return self.plan

        def sized(count: int) -> TokenMethod:
            return method.with_options({"keep": _keep(count)})

        total, target = unpruned.image_tokens, float(self.layer_average)
        depth, cuts = len(layers), _cuts(method, layers)
        above = bisect_left(range(total), target, key=lambda n: sized(n).layer_average(total, depth, cuts))
        candidates = map(sized, (above, above - 1))
        nearest = min(candidates, key=lambda x: abs(x.layer_average(total or 1, depth, cuts) - target))
        return replace(self.plan, tokens=nearest)


def _cuts(method: TokenMethod, layers: Sequence[LayerSpec]) -> list[int]:
    return [cut.layer for cut in place_cuts(method, layers)]


def _keep(count: int) -> int | float:
    return count if count > 1 else 1e-9  # a fraction keeps at least one token, and the int 1 is refused


def list_arms(
    sweep: Sweep, can_resize: bool = True, fitted: Callable[[Plan], Plan] = lambda plan: plan
) -> list[Arm]:
    """In the order that they run: each after those that it needs the measurements of."""
    methods = [arm for entry in sweep.methods for arm in _method_arms(entry, sweep)]
    check_shared_options([arm.plan for arm in methods if arm.plan], sweep.options)
    methods = [replace(arm, plan=arm.plan and fitted(arm.plan)) for arm in methods]
    if methods and sweep.budgets and not any(arm.is_swept for arm in methods):
        raise OptionError("budgets has nothing to size: every method's own size is already set")
    if methods and sweep.tokens and not any(arm.layer_average for arm in methods):
        raise OptionError("tokens has nothing to size: it needs a token method whose keep is not set")
    if len({arm.name for arm in methods}) < len(methods):
        raise OptionError("the same method and size is named twice")

    kinds = [name for name in sweep.controls if name == "random" or (name == "resize" and can_resize)]
    controls: dict[object, list[Arm]] = {}
    for arm in methods:
        if _level(arm) not in controls:
            taken = {other.name for other in methods} | {x.name for group in controls.values() for x in group}
            unique = not any(f"{kind} as {arm.size}" in taken for kind in kinds) and bool(arm.size)
            controls[_level(arm)] = [
                Arm(kind, f"as {arm.size if unique else arm.name}", matches=arm)
                for kind in kinds
                if kind == "resize" or arm.stage != "vision"
            ]
    blind = [Arm(NO_IMAGE)] if "no_image" in sweep.controls else []
    matched = [replace(arm, controls=tuple(x.name for x in controls[_level(arm)] + blind)) for arm in methods]
    return [Arm(UNPRUNED), *matched, *(arm for group in controls.values() for arm in group), *blind]


def _level(arm: Arm) -> object:
    """Arms at one level cost the same, so they share their controls."""
    assert arm.plan is not None
    tokens, cache = arm.plan.tokens, arm.plan.cache
    size = tokens and (
        tokens.k,
        tokens.keep,
        arm.layer_average,
        isinstance(tokens, ProgressiveMethod) and tokens.name,
    )
    return arm.plan.vision, size, cache and (str(cache.budget), cache.decode)


def _method_arms(entry: Mapping[str, Any], sweep: Sweep) -> Iterator[Arm]:
    bare = plan_for_call(entry["method"])
    own = {key: value for key, value in entry.items() if key != "method"}
    shared = {
        key: value for key, value in sweep.options.items() if takes_option(bare, key) and key not in own
    }
    plan = make_plan(bare.methods, None, {**shared, **own})
    given = {str(key).rpartition(".")[2] for key in (*shared, *own)}
    free = [method.sized_by for method in plan.methods if method.sized_by not in given]
    free = [name for name in free if name != "keep" or "r" not in given]
    series = plan.name
    if own:
        series += f"({', '.join(f'{key}={value}' for key, value in own.items())})"

    sized = False
    for budget in sweep.budgets if free else ():
        sized = True
        size = " ".join(f"{name}={budget}" for name in free)
        yield Arm(series, size, make_plan(plan.methods, None, dict.fromkeys(free, budget)), is_swept=True)
    for target in sweep.tokens if "keep" in free else ():
        sized = True
        yield Arm(series, f"tokens={target}", plan, layer_average=target)
    if not sized:
        if sweep.tokens and free:
            raise OptionError(f"tokens sizes token methods only: give {series} a budget, with --budgets")
        sizes = [
            f"{x.sized_by}={size}" for x in plan.methods if (size := x.options()[x.sized_by]) is not None
        ]
        yield Arm(series, " ".join(size for size in sizes if size.partition("=")[0] not in own), plan)
