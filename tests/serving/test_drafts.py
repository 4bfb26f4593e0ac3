"""Drafts from a request's prediction save decoder passes, and never change the answer."""

from functools import cache
from unittest.mock import patch

import pytest
from support.served import ENGINE, TOKENS, assert_same, checkpoint, forked, on_transformers, on_vllm, requests
from transformers import AutoTokenizer
from vllm import LLM

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
PLAN, STOCK = {"method": "divprune", "keep": 0.25, "per": "image"}, {"method": "divprune", "keep": 1.0}
SERVERS = [("llava", False), ("llava", True), ("qwen3-vl", True)]
ASKED = requests(0)[2:]


def expected(variant, prunes):
    return [on_transformers(checkpoint(variant), PLAN if prunes else STOCK, parts) for parts in ASKED]


def _run(folder, prunes, cases):
    from vlmprune.serving.vllm.speculator import PredictionSpeculator

    engine = LLM(
        folder,
        hf_overrides={"vlmprune": PLAN} if prunes else {},
        speculative_config={"method": "vlmprune", "num_speculative_tokens": 4},
        max_num_seqs=2,
        **ENGINE,
    )
    found, propose = {}, PredictionSpeculator.propose
    for name, predictions in cases.items():
        with patch.object(PredictionSpeculator, "propose", autospec=True, side_effect=propose) as passes:
            found[name] = on_vllm(engine, folder, None, ASKED, predictions), passes.call_count
    return found


@cache
def answers(variant, prunes):
    """By kind of prediction: the answers to two concurrent requests, and the decoder's passes."""
    right = [tokens for tokens, *_ in expected(variant, prunes)]
    cases = {
        "text": AutoTokenizer.from_pretrained(checkpoint(variant)).batch_decode(right),
        "token ids": right,
        "partly wrong": [[*x[:3], x[3] ^ 1, *x[4:]] for x in right],
        "another request's": right[::-1],
        "invalid": [[10**9], 7],
        "none": None,
    }
    return forked(_run, checkpoint(variant), prunes, cases)


@pytest.mark.parametrize(("variant", "prunes"), SERVERS)
def test_no_prediction_changes_an_answer(variant, prunes):
    for found, _ in answers(variant, prunes).values():
        for answer, wanted in zip(found, expected(variant, prunes), strict=True):
            assert_same(answer, wanted)


@pytest.mark.parametrize(("variant", "prunes"), SERVERS)
def test_a_right_prediction_saves_passes(variant, prunes):
    passes = {name: count for name, (_, count) in answers(variant, prunes).items()}
    assert max(passes["text"], passes["token ids"]) <= passes["none"] - TOKENS // 2, passes
