"""Whole answers under `exact`, drafted from a prediction, beside the stock model's."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import Any

from vlmprune.measure.runner import Runner
from vlmprune.plan.plan import make_plan

STOCK, EDIT_INTERVAL = "stock", 24


@dataclass(frozen=True)
class Prediction:
    given: Any  # as `generate` takes it
    seconds: float = 0.0  # that it took to make, which count as part of the request


@dataclass(frozen=True)
class DraftRequest:
    name: str
    inputs: Mapping[str, Any]
    settings: Callable[[], Mapping[str, Any]]  # for `generate`; each call needs its own stopping criteria
    predictions: Mapping[str, Prediction] = field(default_factory=dict)


def measure_drafts(runner: Runner, request: DraftRequest, controls: bool) -> dict[str, Any]:
    """Stock, and `exact` with each prediction.

    The `controls` add the best and the worst case: stock's own answer with an edit at every 24th token, the
    same tokens shuffled, and no prediction.
    """
    width, exact = request.inputs["input_ids"].shape[1], make_plan("exact", None, {})
    generate = partial(runner.generate, request.inputs, do_sample=False, num_beams=1)
    stock = generate(**request.settings())
    answers, chance = stock.output.sequences[:, width:].tolist(), random.Random(0)
    predictions = dict(request.predictions)
    if controls:
        edited = [
            [chance.choice(x) if i % EDIT_INTERVAL == 0 else t for i, t in enumerate(x, 1)] for x in answers
        ]
        shuffled = [chance.sample(x, len(x)) for x in answers]
        predictions |= {
            "edited": Prediction(edited),
            "useless": Prediction(shuffled),
            "none": Prediction(None),
        }
    arms = {STOCK: {"first_token": stock.timing.first_token, "decode": stock.timing.decode}}
    for name, prediction in predictions.items():
        result = generate(exact, **request.settings(), prediction=prediction.given)
        assert result.report is not None and result.report.drafts is not None
        arms[name] = {
            "first_token": result.timing.first_token + prediction.seconds,
            "decode": result.timing.decode,
            "same": result.output.sequences[:, width:].tolist() == answers,
            "steps": result.timing.decode_steps,
            **asdict(result.report.drafts),
        }
    return {"name": request.name, "answer_ids": answers[0], "steps": stock.timing.decode_steps, "arms": arms}


def summarise_drafts(requests: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """For each kind of prediction: totals over the requests that had one."""
    summary = {}
    for name in dict.fromkeys(x for request in requests for x in request["arms"] if x != STOCK):
        own = [request for request in requests if name in request["arms"]]

        def total(arm: str, *fields: str, own: Sequence[Mapping[str, Any]] = own) -> float:
            return float(sum(request["arms"][arm][x] for request in own for x in fields))

        steps, stock_steps = total(name, "steps"), sum(request["steps"] for request in own)
        summary[name] = {
            "requests": len(own),
            "same": int(total(name, "same")),
            "tokens_per_pass": steps / max(1, total(name, "passes")),
            # By the token, since an answer that differs in 16 bits may have another length.
            "decoding": total(STOCK, "decode") * steps / max(1e-9, total(name, "decode") * stock_steps),
            "request": total(STOCK, "first_token", "decode") / total(name, "first_token", "decode"),
        }
    return summary


def drafts_table(summary: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    rows = [["prediction", "same as stock", "tokens a pass", "decoding", "whole request"]]
    for name, x in summary.items():
        speeds = f"{x['decoding']:.2f}x", f"{x['request']:.2f}x"
        rows.append([name, f"{x['same']} of {x['requests']}", f"{x['tokens_per_pass']:.2f}", *speeds])
    return rows
