"""The benchmark's results in words and tables."""

from collections.abc import Iterator, Mapping
from typing import Any

from vlmprune.apps.bench.run import RECIPE

Results = Mapping[str, Any]
NOISY, WORTHWHILE = 0.05, 1.1


def _ratio(spread: Mapping[str, float] | None) -> str:
    return "-" if spread is None else f"{spread['median']:.2f} ({spread['low']:.2f}-{spread['high']:.2f})"


def _milliseconds(spread: Mapping[str, float]) -> str:
    digits = 0 if spread["median"] >= 0.1 else 1
    margin = max(spread["high"] - spread["median"], spread["median"] - spread["low"])  # it holds both ends
    return f"{spread['median'] * 1000:,.{digits}f} ±{margin * 1000:,.{digits}f}" if spread["median"] else "-"


def _memory(size: int | None, stock: int | None) -> str:
    return "-" if size is None or not stock else f"{size / 2**20:,.1f} MiB, {size / stock:.1%}"


def tables(results: Results) -> Iterator[list[list[str]]]:
    arms, stock = results["arms"], results["arms"][0]
    stages = ("encoder", "prefill", "selection", "per_token")
    yield [
        ["milliseconds", "encoder", "prefill", "of which selection", "per token"],
        *([arm["name"], *(_milliseconds(arm["seconds"][stage]) for stage in stages)] for arm in arms),
    ]
    rows = [
        [
            "speed against stock",
            "first token",
            "encoder",
            "prefill",
            "FLOP ratio",
            "decoding",
            "vs short prompt",
            "with decode=grow",
        ]
    ]
    for arm in arms:
        *prompt, decoding = (
            _ratio(arm["speed_up"][x]) for x in ("first_token", "encoder", "prefill", "per_token")
        )
        limits = _ratio(arm["decoding_of_limit"]), _ratio(arm["growing_of_limit"])
        rows.append([arm["name"], *prompt, f"{arm['flop_ratio']:.2f}", decoding, *limits])
    yield [rows[0], *rows[2:]]
    rows = [["first token, encoder included", "FLOP ratio", "share of it reached"]]
    rows += [[x["name"], f"{x['total_flop_ratio']:.2f}", _ratio(x["of_total_flop_ratio"])] for x in arms[2:]]
    yield rows
    rows = [["memory against stock", "peak", "cache", "keys and values alone"]]
    for arm in arms:
        shares = [_memory(arm[x], stock[x]) for x in ("peak_bytes", "cache_bytes", "key_value_bytes")]
        rows.append([arm["name"], *shares])
    yield rows
    if peers := results.get("kvpress"):
        yield [
            ["kvpress, against its own stock", "prefill", "decoding", "vs short prompt"],
            *([name, *map(_ratio, figures.values())] for name, figures in peers.items()),
        ]


def advice(results: Results, answer_tokens: int) -> Iterator[str]:
    stock, again, *others = results["arms"]

    def stages(arm: Mapping[str, Any]) -> dict[str, float]:
        seconds = {name: figure["median"] for name, figure in arm["seconds"].items()}
        return {
            "encoder": seconds["encoder"],
            "prefill": seconds["prefill"],
            "decoding": seconds["per_token"] * (answer_tokens - 1),
        }

    spent = stages(stock)
    total, largest = sum(spent.values()), max(spent, key=lambda stage: spent[stage])
    shares = ", ".join(f"{stage} {seconds / total:.0%}" for stage, seconds in spent.items())
    yield f"With an answer of {answer_tokens} tokens, stock's time is: {shares}."
    if largest == "encoder":
        yield (
            "The encoder dominates. Token and cache methods do not speed it up, so together they could give "
            f"{total / spent['encoder']:.2f}x at most. Try a vision method, such as ink, or smaller images."
        )
    elif largest == "prefill":
        yield "Prefill dominates. Token methods shorten it, while cache methods only add to it."
    else:
        yield (
            "Decoding dominates. A smaller cache speeds it up only if the cache is about as large as the "
            "weights, which takes a long prompt or a large batch."
        )
    for arm in others:
        if arm["name"] == RECIPE:
            continue
        unchanged = {} if arm["acts_in_encoder"] else {"encoder": spent["encoder"]}  # without its noise
        gain = total / sum({**stages(arm), **unchanged}.values())
        verdict = "" if gain >= WORTHWHILE else ", so it is no help to speed here"
        memory = f"{arm['cache_bytes'] / stock['cache_bytes']:.0%} of the cache"
        removed = f" It removed nothing: {arm['reason']}." if arm["reason"] else ""
        yield f"{arm['name']} gives {gain:.2f}x for the whole request, with {memory}{verdict}.{removed}"
    if (noise := max(abs(again["speed_up"][x]["median"] - 1) for x in ("first_token", "per_token"))) > NOISY:
        yield f"Stock differs from itself by {noise:.0%}, so trust no smaller difference: use more --rounds."
    for stage, what, flag in (
        ("prefill", "the prompt", "--rounds"),
        ("per_token", "decoding", "--decode-rounds"),
    ):
        if (coverage := stock["seconds"][stage].get("coverage", 1)) < 0.95:
            yield f"The intervals for {what} cover only {coverage:.0%}: 95% needs {flag} 6 or more."
