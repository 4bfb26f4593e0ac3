"""A sweep's table, as rows of text, Markdown and LaTeX."""

import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from statistics import stdev

from vlmprune.apps.evaluate.intervals import with_interval
from vlmprune.apps.evaluate.sweep.controls import MOST_COST, Controls, Results, Row
from vlmprune.apps.evaluate.sweep.view import WHOLE, View, budget_of, chosen, groups_of, model_of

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
NOT_IN_KEPT = "{} is left out of the kept column: its unpruned score is zero, or lower is better."
# A report must not import the cache methods, which need torch. A test keeps this equal to their own floor.
BUDGET_FLOOR = 32
CONTROLS = {
    "random": "by random image tokens of the same cost",
    "resize": "by the image size that is nearest in cost",
    "no image": "by the question alone",
}
COSTS = {"tokens": "image tokens", "cache": "cache", "vision": "encoder's work"}
BEST = "The best score at each budget is {}."


class Best(str):
    """The text of a cell that is the best in its group."""


@dataclass(frozen=True)
class Column:
    header: str
    text: Callable[[Row], str]
    meaning: str = ""  # a sentence for the caption
    merit: Callable[[Row], float | None] = lambda arm: None  # the highest in a group is marked
    is_default: bool = True
    task: str | None = None  # the task whose scores it holds


