"""What is tried: each method from gentle to hard."""

from collections.abc import Sequence

from vlmprune.errors import OptionError
from vlmprune.io.loading import Checkpoint
from vlmprune.methods import Auto, FastV, Ink, Method
from vlmprune.plan.plan import Plan, make_plan

DEFAULT_METHODS = ("ink", "tome", "novel", "divprune", "fastv", "focus")
SIZES = {
    "ink": (0.75, 0.5, 0.25),
    "pixelprune": (0.5, 0.0),
    "tiles": (0.5, 0.0),
    "tome": (0.85, 0.7, 0.55),
    "kivi": (4, 3),
    "tokens": (0.75, 0.5, 0.25, 0.1),
    "cache": (0.5, 0.2, 0.1),
}


def named_methods(names: Sequence[str]) -> list[Method]:
    plans = [make_plan(name, None, {}) for name in dict.fromkeys(names)]
    if any(plan.auto or len(plan.methods) > 1 for plan in plans):
        raise OptionError(
            "--methods takes single methods, without auto or +, because the search chooses their sizes and "
            "combines them itself. To test one plan, name it with --method"
        )
    return [plan.methods[0] for plan in plans]


def ladders(checkpoint: Checkpoint, chosen: Sequence[Method] | None) -> list[list[Plan]]:
    """Of the `chosen` methods, which must fit the model, or else of the defaults that do."""
    found = [[make_plan(x, None, {}) for x in _steps(method)] for method in chosen or _defaults(checkpoint)]
    return [[checkpoint.check(plan) for plan in ladder] for ladder in found]


def _defaults(checkpoint: Checkpoint) -> list[Method]:
    layers = checkpoint.config.text_config.num_hidden_layers
    return [
        method
        for method in named_methods(DEFAULT_METHODS)
        if not make_plan(method, None, {}).misfit(checkpoint.family)
        and not (isinstance(method, FastV) and method.k >= layers)
    ]


def _steps(method: Method) -> list[Method]:
    sizes = SIZES.get(method.name) or SIZES[method.stage]
    if isinstance(method, Ink):
        return [Auto(effort=size).as_ink() for size in sizes]
    return [method.with_options({method.sized_by: size}) for size in sizes]
