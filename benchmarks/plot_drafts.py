"""Draw the README's picture from the output of `vlmprune bench FILES --drafts --json`.

python benchmarks/plot_drafts.py docs/exact.png RESULTS.json...
"""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

ARMS = {
    "stock": "Plain transformers",
    "text layer": "exact, drafting from\nthe PDF's text",
    "ocr": "exact, drafting from OCR\n(its time included)",
}
STAGES = {"first_token": ("Until the first token", "#9aa7b5"), "decode": ("Decoding", "#2b5fa8")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("results", type=Path, nargs="+")
    given = parser.parse_args()
    runs = [json.loads(x.read_text()) for x in given.results]
    pages = [request["arms"] for run in runs for request in run["requests"]]
    arms = [x for x in ARMS if all(x in page for page in pages)]
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes, totals = figure.subplots(), [0.0] * len(arms)
    for stage, (label, colour) in STAGES.items():
        seconds = [sum(page[arm][stage] for page in pages) / len(pages) for arm in arms]
        bars = axes.barh([ARMS[x] for x in arms], seconds, 0.6, totals, label=label, color=colour)
        totals = [before + own for before, own in zip(totals, seconds, strict=True)]
    labels = [f"{totals[0]:.0f} s"]
    for arm, total in zip(arms[1:], totals[1:], strict=True):
        same = sum(page[arm]["same"] for page in pages)
        labels.append(
            f"{total:.0f} s: {totals[0] / total:.1f} times as fast, {same} of {len(pages)} identical"
        )
    axes.bar_label(bars, labels, padding=5)
    machine = "{threads} cores of an {hardware}, {dtype}".format(**runs[0]["environment"])
    axes.set(xlabel=f"Seconds for each page ({Path(runs[0]['model']).name}, {machine})")
    axes.set(xlim=(0, 1.1 * totals[0]), ylim=(len(arms) - 0.5, -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(STAGES), frameon=False)
    figure.savefig(given.picture, dpi=150)


if __name__ == "__main__":
    main()
