"""The rows of the table: the unpruned model, each method at each size, and the controls that match them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from math import prod
from typing import Any

from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.errors import OptionError
from vlmprune.measure.measurer import Measured, Treatment
from vlmprune.methods import Random
from vlmprune.models.layers import LayerSpec
from vlmprune.plan.cuts import as_keep, place_cuts, sized_for
from vlmprune.plan.options import Amount, whole_number
from vlmprune.plan.plan import Plan, check_shared_options, make_plan, plan_for_call, takes_option

UNPRUNED, NO_IMAGE = "unpruned", "no image"
MOST_ARMS = 1000
ANY_SIZE = 1000  # of tokens and of layers, at which two methods' costs are compared


@dataclass(frozen=True)
class Arm:
    series: str  # the same at every size
    size: str = ""
    plan: Plan | None = None
    budget: Amount | None = None  # the one of the sweep's budgets that set its size
    layer_average: int | None = None  # solve `keep` for this many image tokens
    matches: Arm | None = None  # for a control: the arm whose cost it is given
    controls: tuple[str, ...] = ()
    seeds: tuple[int, ...] = ()  # it runs once with each, and reports their mean
    seed: int | None = None  # of one such run

    @property
    def name(self) -> str:
        return f"{self.series} {self.size}".strip() + ("" if self.seed is None else f" seed={self.seed}")

    def runs(self) -> list[Arm]:
        def seeded(seed: int) -> Plan | None:
            methods = self.plan.methods if self.plan else []
            own = {f"{x.name}.seed": seed for x in methods if "seed" in x.options()}
            return make_plan(methods, None, own) if methods else None

        return [replace(self, plan=seeded(seed), seeds=(), seed=seed) for seed in self.seeds] or [self]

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
        per = None
        if plan.vision is not None:  # as much work for the encoder
            tokens, k, keep = round(cost.image_tokens * cost.encoder_share), 0, None
        elif plan.cache is None:
            assert plan.tokens is not None
            tokens, (first, *later) = round(cost.image_tokens_layer_average), place_cuts(plan.tokens, layers)
            is_plain = not later and not plan.tokens.follows_print
            k, keep, per = (
                (first.layer, plan.tokens.keep, plan.tokens.per) if is_plain else (0, as_keep(tokens), None)
            )
        else:  # as many image tokens as fill the same cache, beside all the text and as long an answer
            others = cost.prompt_tokens - cost.image_tokens + cost.answer_tokens_cached
            entries = cost.cache_entries
            if plan.quantiser is not None:  # its entries are smaller
                entries = cost.cache_bytes * measured[UNPRUNED].cache_entries / measured[UNPRUNED].cache_bytes
            tokens = round(entries) - others
            k, keep = 0, as_keep(tokens)
        if self.series == "resize":
            return Treatment(image_tokens=max(1, tokens), share=tokens / max(1, cost.image_tokens))
        return Treatment(Plan(tokens=Random(k=k, keep=keep, per=per, seed=self.seed or 0)))

    def _plan_for(self, unpruned: Measured, layers: Sequence[LayerSpec]) -> Plan:
        assert self.plan is not None
        method = self.plan.tokens
        if self.layer_average is None or method is None:
            return self.plan
        return replace(self.plan, tokens=sized_for(method, self.layer_average, unpruned.image_tokens, layers))


def _has_seed(plan: Plan) -> bool:
    return any("seed" in method.options() for method in plan.methods)


def list_arms(
    sweep: Sweep, can_resize: bool = True, fitted: Callable[[Plan], Plan] = lambda plan: plan
) -> list[Arm]:
    """In the order that they run: each after those that it needs the measurements of."""
    methods = [arm for entry in sweep.methods for arm in _method_arms(entry, sweep)]
    seeds = _seeds(sweep.options)
    is_for_control = bool(seeds) and "random" in sweep.controls
    shared = {key: x for key, x in sweep.options.items() if key != "seed" or not is_for_control}
    check_shared_options([arm.plan for arm in methods if arm.plan], shared)
    methods = [replace(arm, plan=arm.plan and fitted(arm.plan)) for arm in methods]
    _check_sizes(methods, sweep)

    kinds = [name for name in sweep.controls if name == "random" or (name == "resize" and can_resize)]
    controls: dict[object, list[Arm]] = {}
    for arm in methods:
        if _level(arm) not in controls:
            taken = {other.name for other in methods} | {x.name for group in controls.values() for x in group}
            unique = not any(f"{kind} as {arm.size}" in taken for kind in kinds) and bool(arm.size)
            controls[_level(arm)] = [
                Arm(
                    kind,
                    f"as {arm.size if unique else arm.name}",
                    matches=arm,
                    seeds=seeds if kind == "random" else (),
                )
                for kind in kinds
                if kind == "resize" or arm.stage != "vision"
            ]
    blind = [Arm(NO_IMAGE)] if "no_image" in sweep.controls else []
    matched = [replace(arm, controls=tuple(x.name for x in controls[_level(arm)] + blind)) for arm in methods]
    return [Arm(UNPRUNED), *matched, *(arm for group in controls.values() for arm in group), *blind]


def plans_at_budgets(
    plans: Sequence[Plan], options: Mapping[str, Any], budgets: Sequence[Amount]
) -> dict[str, Plan]:
    """Each plan at each budget, under its name in a sweep. A size that is among the `options` stays."""
    sweep, arms = Sweep("", (), (), tuple(budgets), (), (), options), []
    for plan in plans:
        own = {key: x for key, x in options.items() if takes_option(plan, key)}
        arms += list(_sized_arms(plan, own, {}, plan.name, sweep))
    _check_sizes(arms, sweep)
    return {arm.name: arm.plan for arm in arms if arm.plan}


def _check_sizes(methods: Sequence[Arm], sweep: Sweep) -> None:
    if methods and sweep.budgets and not any(arm.budget for arm in methods):
        raise OptionError("budgets would have no effect, because every method's own size is already set")
    if methods and sweep.tokens and not any(arm.layer_average for arm in methods):
        raise OptionError(
            "tokens would have no effect, because it needs a token method whose keep is not set"
        )
    if len({arm.name for arm in methods}) < len(methods):
        raise OptionError("the same method and size is named twice")


def _level(arm: Arm) -> object:
    """Arms at one level cost the same, so they share their controls."""
    assert arm.plan is not None
    tokens, cache = arm.plan.tokens, arm.plan.cache
    size = tokens and (
        tokens.k,
        tokens if tokens.follows_print else tokens.keep,
        arm.layer_average,
        tokens.per,
        len(tokens.cuts(ANY_SIZE)) > 1 and (tokens.name, tokens.layer_average(ANY_SIZE, ANY_SIZE)),
    )
    held = cache and (str(cache.options()[cache.sized_by]), cache.options().get("decode"))
    return arm.plan.vision, size, held


def _seeds(options: Mapping[str, Any]) -> tuple[int, ...]:
    """Those of a list. A single seed is an option like any other."""
    seeds = options.get("seed")
    if not isinstance(seeds, list):
        return ()
    if len(set(found := tuple(whole_number("seed", x) for x in seeds))) < len(found):
        raise OptionError("the same seed is named twice")
    return found


def _method_arms(entry: Mapping[str, Any], sweep: Sweep) -> Iterator[Arm]:
    """For every combination of the options that are lists."""
    bare = plan_for_call(entry["method"])
    own = {key: value for key, value in entry.items() if key not in ("method", "label")}
    options = {key: x for key, x in sweep.options.items() if takes_option(bare, key) and key not in own} | own
    lists = {key: value for key, value in options.items() if isinstance(value, list)}
    if empty := [key for key, value in lists.items() if not value]:
        raise OptionError(f"the list of values for {empty[0]} is empty")
    if prod(map(len, lists.values())) > MOST_ARMS:
        raise OptionError(f"the lists for {bare.name} make more than {MOST_ARMS:,} combinations")
    if seeds := _seeds(options) if _has_seed(bare) else ():
        del lists["seed"]
        options["seed"] = seeds[0]
    sizes = {method.sized_by for method in bare.methods}
    for values in product(*lists.values()):
        chosen = dict(zip(lists, values, strict=True))
        # A list of sizes makes one series, as budgets do. Any other value names a series of its own.
        named = {key: x for key, x in (own | chosen).items() if not (key in lists and key in sizes)}
        named = {key: x for key, x in named.items() if not (key == "seed" and seeds)}
        shown = named if "label" not in entry else {key: named[key] for key in named if key in lists}
        series = str(entry.get("label", bare.name))
        if shown:
            series += f"({', '.join(f'{key}={value}' for key, value in shown.items())})"
        yield from (
            replace(x, seeds=seeds) for x in _sized_arms(bare, options | chosen, named, series, sweep)
        )


def _sized_arms(
    bare: Plan, options: Mapping[str, Any], own: Mapping[str, Any], series: str, sweep: Sweep
) -> Iterator[Arm]:
    """The `series` already stands for the `own` options."""
    plan = make_plan(bare.methods, None, options)
    given = {str(key).rpartition(".")[2] for key in options}
    free = [method.sized_by for method in plan.methods if method.sized_by not in {"", *given}]
    free = [name for name in free if name != "keep" or "r" not in given]

    sized = False
    for budget in sweep.budgets if free else ():
        sized = True
        values = {x.sized_by: x.size_for(budget) for x in plan.methods if x.sized_by in free}
        size = " ".join(f"{name}={value}" for name, value in values.items())
        yield Arm(series, size, make_plan(plan.methods, None, values), budget)
    for target in sweep.tokens if "keep" in free else ():
        if plan.tokens is not None and plan.tokens.per is not None:
            raise OptionError(
                f"tokens counts over a whole prompt, so it cannot be used with per={plan.tokens.per}: "
                "use budgets instead"
            )
        sized = True
        yield Arm(series, f"tokens={target}", plan, layer_average=target)
    if not sized:
        if sweep.tokens and free:
            raise OptionError(f"tokens sizes token methods only: give {series} a budget, with --budgets")
        sizes = [
            f"{x.sized_by}={value}"
            for x in plan.methods
            if (value := x.options().get(x.sized_by)) is not None
        ]
        yield Arm(series, " ".join(size for size in sizes if size.partition("=")[0] not in own), plan)
