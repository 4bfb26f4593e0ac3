"""A sweep's table, as rows of text, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Mapping
from statistics import stdev
from typing import Any

from vlmprune.apps.evaluate.intervals import with_interval

PUBLISHED = "published, not run here"
LATEX = {
    **{x: f"\\{x}" for x in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    # After a line break these would be read as its arguments, and two hyphens would make a dash.
    **{x: f"{{{x}}}" for x in "[]*-"},
}


def table_rows(results: Mapping[str, Any]) -> list[list[str]]:
    """The header, and then a row for each arm, each followed by any that were published for it."""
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
        kept = with_interval(arm["kept"] if arm is not unpruned else {**arm["kept"], "low": None})
        if len(seeds := arm.get("kept_by_seed", {})) > 1:
            kept += f", sd {100 * stdev(seeds.values()):.1f} over {len(seeds)} seeds"
        rows.append(
            [
                arm["name"],
                *(f"{arm['scores'][task]['value'] * scale:.1f}" for task, scale in scales.items()),
                kept,
                f"{arm['image_tokens_layer_average']:.0f}",
                f"{arm['cache_bytes'] / unpruned['cache_bytes']:.0%}",
                f"{arm['seconds']:.2f}",
                f"{arm['answers_changed'] / sum(task['items'] for task in tasks):.0%}",
                ", ".join(losses),
            ]
        )
        for row in _published(results):
            if row["arm"] == arm["name"]:
                scores = [f"{row['scores'][task]:.1f}" if task in row["scores"] else "" for task in scales]
                rows.append([f"  {PUBLISHED}", *scores, *[""] * (len(rows[0]) - len(scores) - 1)])
    return rows


def _published(results: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Those of the arms and tasks that were run."""
    arms, tasks = ({x["name"] for x in results[key]} for key in ("arms", "tasks"))
    return [
        x for x in results["config"].get("published", ()) if x["arm"] in arms and tasks & set(x["scores"])
    ]


def notes_of(results: Mapping[str, Any]) -> list[str]:
    sources: dict[str, list[str]] = {}
    for row in _published(results):
        sources.setdefault(row["source"], []).append(row["arm"])
    credits = [f"Published scores for {', '.join(arms)}: {source}." for source, arms in sources.items()]
    return [*results["notes"], *credits]


def _paragraphs(results: Mapping[str, Any]) -> list[str]:
    tasks = ", ".join(
        f"{task['name']} ({task['items']} items, {task['metric']})" for task in results["tasks"]
    )
    setup = results["environment"]
    return [
        f"{results['config']['model']} on {tasks}. {setup['hardware']}, {setup['dtype']}, "
        f"{setup['processes']} process(es) of {setup['threads']} thread(s).",
        "Kept is the mean over tasks of the score as a share of the unpruned one. Image tokens are averaged "
        "over layers. Cache is bytes against unpruned. Seconds are for one item, encoder included. "
        "A star marks a loss to a control whose paired 95% interval excludes zero.",
        *notes_of(results),
    ]


def _for_markdown(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def markdown(results: Mapping[str, Any]) -> str:
    header, *rows = ([_for_markdown(cell) for cell in row] for row in table_rows(results))
    rule = ["---", *["---:"] * (len(header) - 2), "---"]
    table = "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))
    return "\n\n".join([table, *map(_for_markdown, _paragraphs(results))]) + "\n"


def _for_latex(text: str) -> str:
    shown = (x for x in " ".join(text.split()) if not unicodedata.category(x).startswith("C"))
    return "".join(LATEX.get(x, x) for x in shown)


def latex(results: Mapping[str, Any]) -> str:
    """A float to `\\input`. The notes are comments, as a caption is the author's to finish."""

    def line(row: list[str]) -> str:
        return r"\quad " * row[0].startswith(" ") + " & ".join(map(_for_latex, row)) + r" \\"

    (header, *rows), (setting, meaning, *notes) = table_rows(results), _paragraphs(results)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {_for_latex(note)}" for note in notes),
        r"\begin{table*}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_for_latex(setting)} {_for_latex(meaning)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(header) - 2)}l}}",
        r"\toprule",
        line(header),
        r"\midrule",
        *map(line, rows),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