class Table:
    """One row for each result, grouped by budget, with the result's controls in columns beside it."""

    def __init__(self, results: Results, view: View = WHOLE) -> None:
        self.results, self.controls = results, Controls(results)
        self.groups = groups_of(results, view)
        self.arms = [arm for group in self.groups for arm in group]
        known = self._known_columns()
        names = {key: ["tasks" if x.task else x.header, x.task or ""] for key, x in known.items()}
        keys = chosen("column", view.columns, names) or [key for key, x in known.items() if x.is_default]
        self.columns = [known[key] for key in keys]
        self.header = ["", *(column.header for column in self.columns)]
        self.cells = [list(self._cells(group)) for group in self.groups]

    def _known_columns(self) -> dict[str, Column]:
        unpruned, items = self.controls.unpruned, sum(task["items"] for task in self.results["tasks"])

        def share(cost: str, arm: Row) -> str:
            return f"{arm[cost] / (unpruned[cost] or 1):.0%}"

        def control(kind: str) -> Column:
            meaning = f"{kind.capitalize()} is the score kept {CONTROLS[kind]}."
            is_used = any(kind in self._controls_of(arm) for arm in self.arms)
            return Column(kind.capitalize(), partial(self._control, kind), meaning, is_default=is_used)

        budget = Column(
            "Budget", lambda x: str(budget_of(x)), is_default=any(budget_of(x).sizes for x in self.arms)
        )
        others = {
            "kept": Column(
                "Kept (95% interval)",
                lambda x: with_interval({**x["kept"], "low": None} if x is unpruned else x["kept"]) + _sd(x),
                "Kept is the mean over tasks of the score as a share of the unpruned one.",
                merit=lambda x: x["kept"]["value"],
            ),
            **{kind.replace(" ", "_"): control(kind) for kind in CONTROLS},
            "tokens": Column(
                "Image tokens",
                lambda x: f"{x['image_tokens_layer_average']:.0f}",
                "Image tokens are averaged over layers.",
            ),
            "cache": Column(
                "Cache",
                lambda x: share("cache_bytes", x) + " (minimum)" * bool(self._at_floor(x)),
                "Cache is its size in bytes as a share of the unpruned model's."
                + " Minimum marks a budget that was raised to the smallest cache allowed."
                * any(map(self._at_floor, self.arms)),
            ),
            "flops": Column(
                "FLOPs",
                partial(share, "flops"),
                "FLOPs are the decoder's, as a share of the unpruned model's.",
                is_default=False,
            ),
            "seconds": Column(
                "Seconds", lambda x: f"{x['seconds']:.2f}", "Seconds are for one item, encoder included."
            ),
            "changed": Column("Changed", lambda x: f"{x['answers_changed'] / items:.0%}"),
            "loses_to": Column(
                "Loses to",
                self._losses,
                "A star marks a loss to a control whose paired 95% interval excludes zero.",
                is_default=any(map(self.controls.of, self.arms)),
            ),
        }
        # A task may have the name of another column, which must not replace it.
        tasks = {
            f"{name} score" if name in ("budget", *others) else name: self._task_column(name)
            for name in (task["name"] for task in self.results["tasks"])
        }
        return {"budget": budget, **tasks, **others}

    def _task_column(self, task: str) -> Column:
        def score(arm: Row) -> float:
            return float(arm["scores"][task]["value"])

        # Shares and CIDEr are printed times 100, as in papers; a total such as MME's is printed as it is.
        scale = 100 if all(score(arm) <= 5 for arm in self.results["arms"]) else 1
        # A task with a positive unpruned score is left out of the kept column only if lower is better.
        is_loss = NOT_IN_KEPT.format(task) in self.results["notes"] and score(self.controls.unpruned) > 0
        return Column(
            task,
            lambda x: f"{score(x) * scale:.1f}",
            merit=lambda x: -score(x) if is_loss else score(x),
            task=task,
        )

    def _controls_of(self, arm: Row) -> Mapping[str, Row]:
        """The question alone is a control of the unpruned model too."""
        if arm is not self.controls.unpruned:
            return self.controls.of(arm)
        return {x["series"]: x for x in self.results["arms"][1:] if x["stage"] is None and not x["plan"]}

    def _control(self, kind: str, arm: Row) -> str:
        if (control := self._controls_of(arm).get(kind)) is None:
            return "-" if arm["role"] == "method" else ""
        text = with_interval({**control["kept"], "low": None}) + _sd(control)
        if control["stage"] is None:
            return text
        own, other = (self.controls.cost(x, arm["stage"]) for x in (arm, control))
        return text + f" at {other:.0%} of the {COSTS[arm['stage']]}" * (abs(other - own) > 0.05)

    def _losses(self, arm: Row) -> str:
        return ", ".join(
            kind + "*" * ((arm["lead_over_controls"][control["name"]]["high"] or 0) < 0)
            for kind, control in self.controls.of(arm).items()
            if control["name"] in arm["loses_to"]
        )

    def _at_floor(self, arm: Row) -> int:
        """On how many samples a cache method's share of the prompt was raised to the floor."""
        share = re.search(r"\bbudget=(0\.\d+)", arm["plan"] or arm["name"])
        if share is None or arm["role"] != "method":
            return 0
        return sum(Fraction(share[1]) * x["prompt_tokens"] < BUDGET_FLOOR for x in self.controls.samples(arm))

    def _cells(self, group: Sequence[Row]) -> Iterator[list[str]]:
        """A row for each arm, each followed by any that were published for it."""
        for arm in group:
            yield [arm["name"], *(_cell(column, arm, group) for column in self.columns)]
            for row in self._published():
                if row["arm"] == arm["name"]:
                    scores = (row["scores"].get(column.task) for column in self.columns)
                    yield [f"  {PUBLISHED}", *("" if x is None else f"{x:.1f}" for x in scores)]

    def _published(self) -> list[Row]:
        """Those of the arms and tasks that are shown."""
        arms, tasks = {arm["name"] for arm in self.arms}, {column.task for column in self.columns}
        rows = self.results["config"].get("published", ())
        return [x for x in rows if x["arm"] in arms and tasks & set(x["scores"])]

    def marks(self, manner: str) -> list[str]:
        """The sentence that explains the marks, if there are any."""
        cells = (cell for group in self.cells for row in group for cell in row)
        return [BEST.format(manner)] * any(isinstance(cell, Best) for cell in cells)

    def notes(self) -> Iterator[str]:
        yield from self.results["notes"]
        for kind in CONTROLS:
            if names := [arm["name"] for arm in self.arms if kind in self.controls.left_out(arm)]:
                yield f"The {kind} control is left out for {', '.join(names)}: it could not match the cost."
        for arm in self.arms:
            sizes, held = budget_of(arm).sizes, self.controls.cost(arm, "cache")
            if count := self._at_floor(arm):
                yield (
                    f"{arm['name']} was raised to the minimum cache size of {BUDGET_FLOOR} entries on "
                    f"{count} of {len(self.controls.samples(arm))} samples, whose prompts are short. "
                    "A budget that is given as a count has no such minimum."
                )
            elif arm["stage"] == "cache" and sizes and held > MOST_COST * sizes[-1]:
                yield (
                    f"{arm['name']} holds {held:.0%} of the cache, for a budget of {sizes[-1]:.0%}. "
                    "That counts the method's own state, and any entries that it leaves uncompressed."
                )
        sources: dict[str, list[str]] = {}
        for row in self._published():
            sources.setdefault(row["source"], []).append(row["arm"])
        yield from (f"Published scores for {', '.join(arms)}: {source}." for source, arms in sources.items())

    def caption(self) -> list[str]:
        """What was run, and then what the columns mean."""
        tasks = ", ".join(f"{x['name']} ({x['items']} items, {x['metric']})" for x in self.results["tasks"])
        setup = self.results["environment"]
        return [
            f"{model_of(self.results)} on {tasks}. {setup['hardware']}, {setup['dtype']}, "
            f"{setup['processes']} process(es) of {setup['threads']} thread(s).",
            " ".join([*(x.meaning for x in self.columns if x.meaning), *self.marks("in bold")]),
        ]


