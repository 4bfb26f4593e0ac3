"""Accuracy against cost."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vlmprune.apps.evaluate.sweep.controls import Controls, Results, Row
from vlmprune.apps.evaluate.sweep.view import WHOLE, View, chosen, groups_of, model_of
from vlmprune.apps.viz.plots import COLOURS, MARKERS

BASELINE_MARKERS = {"unpruned": "*", "random": "x", "resize": "+", "no image": "."}
UNDATED = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
PANELS = {
    "time": ("seconds", "Time", "Time, encoder included"),
    "tokens": ("image_tokens_layer_average", "Image tokens", "Image tokens, averaged over layers"),
    "memory": ("cache_bytes", "Memory", "Cache bytes"),
    "flops": ("flops", "Computation", "The decoder's FLOPs"),
}


def save_plots(results: Results, paths: Sequence[Path], view: View = WHOLE) -> None:
    figure = plot(results, view)
    # Publishers refuse Type 3 fonts. With no date or random ids, the same results give the same bytes.
    with rc_context({"pdf.fonttype": 42, "svg.hashsalt": "vlmprune"}):
        for path in paths:
            figure.savefig(path, dpi=150, metadata=UNDATED.get(path.suffix))
            figure.set_layout_engine("none")


def plot(results: Results, view: View = WHOLE) -> Figure:
    controls, arms = Controls(results), [arm for group in groups_of(results, view) for arm in group]
    default = ["time", *["tokens"] * any(arm["stage"] == "tokens" for arm in arms), "memory"]
    panels = chosen("panel", view.panels or default, {name: [PANELS[name][0]] for name in PANELS})
    figure = Figure(figsize=(max(6, 4.2 * len(panels)), 4.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    # A method keeps its colour whichever rows are chosen.
    methods = list(dict.fromkeys(arm["series"] for arm in results["arms"] if arm["role"] == "method"))
    alone = [arm for arm in results["arms"] if arm["name"] == "no image" and arm["role"] == "control"]
    legend: dict[tuple[bool, str], Any] = {}
    for axis, panel in zip(axes, panels, strict=True):
        cost, title, label = PANELS[panel]
        # A cache method drops no image tokens, so it is on that axis only if no other method is.
        skips_cache = panel == "tokens" and any(arm["stage"] in ("tokens", "vision") for arm in arms)
        own = [arm for arm in arms if not (skips_cache and arm["stage"] == "cache")]
        shown = {x["name"]: x for x in (*own, *(y for arm in own for y in controls.of(arm).values()), *alone)}
        by_series: dict[tuple[bool, str], list[Row]] = {}
        for arm in sorted(shown.values(), key=lambda arm: arm[cost]):
            if arm["kept"]["value"] is not None:
                by_series.setdefault((arm["role"] != "method", arm["series"]), []).append(arm)
        for key, points in by_series.items():
            costs = [100 * x[cost] / (controls.unpruned[cost] or 1) for x in points]
            # Controls match different methods, and times differ mostly by noise unless the encoder is cut.
            joined = points[0]["role"] == "method" and (panel != "time" or points[0]["stage"] == "vision")
            legend[key] = _draw(axis, points, costs, methods, joined)
        if not by_series:
            axis.text(0.5, 0.5, "No unpruned score above zero", ha="center", transform=axis.transAxes)
        axis.axhline(100, color="0.75", linewidth=0.8, zorder=0)
        axis.set(title=title, xlabel=f"{label} (% of unpruned)")
        axis.set_xlim(left=-3)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Score kept (% of unpruned), with 95% interval")
    axes[0].set_ylim(bottom=0)
    order = [*((False, x) for x in methods), *((True, x) for x in BASELINE_MARKERS)]
    if handles := [legend[key] for key in order if key in legend]:
        labels = [x.get_label() for x in handles]
        figure.legend(
            handles, labels, loc="outside lower center", ncols=max(3, 2 * len(panels)), frameon=False
        )
    items = sum(task["items"] for task in results["tasks"])
    figure.suptitle(_plain(f"{model_of(results)}, {items} items"))
    return figure


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what lies between two as mathematics


def _draw(axis: Axes, points: list[Row], costs: list[float], methods: list[str], joined: bool) -> Any:
    """Draw one series, and return its line."""
    series, role, kept = points[0]["series"], points[0]["role"], [point["kept"] for point in points]
    if role == "method":
        number = methods.index(series)
        colour, marker = COLOURS[number % len(COLOURS)], MARKERS[(number + number // 6) % len(MARKERS)]
    else:
        colour, marker = "0.25", BASELINE_MARKERS[series]
    (line,) = axis.plot(
        costs,
        [100 * x["value"] for x in kept],
        color=colour,
        marker=marker,
        markersize=11 if marker in "*." else 7,
        linestyle="-" if joined else "",
        label=_plain(series) + " control" * (role == "control"),
    )
    for cost, interval in zip(costs, kept, strict=True):
        if interval["low"] is not None:
            axis.vlines(
                cost, 100 * interval["low"], 100 * interval["high"], colors=colour, alpha=0.3, linewidth=1.2
            )
    return line
