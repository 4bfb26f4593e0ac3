"""Each listed class answers in vLLM as it does under the same plan on transformers."""

from functools import cache

import numpy as np
import pytest
from support.served import (
    ENGINE,
    VARIANTS,
    assert_same,
    checkpoint,
    forked,
    on_transformers,
    on_vllm,
    requests,
)
from support.zoo import ZOO, has_mrope, is_tiled
from vllm import LLM

from vlmprune.serving.vllm.support import CLASSES

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
CHUNK = 7  # tokens in a step, so that every image is split
# The first of each is the server's, and requests bring the others.
PLANS = {
    "stock encoder": [
        {"method": "divprune", "keep": 0.5},
        {"method": "novel", "keep": 5},
        {"method": "random", "keep": 0.25, "positions": "compact"},
        {"method": "grid", "keep": 0.3, "per": "tile"},
        {"method": "vidcom2", "keep": 1.0},
    ],
    "own encoder": [
        {"method": "pixelprune+divprune", "keep": 0.3},
        {"method": "auto"},
        {"method": "ink", "blank": 0.1},
        {"method": "tiles+novel", "keep": 0.4, "positions": "compact"},
        {"method": "tome"},
        {"method": "visionzip", "keep": 0.5},
        {"method": "vispruner", "keep": 0.25},
        {"method": "scope", "keep": 3},
    ],
}


def plans_for(variant, server):
    def fits(plan):
        if has_mrope(variant):
            return "positions" not in plan and plan["method"] != "tome"
        return variant != "llava" or "tiles" not in plan["method"]

    return list(filter(fits, PLANS[server]))


def as_served(variant, plan):
    """What the log tells a user to evaluate."""
    per = "tile" if is_tiled(variant) else "image"
    if plan["method"] == "auto" and not is_tiled(variant):
        method = "pixelprune+divprune" if variant.startswith("qwen3") else "divprune"
        return {"method": method, "keep": 0.5, "group": 576, "per": per}
    return {"per": per, **plan} if "keep" in plan else plan


def _run(variant, server):
    folder, (own, *others) = checkpoint(variant), plans_for(variant, server)
    chunks = {"max_num_batched_tokens": CHUNK, "max_num_seqs": 4, "enable_prefix_caching": True}
    # vLLM sizes its encoder cache by an image that is not the tiny model's largest.
    if variant == "onevision":
        chunks |= {"max_num_batched_tokens": 128, "long_prefill_token_threshold": CHUNK}
    engine = LLM(folder, hf_overrides={"vlmprune": own}, **ENGINE, **chunks)
    first, *rest = requests(0)
    found = [on_vllm(engine, folder, x, [first]) + on_vllm(engine, folder, x, rest) for x in [None, *others]]
    return found, on_vllm(engine, folder, [None, *others], [requests(9)[2]] * (1 + len(others)))


@cache
def answers(variant, server):
    checkpoint(variant)
    return forked(_run, variant, server)


def test_these_are_the_listed_classes():
    assert {f"{ZOO[x][0]}ForConditionalGeneration" for x in [*VARIANTS, "qwen3.5"]} == set(CLASSES)


@pytest.mark.parametrize(
    ("variant", "server", "plan"),
    [(x, server, plan) for x in VARIANTS for server in PLANS for plan in plans_for(x, server)],
    ids=lambda x: x["method"] if isinstance(x, dict) else x,
)
def test_two_images_in_split_chunks_with_prefix_hits_and_other_requests(variant, server, plan):
    number, (alone, mixed) = plans_for(variant, server).index(plan), answers(variant, server)
    for found, parts in zip([*alone[number], mixed[number]], [*requests(0), requests(9)[2]], strict=True):
        assert_same(found, on_transformers(checkpoint(variant), as_served(variant, plan), parts))
    first, second = alone[number][:2]
    assert first[3] == 0, "it hit the blocks of another plan"
    assert second[3] > second[2] - 300, "the hit does not cover both images"


@pytest.mark.parametrize("variant", ["llava", "idefics3"])
def test_the_comparison_can_tell_positions_apart(variant):
    plan, parts = as_served(variant, PLANS["stock encoder"][0]), requests(0)[2]
    with pytest.raises(AssertionError):
        compact = on_transformers(checkpoint(variant), {**plan, "positions": "compact"}, parts)
        assert_same(answers(variant, "stock encoder")[0][0][2], compact)


# Longer than a hybrid's cache block, which is as large as its recurrent state.
LONG = [[*parts[:4], "w7 " * 1200, *parts[5:]] for parts in requests(0)[:2]]


def _hybrid(folder, plan):
    chunks = {"max_num_batched_tokens": 1280, "long_prefill_token_threshold": CHUNK, "max_num_seqs": 4}
    settings = ENGINE | chunks | {"dtype": "bfloat16", "enable_prefix_caching": True, "max_model_len": 2048}
    engine = LLM(folder, hf_overrides={"vlmprune": plan}, **settings)
    return on_vllm(engine, folder, None, LONG[:1]) + on_vllm(engine, folder, None, LONG[1:] + requests(0)[2:])


@pytest.mark.parametrize("method", ["grid", "pixelprune+grid"])
def test_a_hybrid_decoder(method):
    """The CPU build runs it in bfloat16 alone, where near ties flip. So we score the tokens that it chose."""
    folder, plan = checkpoint("qwen3.5"), {"method": method, "keep": 0.3, "per": "image"}
    found = forked(_hybrid, folder, plan)

    def gap(answer, plan, parts):
        return np.abs(np.subtract(answer[1], on_transformers(folder, plan, parts, answer[0])[1])).max()

    for answer, parts in zip(found, LONG + requests(0)[2:], strict=True):
        assert answer[2] == on_transformers(folder, plan, parts)[2] and gap(answer, plan, parts) < 0.1
    assert found[1][3] >= 640, "it hit no block"
    assert gap(found[2], plan | {"method": method.replace("grid", "random")}, requests(0)[2]) > 0.3
