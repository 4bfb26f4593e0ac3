"""The files that a sweep writes."""

import csv
import io
import json
import re
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from vlmprune.evaluate.intervals import with_interval
from vlmprune.evaluate.sweep.plot import save_plot
from vlmprune.io.files import publish, write_text

RESULTS_VERSION = 1
FILES = ("results.json", "summary.csv", "samples.csv", "changed.csv", "table.md", "plot.png", "config.yaml")


def write_outputs(config: str, results: Mapping[str, Any] | None, folder: Path) -> None:
    """Only the config, until there are results. Files that differ from these are kept, under other names."""
    with tempfile.TemporaryDirectory(prefix=".new-", dir=folder) as name:
        write_text(Path(name, "config.yaml"), config)
        if results is not None:
            _write_results(results, Path(name))
        if kept := publish(sorted(Path(name).iterdir()), folder):
            print(f"What {folder} held before is kept there as {', '.join(kept)}.", file=sys.stderr)


def _write_results(results: Mapping[str, Any], folder: Path) -> None:
    write_text(folder / "results.json", json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    samples = results["samples"]
    _write_csv(folder / "summary.csv", _summary_rows(results))
    _write_csv(folder / "samples.csv", samples)
    _write_csv(folder / "changed.csv", [sample for sample in samples if sample["changed"]], list(samples[0]))
    write_text(folder / "table.md", markdown(results))
    save_plot(results, folder / "plot.png")


def _summary_rows(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows = []
    for arm in results["arms"]:
        row = {"arm": arm["name"], "role": arm["role"]}
        for task, score in arm["scores"].items():
            row[f"{task} score"] = score["value"]
            row |= {f"{task} change {end}": score["change"][end] for end in ("low", "high")}
        row |= {
            "kept": arm["kept"]["value"],
            "kept low": arm["kept"]["low"],
            "kept high": arm["kept"]["high"],
        }
        row |= {name: arm[name] for name in ("image_tokens_layer_average", "cache_bytes", "flops", "seconds")}
        rows.append(
            {**row, "answers_changed": arm["answers_changed"], "loses_to": "; ".join(arm["loses_to"])}
        )
    return rows


def _cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula and not re.fullmatch(r"[+-]?\d+(\.\d+)?", value) else value


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["version", *map(_cell, columns or rows[0])])
    writer.writerows([RESULTS_VERSION, *map(_cell, row.values())] for row in rows)
    write_text(path, text.getvalue(), "utf-8-sig")  # without the mark, Excel misreads anything but ASCII


def _escaped(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def table_rows(results: Mapping[str, Any]) -> list[list[str]]:
    """The header, and then a row for each arm."""
    tasks, unpruned = results["tasks"], results["arms"][0]
    # Shares and CIDEr are printed times 100, as in papers; a total such as MME's is printed as it is.
    scales = {
        x["name"]: 100 if all(a["scores"][x["name"]]["value"] <= 5 for a in results["arms"]) else 1
        for x in tasks
    }
    rows = [["", *scales, "Kept (95% interval)", "Image tokens", "Cache", "Seconds", "Changed", "Loses to"]]
    for arm in results["arms"]:
        losses = [
            name.partition(" as ")[0] + ("*" if (arm["lead_over_controls"][name]["high"] or 0) < 0 else "")
            for name in arm["loses_to"]
        ]
        rows.append(
            [
                arm["name"],
                *(f"{arm['scores'][task]['value'] * scale:.1f}" for task, scale in scales.items()),
                with_interval(arm["kept"] if arm is not unpruned else {**arm["kept"], "low": None}),
                f"{arm['image_tokens_layer_average']:.0f}",
                f"{arm['cache_bytes'] / unpruned['cache_bytes']:.0%}",
                f"{arm['seconds']:.2f}",
                f"{arm['answers_changed'] / sum(task['items'] for task in tasks):.0%}",
                ", ".join(losses),
            ]
        )
    return rows


def markdown(results: Mapping[str, Any]) -> str:
    header, *rows = ([_escaped(cell) for cell in row] for row in table_rows(results))
    rule = ["---", *["---:"] * (len(header) - 2), "---"]
    tasks = ", ".join(
        f"{task['name']} ({task['items']} items, {task['metric']})" for task in results["tasks"]
    )
    setup = results["environment"]
    paragraphs = [
        f"{results['config']['model']} on {tasks}. {setup['hardware']}, {setup['dtype']}, "
        f"{setup['processes']} process(es) of {setup['threads']} thread(s).",
        "Kept is the mean over tasks of the score as a share of the unpruned one. Image tokens are averaged "
        "over layers. Cache is bytes against unpruned. Seconds are for one item, encoder included. "
        "A star marks a loss to a control whose paired 95% interval excludes zero.",
        *results["notes"],
    ]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return "\n\n".join([table, *map(_escaped, paragraphs)]) + "\n"
