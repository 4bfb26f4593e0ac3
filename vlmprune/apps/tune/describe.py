"""The result of a search, or of testing one plan, in words, as a table and as a config."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from vlmprune.apps.evaluate.intervals import with_interval

Result = Mapping[str, Any]
QUALITIES = {"score": "of the unpruned score", "agreement": "agreement with the unpruned answers"}


def table_rows(result: Result) -> list[list[str]]:
    def cells(outcome: Result | None) -> list[str]:
        return (
            ["-", "-"] if outcome is None else [f"{outcome['speed_up']:.2f}x", with_interval(outcome["kept"])]
        )

    rows = [["", "tuning: speed", "kept (95% interval)", "held out: speed", "kept", "verdict"]]
    for x in result["tried"]:
        verdict = x["held_out"]["verdict"] if x["held_out"] else "-"
        rows.append([x["name"], *cells(x["tuning"]), *cells(x["held_out"]), verdict])
    return rows


def finding(result: Result) -> str:
    """The speed and quality of a plan that was tested alone."""
    return f"{_speed_and_quality(result, result['quality'])}, on {result['items']} item(s)"


def held_out_finding(result: Result, kind: str) -> str:
    outcome, items = result[kind]["held_out"], result["items"]["held_out"]
    return f"{_speed_and_quality(outcome, result['quality'])}, on {items} held-out items"


def _speed_and_quality(outcome: Result, quality: str) -> str:
    return f"{outcome['speed_up']:.2f}x as fast, with {with_interval(outcome['kept'])} {QUALITIES[quality]}"


def changes(name: str, evidence: Result, quality: str) -> Iterator[str]:
    """What a plan changed, beside the noise floor."""

    def counts(side: str) -> str:
        answers, numbers = (
            "{} of {} images ({:.0%} to {:.0%})".format(x["images"], evidence["images"], *x["interval"])
            for x in (evidence["changes"][kind][side] for kind in ("answers", "numbers"))
        )
        return f"changed an answer on {answers}, and a number on {numbers}"

    yield f"{name} {counts('plan')}."
    yield (
        "The noise floor, which is the unpruned model on images moved by two pixels, "
        f"{counts('noise_floor')}, with {with_interval(evidence['noise_floor'])} {QUALITIES[quality]}."
    )
    differences = [
        f"{'more' if x['plan']['images'] > x['noise_floor']['images'] else 'fewer'} {kind}"
        for kind, x in evidence["changes"].items()
        if x["distinguishable"]
    ]
    tests = ", ".join(f"p = {x['p_value']:.2g} for {kind}" for kind, x in evidence["changes"].items())
    if differences:
        yield f"It is distinguishable from the noise floor: it changes {' and '.join(differences)} ({tests})."
    else:
        yield f"It is not distinguishable from the noise floor on these images ({tests})."


def judgement(evidence: Result, floor: float) -> str:
    if evidence["verdict"] == "safe":
        return f"It is safe: its whole 95% interval meets the floor of {floor * 100:g}%."
    if evidence["verdict"] == "unsafe":
        return f"It is not safe on these items: it falls below the floor of {floor * 100:g}%."
    remedy = "It is so near the floor that no number of images would settle it: lower --floor."
    if more := evidence["more_images"]:
        remedy = f"About {more:,} more image(s) like these would settle it, if --limit allows them."
    return (
        f"It is not shown to be safe: it meets the floor of {floor * 100:g}%, but {evidence['images']} "
        f"image(s) are too few to rule out a lower quality. {remedy}"
    )


def conclusion(result: Result) -> Iterator[str]:
    yield f"{result['plan']['name']} is {finding(result)}; {result['answers_changed']} answer(s) changed."
    yield from changes("It", result, result["quality"])
    yield judgement(result, result["floor"])


def search_conclusion(result: Result) -> Iterator[str]:
    tested = [x for x in result["tried"] if x["held_out"]]
    if shown := result["plan"] or result["resize"] or next(iter(tested), None):
        yield from changes(shown["name"], shown["held_out"], result["quality"])
    elif closest := result["closest"]:
        yield from changes(f"{closest['name']}, which kept the most quality,", closest, result["quality"])
    for x in tested:
        if x["held_out"]["verdict"] == "unsure":
            yield f"{x['name']} was tested on the held-out items. {judgement(x['held_out'], result['floor'])}"
    if result["verdict"] == "nothing":
        yield f"Nothing is shown to be safe and faster, at a floor of {result['floor'] * 100:g}%."
    if result["verdict"] == "resize":
        finding = held_out_finding(result, "resize")
        yield f"Resizing is better than any plan: {result['resize']['name']} is {finding}."
    if result["plan"]:
        yield f"The fastest safe plan is {result['plan']['name']}: {held_out_finding(result, 'plan')}."
    if result["plan"] and result["longest_edge"]:
        yield f"It was measured with the processor's longest_edge at {result['longest_edge']}."


def config_text(result: Result, finding: str) -> str:
    setting = f"{json.dumps(result['model'])}, {result['environment']['dtype']}"
    edge = f", longest edge {result['longest_edge']}" if result["longest_edge"] else ""
    header = f"# From vlmprune tune, for {setting}{edge}:\n# {finding}.\n"
    return header + yaml.safe_dump(result["plan"]["config"], sort_keys=False)
