"""The files that a sweep writes."""

import json
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vlmprune.apps.evaluate.sweep.controls import Controls
from vlmprune.apps.evaluate.sweep.plot import save_plots
from vlmprune.apps.evaluate.sweep.table import latex, markdown
from vlmprune.apps.evaluate.sweep.view import WHOLE, View
from vlmprune.errors import InputError, first_line
from vlmprune.io.files import publish, write_text
from vlmprune.io.tables import CSV_ENCODING, csv_text

RESULTS_VERSION = 1
PLOTS = ("plot.png", "plot.pdf", "plot.svg")
FILES = (
    "results.json",
    "summary.csv",
    "samples.csv",
    "changed.csv",
    "table.md",
    "table.tex",
    *PLOTS,
    "config.yaml",
)


def write_outputs(config: str, results: Mapping[str, Any] | None, folder: Path) -> None:
    """Only the config, until there are results. Files that differ from these are kept, under other names."""
    with _publishing(folder) as new:
        write_text(new / "config.yaml", config)
        if results is not None:
            _write_results(results, new)


def remake(source: Path, folder: Path | None, view: View = WHOLE) -> tuple[dict[str, Any], Path]:
    """Write the tables and plots of a sweep's folder or results.json again, and say where."""
    path = source / "results.json" if source.is_dir() else source
    try:
        results = json.loads(path.read_bytes())
        if results["version"] != RESULTS_VERSION:
            raise InputError(
                f"{path} has version {results['version']}; this vlmprune reads {RESULTS_VERSION}"
            )
        latex(results)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except InputError:
        raise
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path} is not the results of vlmprune eval: {first_line(error)}") from None
    (folder := folder or path.parent).mkdir(parents=True, exist_ok=True)
    with _publishing(folder) as new:
        _write_figures(results, new, view)
    return results, folder


@contextmanager
def _publishing(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".new-", dir=folder) as name:
        yield Path(name)
        if kept := publish(sorted(Path(name).iterdir()), folder):
            print(f"The earlier files in {folder} were kept as {', '.join(kept)}.", file=sys.stderr)


def _write_results(results: Mapping[str, Any], folder: Path) -> None:
    write_text(folder / "results.json", json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    samples = results["samples"]
    _write_csv(folder / "summary.csv", _summary_rows(results))
    _write_csv(folder / "samples.csv", samples)
    _write_csv(folder / "changed.csv", [sample for sample in samples if sample["changed"]], list(samples[0]))
    _write_figures(results, folder)


def _write_figures(results: Mapping[str, Any], folder: Path, view: View = WHOLE) -> None:
    write_text(folder / "table.md", markdown(results, view))
    write_text(folder / "table.tex", latex(results, view))
    save_plots(results, [folder / name for name in PLOTS], view)


def _summary_rows(results: Mapping[str, Any]) -> list[dict[str, Any]]:
    rows, controls = [], Controls(results)
    fair = {arm["name"]: controls.of(arm) for arm in results["arms"]}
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
        row |= {"answers_changed": arm["answers_changed"], "loses_to": "; ".join(arm["loses_to"])}
        rows.append({**row, "control_of": "; ".join(x for x, own in fair.items() if arm in own.values())})
    return rows


def _write_csv(path: Path, rows: Sequence[Mapping[str, Any]], columns: Sequence[str] = ()) -> None:
    header = ["version", *(columns or rows[0])]
    write_text(path, csv_text([header, *([RESULTS_VERSION, *row.values()] for row in rows)]), CSV_ENCODING)
