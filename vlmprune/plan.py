"""A plan: at most one method for each stage, built from names, objects and loose options."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from inspect import isabstract
from typing import Any

from vlmprune.config import read_config
from vlmprune.errors import OptionError, suggestion
from vlmprune.methods import ALIASES, METHODS, CacheMethod, Method, TokenMethod

MethodSpec = str | Method | Sequence[str | Method]
ConfigPath = str | os.PathLike[str]


@dataclass(frozen=True)
class Plan:
    tokens: TokenMethod | None = None
    cache: CacheMethod | None = None

    @property
    def methods(self) -> list[Method]:
        return [method for method in (self.tokens, self.cache) if method is not None]

    @property
    def bound(self) -> CacheMethod | None:
        """The cache method, unless its budget is everything."""
        return None if self.cache is None or self.cache.unbounded else self.cache

    def check(self, layers: int, spatial_positions: bool) -> None:
        """Refuse what a decoder of this kind cannot follow."""
        if spatial_positions and any(x.options().get("positions") == "compact" for x in self.methods):
            raise OptionError(
                "positions=compact does not apply to a model whose positions have three axes (M-RoPE): "
                "they place each token in its picture, and have no gaps to close"
            )
        if self.tokens is not None and self.tokens.k >= layers:
            raise OptionError(
                f"k={self.tokens.k} is out of range: this decoder has {layers} layers, "
                f"so k must be from 0 to {layers - 1}"
            )

    def __str__(self) -> str:
        return " + ".join(map(str, self.methods))


def make_plan(method: MethodSpec | None, config: ConfigPath | None, options: Mapping[str, Any]) -> Plan:
    """The plan that `method` or the file `config` names, with `options` laid over it."""
    if config is not None and method is not None:
        raise OptionError("give a method or a config, not both: the config names its own method")
    if config is not None:
        methods = _from_config(config)
    elif method is not None:
        methods = _parse_methods(method)
    else:
        raise OptionError(f"name a method ({', '.join(METHODS)}) or a config")
    by_stage: dict[str, Any] = {item.stage: item for item in _apply_options(methods, options)}
    return Plan(**by_stage)


def plan_for_call(pruning: object) -> Plan:
    """The plan in a call's `pruning=`: anything that `method` takes, or a dict of `prune`'s arguments."""
    options: dict[str, Any] = dict(pruning) if isinstance(pruning, Mapping) else {"method": pruning}
    return make_plan(options.pop("method", None), options.pop("config", None), options)


def takes_option(plan: Plan, key: str) -> bool:
    qualifier, _, name = key.rpartition(".")
    return any(name in item.options() and _canonical(qualifier) in ("", item.name) for item in plan.methods)


def _from_config(path: ConfigPath) -> list[Method]:
    options = read_config(path)
    try:
        return _apply_options(_parse_methods(options.pop("method")), options)
    except OptionError as error:
        raise OptionError(f"{os.fspath(path)}: {error}") from None


def _parse_methods(spec: object) -> list[Method]:
    methods: list[Method] = []
    for part in spec if isinstance(spec, list | tuple) else [spec]:
        if isinstance(part, str):
            methods += [_method_named(name) for name in part.split("+")]
        elif isinstance(part, TokenMethod | CacheMethod):
            methods.append(part)
        elif isinstance(part, type) and issubclass(part, Method) and not isabstract(part):
            raise OptionError(f"method takes an object, not a class: write {part.__name__}()")
        else:
            raise OptionError(f"method must be a name, a method object or a list of them, not {part!r}")
    if not methods:
        raise OptionError("the list of methods is empty")
    for stage in {method.stage for method in methods}:
        rivals = [method.name for method in methods if method.stage == stage]
        if len(rivals) > 1:
            raise OptionError(
                f"{' and '.join(rivals)} act in the same stage ({stage}); a plan takes one of them"
            )
    return methods


def _canonical(name: str) -> str:
    name = name.strip().lower()
    return ALIASES.get(name, name)


def _method_named(name: str) -> Method:
    if _canonical(name) not in METHODS:
        raise OptionError(f"unknown method {name!r}; {suggestion(name, [*METHODS, *ALIASES])}")
    return METHODS[_canonical(name)]()


def _apply_options(methods: list[Method], options: Mapping[str, Any]) -> list[Method]:
    routed: dict[str, dict[str, Any]] = {method.stage: {} for method in methods}
    for key, value in options.items():
        owner, name = _route(str(key), methods)
        if name in routed[owner.stage]:
            raise OptionError(f"{name} is given twice for {owner.name}")
        routed[owner.stage][name] = value
    return [method.with_options(routed[method.stage]) for method in methods]


def _route(key: str, methods: list[Method]) -> tuple[Method, str]:
    qualifier, _, name = key.rpartition(".")
    names = "+".join(method.name for method in methods)
    if qualifier:
        methods = [method for method in methods if _canonical(qualifier) == method.name.lower()]
        if not methods:
            raise OptionError(f"option {key!r} is for {qualifier}, but the plan is {names}")
    owners = [method for method in methods if name in method.options()]
    if len(owners) == 1:
        return owners[0], name
    if owners:
        qualified = " or ".join(f"{method.name}.{name}" for method in owners)
        raise OptionError(f"option {name!r} fits more than one method: write {qualified}")
    hint = suggestion(name, [known for method in methods for known in method.options()])
    if elsewhere := [other for other, method in METHODS.items() if name in method().options()]:
        hint = f"it belongs to {', '.join(elsewhere)}; {hint}"
    raise OptionError(f"{names} has no option {key!r}; {hint}")
