"""A plan: at most one method for each stage, built from names, objects and loose options."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from inspect import isabstract
from typing import Any

from vlmprune.errors import OptionError, suggestion
from vlmprune.methods import ALIASES, METHODS, Auto, CacheMethod, Exact, Method, TokenMethod, VisionMethod
from vlmprune.methods.auto import UNMEASURED, late_cut
from vlmprune.methods.cache.quantising import Quantiser
from vlmprune.models import Family
from vlmprune.plan.config import CONFIG_VERSION, read_config
from vlmprune.plan.plugins import known_methods
from vlmprune.plan.saved import config_file

MethodSpec = str | Method | Sequence[str | Method]
ConfigPath = str | os.PathLike[str]


@dataclass(frozen=True)
class EncoderPlan:
    """The part of a plan that affects the encoder's output; the key under which that output is cached."""

    vision: VisionMethod | None
    records: bool  # whether a token method reads the encoder's features and attention
    records_keys: bool = False  # whether it reads its keys or class tokens as well


@dataclass(frozen=True)
class Plan:
    tokens: TokenMethod | None = None
    cache: CacheMethod | Quantiser | None = None
    vision: VisionMethod | None = None
    auto: Auto | None = None  # until the plan is `fitted`
    exact: Exact | None = None  # in place of all the others

    @property
    def methods(self) -> list[Method]:
        stages = self.exact, self.auto, self.vision, self.tokens, self.cache
        return [method for method in stages if method is not None]

    @property
    def name(self) -> str:
        return "+".join(method.name for method in self.methods)

    @property
    def bound(self) -> CacheMethod | None:
        """The cache method, if it is one that evicts and its budget is not 1.0."""
        return self.cache if isinstance(self.cache, CacheMethod) and not self.cache.unbounded else None

    @property
    def quantiser(self) -> Quantiser | None:
        return self.cache if isinstance(self.cache, Quantiser) else None

    @property
    def compressor(self) -> Method | None:
        """The method that evicts from or quantises the cache, if there is one."""
        return self.bound or self.quantiser

    @property
    def evicts_while_decoding(self) -> bool:
        return self.bound is not None and self.bound.decode == "bounded"

    def shared_length(self, ids: Sequence[int], images_end: int, image_ids: Collection[int]) -> int:
        """How much of a prompt can run once for several questions without changing an answer, or 0.

        A prompt's last token is never dropped, so the shared part must not end with an image token.
        """
        if not self.ignores_question or not images_end:
            return 0
        return images_end + (self.exact is None and ids[images_end - 1] in image_ids)

    @property
    def ignores_question(self) -> bool:
        """Whether the cache of a prompt's start is the same whatever text follows its images."""
        return self.compressor is None and all(x.reads_question is False for x in self.methods)

    @property
    def renumbers(self) -> bool:
        return any(method.options().get("positions") == "compact" for method in self.methods)

    @property
    def encoder(self) -> EncoderPlan | None:
        """None if the encoder runs as stock, and nothing is read from it."""
        records = self.tokens is not None and self.tokens.reads_encoder
        keys = self.tokens is not None and not {"encoder_keys", "class_tokens"}.isdisjoint(self.tokens.needs)
        return EncoderPlan(self.vision, records, keys) if self.vision is not None or records else None

    def cuts(self, layers: int) -> tuple[int, ...]:
        """The layers before which tokens are dropped. Unencoded tokens are dropped before layer 0."""
        own = () if self.tokens is None else self.tokens.cuts(layers)
        return tuple(sorted({*own, *([0] if self.vision else [])}))

    def fitted(
        self, family: type[Family], layers: int, config: Any = None, needs_counts: bool = False
    ) -> Plan:
        """The plan with `auto` resolved. One that this model cannot follow is refused.

        A host that `needs_counts` must know how many tokens stay from the size of an image alone.
        """
        if self.auto is not None:
            cut = 0 if family.has_encoder else late_cut(layers)
            is_fixed = needs_counts or not family.has_encoder
            may_retile = config is not None and family.auto_retiles(config) and not needs_counts
            methods = self.auto.methods_for(family.auto_plan, family.is_measured, cut, is_fixed, may_retile)
            chosen: dict[str, Any] = {method.stage: method for method in methods}
            return replace(self, auto=None, **chosen).fitted(family, layers)
        if family.spatial_positions and self.renumbers:
            raise OptionError(
                "positions=compact does not apply to a model whose positions have three axes (M-RoPE): "
                "they place each token in its image, and have no gaps to close"
            )
        if (k := max(self.cuts(layers), default=0)) >= layers:
            raise OptionError(
                f"k={k} is out of range: this decoder has {layers} layers, "
                f"so k must be from 0 to {layers - 1}"
            )
        if why := self.misfit(family):
            raise OptionError(why)
        return self

    def misfit(self, family: type[Family]) -> str | None:
        """Why the family's encoder cannot do what the plan asks of it."""
        if self.encoder is not None and not family.has_encoder:
            method = self.vision or self.tokens
            assert method is not None
            return (
                f"{method.name} {'acts in' if self.vision else 'reads'} the image encoder, and {family.name} "
                "models have none: use a token method that reads only the decoder, such as divprune or fastv"
            )
        if self.vision is not None and not family.encodes_tiles and not self.vision.drops_in_whole_images:
            return (
                f"{self.vision.name} does not apply to {family.name} models, whose encoder takes each image "
                "whole, at any size: use pixelprune or ink, or shrink the images with longest_edge instead"
            )
        if self.vision is not None and self.vision.retiles and not family.names_tiles:
            return (
                "resolution=auto needs a prompt that names each tile's place, as SmolVLM's does: "
                f"on {family.name} models leave it out, or shrink the images with the processor"
            )
        if self.vision is not None and self.vision.needs_tiles and not family.tiled:
            return f"{family.name} models make no tiles to leave out: use ink or tome"
        return None

    def caveats(self, family: Family) -> list[str]:
        is_measured = family.was_measured_on(family.config)
        return [x.caveat for x in self.methods if x.caveat and not (is_measured and x.caveat == UNMEASURED)]

    def unnamed_methods(self) -> list[str]:
        """The classes of the methods that are not registered, which a config therefore cannot name."""
        return [type(x).__name__ for x in self.methods if known_methods().get(x.name) is not type(x)]

    def to_config(self) -> dict[str, Any]:
        """The plan as a config. Every option is written out, so that a new default cannot change it."""
        options = {
            name if len(self.methods) == 1 else f"{method.name}.{name}": value
            for method in self.methods
            for name, value in method.options().items()
            if value is not None
        }
        return {"version": CONFIG_VERSION, "method": self.name, **options}

    def __str__(self) -> str:
        return " + ".join(map(str, self.methods))


