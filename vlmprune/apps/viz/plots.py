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


def _chart(title: str, across: str) -> tuple[Figure, Axes]:
    # The figure is small, so that its text can still be read at the width of a phone.
    figure = Figure(figsize=(4.4, 3.2), dpi=150, layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
    axes.set_xlabel(across)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
    axes.set_axisbelow(True)
    axes.grid(axis="y", color="0.92")
    return figure, axes


def _in_percent(axes: Axes, top: float | None = None) -> None:
    axes.set_ylim(0, top)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def _legend_below(figure: Figure) -> None:
    figure.legend(
        frameon=False,
        loc="outside lower center",
        ncols=3,
        handlelength=0.8,
        columnspacing=0.9,
        handletextpad=0.4,
        fontsize=9.5,
    )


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
    figure, axes = _chart(f"What {name} holds", "Layer")
    below = [0.0] * len(next(iter(split.values())))
    labels = ("older text", "older image", "recent (newest tokens)")
    for counts, label, colour in zip(split.values(), labels, (COLOURS[4], COLOURS[0], "0.7"), strict=True):
        axes.bar(
            range(len(counts)), counts, 1, below, color=colour, label=label, edgecolor="white", linewidth=0.3
        )
        below = [a + b for a, b in zip(below, counts, strict=True)]
    axes.set_ylabel("Entries per head")
    _legend_below(figure)
    return figure


def cost_plot(sizes: Sequence[str], costs: Mapping[str, Sequence[float]]) -> Figure:
    """A group of bars for each size. The costs are shares of the unpruned model's."""
    figure, axes = _chart("Cost, as a share of unpruned", "Budget")
    width = 0.8 / len(costs)
    for number, (name, values) in enumerate(costs.items()):
        offset = (number + 0.5) * width - 0.4
        axes.bar([i + offset for i in range(len(sizes))], values, width, color=COLOURS[number], label=name)
    axes.set_xticks(range(len(sizes)), [size.replace(", ", "\n") for size in sizes])
    _in_percent(axes)
    _legend_below(figure)
    return figure
