"""The results against their aims, in words."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from vlmprune.apps.bench.gpu.record import PartRecord

AIM = 0.9
AIMS = {
    "first-token": f"first token at {AIM:.0%} of the FLOP ratio",
    "pages": f"first token at {AIM:.0%} of the FLOP ratio, the encoder's FLOPs included",
    "decoding": f"decoding at {AIM:.0%} of its limit",
    "compiled": "a second pass that replays graphs for every request, and compiles and records none",
}
Result = Mapping[str, Any]


def aim_of(part: str) -> str | None:
    return AIMS.get("compiled" if part.startswith("compiled-") else part)


def meets_aim(part: str, result: Result) -> bool | None:
    """None where there is no aim, or too little was measured."""
    if part in ("first-token", "pages"):
        return bool(result["of_flop_ratio"]["first_token"]["median"] >= AIM)
    if part == "decoding" and result["of_limit"]:
        return bool(result["of_limit"]["median"] >= AIM)
    if part.startswith("compiled-") and "speed_up" in result:
        counts = [request["graphs"] for request in result["second_pass"]]
        return all(x["replayed"] and not x["compiled"] and not x["recorded"] for x in counts)
    return None


def judge(record: PartRecord) -> None:
    """Write the verdicts beside the figures. Those of a rehearsal would say nothing."""
    if (aim := aim_of(record.name)) and not record.fields["setup"]["rehearsal"]:
        record.fields["aim"] = aim
        for step in record.steps.values():
            step["meets_aim"] = meets_aim(record.name, step["result"]) if "result" in step else None
        record.save()


def summary(record: PartRecord) -> Iterator[str]:
    counts = Counter(step["status"] for step in record.steps.values())
    states = ", ".join(f"{count} {status}" for status, count in counts.items()) or "not begun"
    yield f"{record.name}: {states}" + (f". Aim: {aim}" if (aim := record.fields.get("aim")) else "")
    if "error" in record.fields:
        yield f"  error: {_last_line(record.fields['error'])}"
    for name, step in record.steps.items():
        if "error" in step:
            yield f"  {name}: FAILED: {_last_line(step['error'])}"
        elif "result" in step:
            verdict = {True: "; meets the aim", False: "; MISSES the aim", None: ""}[step.get("meets_aim")]
            yield f"  {name}: {_figures(step['result'])}{verdict}"


def _figures(result: Result) -> str:
    if "of_flop_ratio" in result:
        shares, selection = result["of_flop_ratio"], result["seconds"]["pruned"]["selection"]["median"]
        gain = result["speed_up"]["first_token"]["median"]
        return (
            f"first token {gain:.2f}x, {_share(shares['first_token'])} "
            f"of the FLOP ratio {result['flop_ratio']:.2f}; prefill alone {shares['prefill']['median']:.0%}; "
            f"selection {selection * 1000:.1f} ms"
        )
    if "of_limit" in result:
        share = f", {_share(result['of_limit'])} of its limit" if result["of_limit"] else ""
        return f"{result['per_token']['own']['median'] * 1000:.1f} ms a token{share}"
    passes = []
    for name in ("plain", "first_pass", "second_pass"):
        if requests := result.get(name):
            times = "/".join(f"{request['per_token'] * 1000:.1f}" for request in requests)
            counts = (f"{sum(x['graphs'][kind] for x in requests)} {kind}" for kind in requests[0]["graphs"])
            graphs = "" if name == "plain" else f" ({', '.join(counts)})"
            passes.append(f"{name.replace('_', ' ')} {times} ms a token{graphs}")
    return "; ".join(passes)


def _share(spread: Mapping[str, float]) -> str:
    return f"{spread['median']:.0%} ({spread['low']:.0%} to {spread['high']:.0%})"


def _last_line(error: str) -> str:
    lines = error.strip().splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])  # pytest's mark
