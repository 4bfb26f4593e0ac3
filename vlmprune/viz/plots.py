"""Small charts. Needs matplotlib, from the `plot` extra."""

from collections.abc import Mapping, Sequence

from vlmprune.errors import VLMPruneError

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, PercentFormatter
except ImportError as error:
    raise VLMPruneError('plots need the plot extra: in the checkout, run pip install ".[plot]"') from error

# Told apart with any colour vision.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osD^vP"


def _chart(title: str, across: str, size: tuple[float, float] = (5.2, 3.3)) -> tuple[Figure, Axes]:
    figure = Figure(figsize=size, dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_xlabel(across)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="0.92")
    return figure, axes


def _in_percent(axes: Axes, top: float | None = None) -> None:
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def image_share_plot(shares: Sequence[float | None], token_share: float) -> Figure:
    figure, axes = _chart("Attention that the image gets", "Layer")
    axes.bar(range(len(shares)), [share or 0 for share in shares], color=COLOURS[0])
    axes.axhline(token_share, color="0.3", linestyle="--", linewidth=1, label="its share of the tokens")
    _in_percent(axes, 1.1)
    axes.legend(frameon=False, loc="upper right")
    return figure


def hit_rate_plot(rates: Sequence[float | None], budget: int) -> Figure:
    figure, axes = _chart(f"SnapKV's hit rate with {budget} entries", "Layer")
    axes.plot(
        [float("nan") if rate is None else rate for rate in rates], color=COLOURS[2], marker="o", markersize=4
    )
    if all(rate is None for rate in rates):
        why = "No prompt entry gets 1% of a head's\nattention, so there is nothing to hit."
        axes.text(0.5, 0.5, why, ha="center", va="center", transform=axes.transAxes)
        axes.set_xlim(-0.5, len(rates) - 0.5)
    _in_percent(axes, 1.05)
    return figure


def cache_split_plot(name: str, split: Mapping[str, Sequence[float]]) -> Figure:
    figure, axes = _chart(f"What {name} holds", "Layer", (4, 3))
    below = [0.0] * len(next(iter(split.values())))
    for (kind, counts), colour in zip(split.items(), (COLOURS[4], COLOURS[0], "0.7"), strict=True):
        axes.bar(
            range(len(counts)), counts, 1, below, color=colour, label=kind, edgecolor="white", linewidth=0.3
        )
        below = [a + b for a, b in zip(below, counts, strict=True)]
    axes.set_ylabel("Entries per head")
    figure.legend(frameon=False, loc="outside lower center", ncols=3)
    return figure


def cost_plot(budgets: Sequence[float], costs: Mapping[str, Sequence[float]]) -> Figure:
    """Budgets and costs are shares of the unpruned model's."""
    figure, axes = _chart("Cost against budget, as a share of unpruned", "Budget", (6, 3.3))
    for (name, values), colour, marker in zip(costs.items(), COLOURS, MARKERS, strict=False):
        axes.plot(budgets, values, color=colour, marker=marker, label=name)
    axes.set_xlim(0, 1.04)
    axes.set_xticks(budgets, [f"{budget:.0%}" for budget in budgets])
    _in_percent(axes, 1.08 * max(max(values) for values in costs.values()))
    figure.legend(frameon=False, loc="outside lower center", ncols=len(costs))
    return figure
