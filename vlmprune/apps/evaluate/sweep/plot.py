"""Accuracy against cost."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from vlmprune.apps.viz.plots import COLOURS, MARKERS

BASELINE_MARKERS = {"unpruned": "*", "random": "x", "resize": "+", "no image": "."}
UNDATED = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}
PANELS = (
    (None, "seconds", "Accuracy against speed", "Time, encoder included"),
    ("tokens", "image_tokens_layer_average", "Token methods", "Image tokens, averaged over layers"),
    ("cache", "cache_bytes", "Cache methods", "Cache bytes"),
)


def save_plots(results: Mapping[str, Any], paths: Sequence[Path]) -> None:
    arms = results["arms"]
    panels = [panel for panel in PANELS if panel[0] is None or any(arm["stage"] == panel[0] for arm in arms)]
    figure = Figure(figsize=(max(6, 4.2 * len(panels)), 4.6), layout="constrained")
    axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    methods = list(dict.fromkeys(arm["series"] for arm in arms if arm["role"] == "method"))
    for axis, (stage, cost, title, label) in zip(axes, panels, strict=True):
        shown = [
            arm
            for arm in arms
            if arm["kept"]["value"] is not None and (not stage or arm["stage"] in (stage, None))
        ]
        for series in dict.fromkeys(arm["series"] for arm in shown):
            points = sorted((arm for arm in shown if arm["series"] == series), key=lambda arm: arm[cost])
            _draw(
                axis,
                points,
                [100 * x[cost] / (arms[0][cost] or 1) for x in points],
                methods,
                joined=bool(stage) or points[0]["stage"] == "vision",
            )
        if not shown:
            axis.text(0.5, 0.5, "No unpruned score above zero", ha="center", transform=axis.transAxes)
        axis.axhline(100, color="0.75", linewidth=0.8, zorder=0)
        axis.set(title=title, xlabel=f"{label} (% of unpruned)")
        axis.set_xlim(left=-3)
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("Score kept (% of unpruned), with 95% interval")
    axes[0].set_ylim(bottom=0)
    handles, labels = axes[0].get_legend_handles_labels()
    if handles:
        figure.legend(
            handles, map(_plain, labels), loc="outside lower center", ncols=2 * len(panels), frameon=False
        )
    items = sum(task["items"] for task in results["tasks"])
    figure.suptitle(_plain(f"{results['config']['model']}, {items} items"))
    # Publishers refuse Type 3 fonts. With no date or random ids, the same results give the same bytes.
    with rc_context({"pdf.fonttype": 42, "svg.hashsalt": "vlmprune"}):
        for path in paths:
            figure.savefig(path, dpi=150, metadata=UNDATED.get(path.suffix))
            figure.set_layout_engine("none")


def _plain(text: str) -> str:
    return text.replace("$", r"\$")  # matplotlib reads what lies between two as mathematics


def _draw(axis: Axes, points: list[Any], costs: list[float], methods: list[str], joined: bool) -> None:
    series, kept = points[0]["series"], [point["kept"] for point in points]
    if points[0]["role"] == "method":
        number = methods.index(series)
        colour, marker, line = (
            COLOURS[number % len(COLOURS)],
            MARKERS[(number + number // 6) % len(MARKERS)],
            "-",
        )
    else:
        colour, marker, line = "0.25", BASELINE_MARKERS[series], ":" if series == "resize" else "--"
    values = [100 * x["value"] for x in kept]
    size = 11 if marker in "*." else 7
    axis.plot(
        costs,
        values,
        color=colour,
        marker=marker,
        markersize=size,
        linestyle=line if joined else "",
        label=series,
    )
    for cost, interval in zip(costs, kept, strict=True):
        if interval["low"] is not None:
            axis.vlines(
                cost, 100 * interval["low"], 100 * interval["high"], colors=colour, alpha=0.3, linewidth=1.2
            )