def _sd(arm: Row) -> str:
    seeds = arm.get("kept_by_seed", {})
    return f", sd {100 * stdev(seeds.values()):.1f} over {len(seeds)} seeds" if len(seeds) > 1 else ""


def _cell(column: Column, arm: Row, group: Sequence[Row]) -> str:
    """Nothing is marked among rows that share no budget, or that all score the same."""
    merits = {x["name"]: round(merit, 9) for x in group if (merit := column.merit(x)) is not None}
    is_contest = bool(budget_of(arm).sizes) and len(set(merits.values())) > 1
    is_best = is_contest and merits.get(arm["name"]) == max(merits.values())
    return Best(column.text(arm)) if is_best else column.text(arm)


def table_rows(results: Results, view: View = WHOLE) -> list[list[str]]:
    """The header and the rows, for a terminal."""
    table = Table(results, view)
    rows = (row for group in table.cells for row in group)
    return [table.header, *([f"[{x}]" if isinstance(x, Best) else x for x in row] for row in rows)]


def notes_of(results: Results, view: View = WHOLE) -> list[str]:
    """What a terminal shows under the rows."""
    table = Table(results, view)
    return [*table.marks("in brackets"), *table.notes()]


def _for_markdown(text: str) -> str:
    escaped = re.sub(r"([\\`*\[\]<>|&]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
    return f"**{escaped}**" if isinstance(text, Best) else escaped


def markdown(results: Results, view: View = WHOLE) -> str:
    table = Table(results, view)
    rule = ["---", *("---" if x.header == "Loses to" else "---:" for x in table.columns)]
    rows = (table.header, rule, *(row for group in table.cells for row in group))
    lines = "\n".join(f"| {' | '.join(map(_for_markdown, row))} |" for row in rows)
    return "\n\n".join([lines, *(_for_markdown(x) for x in (*table.caption(), *table.notes()) if x)]) + "\n"


def _for_latex(text: str) -> str:
    shown = (x for x in " ".join(text.split()) if not unicodedata.category(x).startswith("C"))
    escaped = "".join(LATEX.get(x, x) for x in shown)
    return rf"\textbf{{{escaped}}}" if isinstance(text, Best) else escaped


def latex(results: Results, view: View = WHOLE) -> str:
    """A float to `\\input`. The notes are comments, as a caption is the author's to finish."""

    def line(row: list[str]) -> str:
        return r"\quad " * row[0].startswith(" ") + " & ".join(map(_for_latex, row)) + r" \\"

    table = Table(results, view)
    alignment = "".join("l" if x.header == "Loses to" else "r" for x in table.columns)
    lines = [
        r"% Needs \usepackage{booktabs}.",
        *(f"% {_for_latex(note)}" for note in table.notes()),
        r"\begin{table*}",
        r"\centering\scriptsize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{_for_latex(' '.join(table.caption()))}}}",
        rf"\begin{{tabular}}{{l{alignment}}}",
        r"\toprule",
        line(table.header),
        *(text for group in table.cells for text in (r"\midrule", *map(line, group))),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table*}",
    ]
    return "\n".join(lines) + "\n"
