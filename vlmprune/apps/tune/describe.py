"""The result of a search, or of testing one plan, in words, as a table and as a config."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from vlmprune.apps.evaluate.intervals import with_interval

Result = Mapping[str, Any]
QUALITIES = {"score": "of the unpruned score", "agreement": "agreement with the unpruned answers"}
FEW_ITEMS = 25


def table_rows(result: Result) -> list[list[str]]:
    def cells(outcome: Result | None) -> list[str]:
        return (
            ["-", "-"] if outcome is None else [f"{outcome['speed_up']:.2f}x", with_interval(outcome["kept"])]
        )

    header = ["", "tuning: speed", "kept (95% interval)", "held out: speed", "kept"]
    return [header, *([x["name"], *cells(x["tuning"]), *cells(x["held_out"])] for x in result["tried"])]


def finding(result: Result) -> str:
    """The speed and quality of a plan that was tested alone."""
    return f"{_speed_and_quality(result, result['quality'])}, on {result['items']} item(s)"


def held_out_finding(result: Result, kind: str) -> str:
    outcome, items = result[kind]["held_out"], result["items"]["held_out"]
    return f"{_speed_and_quality(outcome, result['quality'])}, on {items} held-out items"


def _speed_and_quality(outcome: Result, quality: str) -> str:
    return f"{outcome['speed_up']:.2f}x as fast, with {with_interval(outcome['kept'])} {QUALITIES[quality]}"


def conclusion(result: Result) -> Iterator[str]:
    yield f"{result['plan']['name']} is {finding(result)}; {result['answers_changed']} answer(s) changed."
    floor = f"the floor of {result['floor']:.0%}"
    yield {
        "safe": f"It is safe on these items: its whole interval is above {floor}.",
        "unsure": f"It meets {floor}, but these items are too few to rule out less: more would settle it.",
        "unsafe": f"It is not safe on these items: it falls below {floor}.",
    }[result["verdict"]]


def search_conclusion(result: Result) -> Iterator[str]:
    if result["verdict"] == "nothing":
        yield f"Nothing is safe and faster, at a floor of {result['floor']:.0%}."
        return
    if result["verdict"] == "resize":
        finding = held_out_finding(result, "resize")
        yield f"Resizing is better than any plan: {result['resize']['name']} is {finding}."
    if result["plan"]:
        yield f"The fastest safe plan is {result['plan']['name']}: {held_out_finding(result, 'plan')}."
    if result["plan"] and result["longest_edge"]:
        yield f"That is with the processor's longest_edge at {result['longest_edge']}."
    low = result[result["verdict"]]["held_out"]["kept"]["low"]
    if low is None or low < result["floor"] or result["items"]["held_out"] < FEW_ITEMS:
        yield "These items are too few to rule out a quality below the floor: more would settle it."


def config_text(result: Result, finding: str) -> str:
    setting = f"{json.dumps(result['model'])}, {result['environment']['dtype']}"
    edge = f", longest edge {result['longest_edge']}" if result["longest_edge"] else ""
    header = f"# From vlmprune tune, for {setting}{edge}:\n# {finding}.\n"
    return header + yaml.safe_dump(result["plan"]["config"], sort_keys=False)