def make_plan(method: MethodSpec | None, config: ConfigPath | None, options: Mapping[str, Any]) -> Plan:
    """The plan that `method` or `config` names, with `options` overriding its own."""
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


def check_shared_options(plans: Sequence[Plan], options: Mapping[str, Any]) -> None:
    for key, value in options.items():
        if not any(takes_option(plan, key) for plan in plans):
            make_plan(plans[0].methods if plans else None, None, {key: value})  # raises, with a suggestion


def with_shared_options(plans: Sequence[Plan], options: Mapping[str, Any]) -> list[Plan]:
    """Each option goes to every plan that has it, and must fit at least one."""
    check_shared_options(plans, options)
    return [
        make_plan(plan.methods, None, {key: x for key, x in options.items() if takes_option(plan, key)})
        for plan in plans
    ]


def _from_config(path: ConfigPath) -> list[Method]:
    path = config_file(path)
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
        elif isinstance(part, Exact | Auto | VisionMethod | TokenMethod | CacheMethod | Quantiser):
            part.check_needs()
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
    if len(methods) > 1 and any(isinstance(method, Exact) for method in methods):
        raise OptionError("exact removes nothing, so no method can join it; prediction= works under any plan")
    others = [method.name for method in methods if method.stage in ("vision", "tokens")]
    if others and any(isinstance(method, Auto) for method in methods):
        raise OptionError(f"auto chooses what {others[0]} would: it can be joined only by a cache method")
    return methods


def _canonical(name: str) -> str:
    name = name.strip().lower()
    return ALIASES.get(name, name)


def _method_named(name: str) -> Method:
    if _canonical(name) not in known_methods():
        hint = suggestion(name, [*METHODS, *ALIASES])
        if not hint.endswith("?"):
            hint += ", or load a method of your own with register_method or --plugin"
        raise OptionError(f"unknown method {name!r}; {hint}")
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
    own = [known for method in methods for known in method.options()]
    hint = suggestion(name, own) if own else "it takes no options"
    if elsewhere := [other for other, method in known_methods().items() if name in method().options()]:
        hint = f"it belongs to {', '.join(elsewhere)}; {hint}"
    raise OptionError(f"{names} has no option {key!r}; {hint}")
