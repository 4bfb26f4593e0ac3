"""The plan that a command's arguments name, or else the one saved with its model."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import TYPE_CHECKING

from vlmprune.apps.cli.arguments import options_from
from vlmprune.apps.cli.output import quiet_libraries, say
from vlmprune.errors import OptionError
from vlmprune.plan.options import NO_METHOD
from vlmprune.plan.saved import find_saved_plan

if TYPE_CHECKING:
    from vlmprune.plan.plan import Plan


def plan_from(
    arguments: argparse.Namespace, default: str | None = None, compares: bool = False
) -> Plan | None:
    """None for `--method none`, or if nothing asks for a plan and the command has no `default`.

    The `default` method is used only if one of its options, such as a budget, is given, or if
    the command `compares` it with stock. Otherwise the plan is `exact`.
    """
    quiet_libraries()
    from vlmprune.plan.plan import make_plan

    method, config, options = arguments.method, arguments.config, options_from(arguments)
    if method is None and config is None:
        if (saved := saved_plan(arguments.model, options)) is not None:
            return saved
        method = NO_METHOD if default is None else default if options or compares else "exact"
    if method == NO_METHOD and config is None:
        if options:
            raise OptionError(f"--{next(iter(options))} is a method's option: name the method with --method")
        return None
    return make_plan(method, config, options)


def saved_plan(model: str, options: Mapping[str, object]) -> Plan | None:
    """With the `options` laid over it. The user is told."""
    from vlmprune.plan.plan import make_plan

    quiet_libraries()  # the Hub's library reads its settings as it is imported
    if (path := find_saved_plan(model)) is None:
        return None
    try:
        plan = make_plan(None, path, options)
    except OptionError as error:
        raise OptionError(
            f"no method was given, so the plan saved with {model} is used, but it has a problem: {error}"
        ) from None
    say(f"Using the plan saved with {model}: {plan}. Name a method to use another.")
    return plan
