"""The times of single requests, as `run` shows them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from vlmprune.apps.cli.output import table

if TYPE_CHECKING:
    from vlmprune.measure.runner import Result
    from vlmprune.measure.timing import Timing

STAGES = {
    "encoder": "encoder",
    "prefill": "prefill",
    "first token": "first_token",
    "decode, per token": "per_token",
}


def stage_times(timing: Timing) -> str:
    return table([[label, _milliseconds(getattr(timing, stage))] for label, stage in STAGES.items()])


def comparison(stock: Timing, pruned: Mapping[str, Result]) -> str:
    rows = [["", "stock", *(cell for name in pruned for cell in (name, "speed-up"))]]
    for label, stage in STAGES.items():
        before = getattr(stock, stage)
        rows.append([label, _milliseconds(before)])
        for after in (getattr(result.timing, stage) for result in pruned.values()):
            rows[-1] += [_milliseconds(after), f"{before / after:.2f}x" if before and after else "-"]
    share = f"The encoder takes {stock.encoder / stock.first_token:.0%} of stock's time to the first token"
    reach = "; ".join(_reach(*pair) for pair in pruned.items())
    return f"{table(rows)}\nEach time is from one run. {share}: {reach}."


def _reach(name: str, result: Result) -> str:
    """How much of the encoder's work a plan can save, which is why plans differ so much in speed."""
    name = "the plan" if name == "pruned" else name
    if result.report is None or (encoder := result.report.encoder) is None or not encoder.patches_in:
        return f"{name} acts after the encoder"
    return f"{name} skips {1 - encoder.patches_layer_average / encoder.patches_in:.0%} of the encoder's work"


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f} ms"
