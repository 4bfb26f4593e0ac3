"""Compares the GPU benchmark's results with their aims, and describes them in words."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

AIM = 0.9
AIMS = {
    "first-token": f"first token at {AIM:.0%} of the FLOP ratio",
    "pages": f"first token at {AIM:.0%} of the FLOP ratio, the encoder's FLOPs included",
    "decoding": f"decoding at {AIM:.0%} of its limit",
    "compiled": "a second pass that replays graphs for every request, and compiles and records none",
}
Result = Mapping[str, Any]


def verdict(part: str, result: Result) -> bool | None:
    """Return whether a result meets its aim, or None if it has no aim or too little was measured."""
    if part in ("first-token", "pages"):
        return bool(result["of_flop_ratio"]["first_token"]["median"] >= AIM)
    if part == "decoding" and result["of_limit"]:
        return bool(result["of_limit"]["median"] >= AIM)
    if part.startswith("compiled-") and "speed_up" in result:
        counts = [request["graphs"] for request in result["second_pass"]]
        return all(x["replayed"] and not x["compiled"] and not x["recorded"] for x in counts)
    return None


def summary(part: str, steps: Mapping[str, Result], is_rehearsal: bool) -> Iterator[str]:
    counts = Counter(step["status"] for step in steps.values())
    states = ", ".join(f"{count} {status}" for status, count in counts.items()) or "not begun"
    aim = None if is_rehearsal else AIMS.get("compiled" if part.startswith("compiled-") else part)
    yield f"{part}: {states}" + (f". Aim: {aim}" if aim else "")
    for name, step in steps.items():
        if "error" in step:
            yield f"  {name}: FAILED: {_cause(step['error'])}"
        elif "result" in step:
            ending = {True: "; meets the aim", False: "; MISSES the aim", None: ""}[step.get("meets_aim")]
            yield f"  {name}: {_figures(step['result'])}{ending}"


def _figures(result: Result) -> str:
    if "of_flop_ratio" in result:
        shares, selection = result["of_flop_ratio"], result["seconds"]["pruned"]["selection"]["median"]
        gain = result["speed_up"]["first_token"]["median"]
        return (
            f"first token {gain:.2f}x, {_share(shares['first_token'])} "
            f"of the FLOP ratio {result['flop_ratio']:.2f}; prefill alone {shares['prefill']['median']:.0%}; "
            f"selection {selection * 1000:.1f} ms"
        )
    if "drafts" in result:
        return "; ".join(
            f"{name} {x['decoding']:.2f}x at {x['tokens_per_pass']:.1f} tokens a pass"
            for name, x in result["drafts"].items()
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


def _cause(error: str) -> str:
    """Return the first line that pytest marks with E, or else the last line of a traceback."""
    lines = error.strip().splitlines() or [""]
    return next((line[1:].strip() for line in lines if line.startswith("E ")), lines[-1])
