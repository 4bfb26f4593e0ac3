"""Every released method gives what the first release gave, bit for bit."""

import json

import pytest
import torch
from support.pairwise import pairwise
from support.registry import PACKED, fits, removing
from support.release import run_in_release
from support.release_cases import SHAPES, USES, run_case

from vlmprune.engine.compat import given_cache
from vlmprune.engine.loop import can_loop
from vlmprune.methods.auto import UNMEASURED

# These lists are the release's, so they do not grow. The families are those that differ most in the engine.
VARIANTS = ["llava", "idefics3", "next-mistral", "qwen3-vl", "gemma3"]
METHODS = [
    "auto",
    "ink",
    "tiles",
    "tome",
    "novel",
    "fastv",
    "divprune",
    "scope",
    "mmtok",
    "cdpruner",
    "pyramiddrop",
    "feather",
    "evs",
    "random",
    "grid",
    "lookm",
    "h2o",
    "snapkv",
    "window",
    "focus",
    "fastv+lookm",
    "tome+pyramiddrop+focus",
]
PLANS = [
    *map(removing, METHODS),
    {"method": "h2o", "budget": 0.6, "schedule": "pyramid", "pooling": "avg"},
    {"method": "grid+snapkv", "budget": 20, "decode": "grow"},
]


def was_taken(variant, method):
    """The release had no vision stage for a packed encoder. `auto` has kept its plan only on Idefics3."""
    if method == "auto":
        return variant == "idefics3"
    return fits(variant, method) and not (variant in PACKED and method == "ink")


@pytest.mark.newest_only
def test_logits_kept_tokens_cache_positions_and_reports(tmp_path, monkeypatch):
    def as_released(request, inputs):  # it took a sliding window's steps one by one, which rounds otherwise
        return can_loop(request, inputs) and not any(x.slides for x in given_cache(inputs).state.layers)

    monkeypatch.setattr("vlmprune.engine.forward.can_loop", as_released)
    axes = VARIANTS, PLANS, SHAPES, USES, ["sdpa", "eager"]
    cases = pairwise(*axes, allowed=lambda variant, plan, *_: was_taken(variant, plan["method"]))
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    run_in_release(tmp_path, "-m", "support.release_cases", "cases.json", "results.pt")
    for case, released in zip(cases, torch.load(tmp_path / "results.pt"), strict=True):
        for (logits, *rest), (expected, *expected_rest) in zip(run_case(*case), released, strict=True):
            assert torch.equal(logits, expected), case
            if case[1]["method"] == "auto":  # its note came later
                rest[1]["notes"].remove(UNMEASURED)
            for row in rest[1]["rows"]:  # and so did a row's own encoder work
                del row["encoder"]
            assert rest == expected_rest, case
