"""Whether one given plan keeps the answers to a user's own questions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

from vlmprune.apps.evaluate.agreement import worst_differences
from vlmprune.apps.evaluate.intervals import with_interval
from vlmprune.apps.evaluate.sweep.arms import Treatment
from vlmprune.apps.evaluate.sweep.trial import Bench
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.describe import QUALITIES
from vlmprune.apps.tune.judge import Asking, Judge, label
from vlmprune.plan.plan import Plan

VERIFY_VERSION = 1


def verify(bench: Bench, plan: Plan, rows: Sequence[Row], asking: Asking, floor: float) -> dict[str, Any]:
    """Nothing is chosen, so no items need to be held out."""
    judge, treatment = Judge(bench, asking, rows, "given"), Treatment(plan)
    outcome, pairs = judge(treatment), judge.pairs(treatment)
    value, low = outcome.kept["value"], outcome.kept["low"]
    return {
        "version": VERIFY_VERSION,
        "verdict": "unsafe" if value < floor - 1e-9 else "unsure" if low is None or low < floor else "safe",
        "floor": floor,
        "quality": "score" if asking.by_labels else "agreement",
        "items": len(rows),
        "plan": {"name": label(treatment), "config": plan.to_config()},
        **asdict(outcome),
        "answers_changed": sum(pair["answer"] != pair["unpruned_answer"] for pair in pairs),
        "differences": worst_differences(pairs),
        "notes": [*judge.notes_on_cuts(), *judge.notes_on_warnings(treatment)],
    }


def finding(result: Mapping[str, Any]) -> str:
    kept = f"{with_interval(result['kept'])} {QUALITIES[result['quality']]}"
    return f"{result['speed_up']:.2f}x as fast, with {kept}, on {result['items']} item(s)"


def conclusion(result: Mapping[str, Any]) -> Iterator[str]:
    yield f"{result['plan']['name']} is {finding(result)}; {result['answers_changed']} answer(s) changed."
    floor = f"the floor of {result['floor']:.0%}"
    yield {
        "safe": f"It is safe on these items: its whole interval is above {floor}.",
        "unsure": f"It meets {floor}, but these items are too few to rule out less: more would settle it.",
        "unsafe": f"It is not safe on these items: it falls below {floor}.",
    }[result["verdict"]]
