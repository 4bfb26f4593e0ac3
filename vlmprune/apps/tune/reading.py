"""Fitting `focus` to the model, on a few of the user's items."""

from collections.abc import Sequence
from dataclasses import replace

from vlmprune.apps.evaluate.sweep.trial import Bench
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.judge import Asking
from vlmprune.measure.calibration import calibrated
from vlmprune.methods import Focus
from vlmprune.plan.plan import Plan


def with_measured_focus(
    plans: Sequence[Plan], bench: Bench, asking: Asking, rows: Sequence[Row]
) -> list[Plan]:
    """Each plan has `focus`, and all get the one measurement."""
    first = plans[0].cache
    assert isinstance(first, Focus)
    found = calibrated(first, bench.runner, (bench.responder.inputs([asking.chat(row)]) for row in rows))
    options = {"layer_shares": found.layer_shares, "head_weights": found.head_weights}
    return [replace(plan, cache=plan.cache and plan.cache.with_options(options)) for plan in plans]
