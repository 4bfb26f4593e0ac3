"""Dropping tokens before layer k equals the stock model with those keys masked from layer k on."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.pairwise import pairwise
from support.registry import TOKEN_METHODS
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    generate,
    held_positions,
    kept_positions,
    keyed_layers,
    next_turn,
    prompt,
    tiny_model,
    window_of,
)
from support.zoo import FAMILIES, LAYERS, VARIANTS, meets

from vlmprune import last_report, prune, unprune
from vlmprune.methods import METHODS

BACKENDS = ["eager", "sdpa"]
WITH_POSITIONS = [(x, "original") for x in VARIANTS] + [
    (x, "compact") for x in [*FAMILIES, "onevision", "gemma3", "gemma4-moe", "mistral3"]
]
DEPTHS = [1, 2, LAYERS - 1]


@pytest.mark.parametrize(
    ("kind", "backend", "k"),
    pairwise(WITH_POSITIONS, BACKENDS, DEPTHS, allowed=lambda kind, _, k: meets(kind[0], k, DEPTHS, 3)),
    ids=str,
)
def test_fastv_through_decoding_and_a_second_turn(kind, backend, k):
    variant, positions = kind
    model = prune(tiny_model(variant, backend), "fastv", k=k, keep=0.25, positions=positions)
    oracle = MaskingOracle(variant, k, compact=positions == "compact")
    first, second = prompt(variant, 3, (1, 2), 2, "image", 4), prompt(variant, 2, "video", 3, seed=1)

    inputs = batch(first)
    output = generate(model, inputs, 6)
    assert kept_positions(model) == oracle.fastv(first, 0.25)
    so_far = assert_turn_matches(oracle, first, output)

    output = generate(model, next_turn(output, inputs, second), 4, cache=output[CACHE])
    assert kept_positions(model) == oracle.fastv(so_far + second, 0.25, start=len(so_far))
    whole = assert_turn_matches(oracle, so_far + second, output)

    cache = output[CACHE]
    fed = list(range(len(whole) - 1))
    assert cache.get_seq_length() == len(fed)
    stock = keyed_layers(oracle.model(**batch(first))[CACHE])
    assert keyed_layers(cache).keys() == stock.keys()
    for number, layer in keyed_layers(cache).items():
        _, heads, _, size = stock[number].keys.shape
        expected = [i for i in fed if number < oracle.k or i not in oracle.dropped]
        if window := window_of(model, number):
            expected = expected[1 - window :]
        assert held_positions(layer) == [expected] * heads
        assert layer.keys.shape == layer.values.shape == (1, heads, len(expected), size)


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("query", ["last", "all", "text"])
@pytest.mark.parametrize("ending", [5, 0])
@pytest.mark.parametrize("use_cache", [True, False])
def test_forward_logits_at_every_kept_position(variant, query, ending, use_cache):
    model = prune(tiny_model(variant), "fastv", k=2, keep=7, query=query)
    request = prompt(variant, 150, "image", 2, "image", ending)  # long enough for several blocks of queries
    oracle = MaskingOracle(variant, 2)
    expected = oracle.fastv(request, 7, query)
    logits = model(**batch(request), use_cache=use_cache).logits[0]
    assert kept_positions(model) == expected
    kept = [i for i in range(len(request)) if i not in oracle.dropped]
    assert len(logits) == len(request)
    assert_close(logits[kept], oracle.logits(request)[kept])


def test_the_oracle_can_tell_one_choice_from_another():
    request = prompt("llava", 3, "image", 4)
    chosen, other = MaskingOracle("llava", 2), MaskingOracle("llava", 2)
    kept = chosen.fastv(request, 0.5)
    other.drop(sorted(chosen.dropped)[1:] + kept[:1])
    with pytest.raises(AssertionError):
        assert_close(chosen.logits(request)[-1], other.logits(request)[-1])


# A mask cannot stand in for a method that rewrites its survivors, which has an oracle of its own.
ONE_CUT = [x for x in TOKEN_METHODS if len(METHODS[x]().cuts(LAYERS)) == 1 and not METHODS[x]().merges]


@pytest.mark.parametrize(
    ("variant", "method", "backend", "k"),
    pairwise(
        ["idefics3", "onevision", "qwen3-vl", "gemma3", "qwen3.5", "gemma4"],
        ONE_CUT,
        BACKENDS,
        [0, 2],
        allowed=lambda _, method, __, k: (method, k) != ("dart", 0),  # it reads the layer before
    ),
)
@pytest.mark.newest_only
def test_a_ranking_method_masks_just_what_it_reports(variant, backend, method, k):
    model = prune(tiny_model(variant, backend), method, k=k, keep="30%")
    request = prompt(variant, 3, (2, 2), "video", 4)
    output = generate(model, batch(request))
    kept = kept_positions(model)
    assert len(kept) == round(len(request.image_positions) * 0.3)
    oracle = MaskingOracle(variant, k)
    oracle.drop(set(request.image_positions) - set(kept))
    assert_turn_matches(oracle, request, output)


@pytest.mark.parametrize(
    ("variant", "backend", "plan"),
    pairwise(
        VARIANTS,
        BACKENDS,
        [{"method": "fastv", "keep": 1.0}, {"method": "lookm", "budget": 1.0}],
        # Stock gives SDPA a mask that hides nothing there, and so decodes by a slower kernel than ours.
        allowed=lambda variant, backend, _: (variant, backend) != ("gemma4-unified", "sdpa"),
    ),
)
def test_keeping_everything_is_bit_identical_to_stock(variant, backend, plan):
    model = tiny_model(variant, backend)
    for inputs in (
        batch(prompt(variant, 3, "image", 4)),
        batch(prompt(variant, 3, "image", 4), prompt(variant, 5)),
    ):

        def run(inputs=inputs):
            return model(**inputs).logits, torch.stack(generate(model, inputs).logits)

        stock = run()
        prune(model, **plan)
        assert all(map(torch.equal, run(), stock))
        assert "1.0" in last_report(model).reason
        prune(model, "fastv", keep=0.2)
        assert not torch.equal(run()[1], stock[1])
        unprune(model)
        assert all(map(torch.equal, run(), stock))


@pytest.mark.parametrize(
    ("variant", "positions", "backend"),
    [(*kind, x) for kind in WITH_POSITIONS for x in BACKENDS if meets(kind[0], x, BACKENDS, 2)],
)
def test_rows_with_none_one_and_two_images_over_two_turns(variant, backend, positions):
    model = prune(tiny_model(variant, backend), "fastv", k=2, positions=positions)
    firsts = [
        prompt(variant, 30),
        prompt(variant, 2, "image", 3, seed=1),
        prompt(variant, 1, "image", 2, (1, 2), 4),
    ]
    seconds = [
        prompt(variant, 1, "video", 2, seed=3),
        prompt(variant, 25, seed=4),
        prompt(variant, 2, seed=5),
    ]
    inputs = batch(*firsts)
    one = generate(model, inputs)
    two = generate(model, next_turn(one, inputs, *seconds), cache=one[CACHE])
    for row, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        oracle = MaskingOracle(variant, 2, compact=positions == "compact")
        oracle.fastv(first, 0.5)
        so_far = assert_turn_matches(oracle, first, one, row)
        assert kept_positions(model, row) == oracle.fastv(so_far + second, 0.5, start=len(so_far))
        assert_turn_matches(oracle, so_far + second, two, row)
    for layer in keyed_layers(two[CACHE]).values():
        assert layer.keys.shape[2] == max(len(held_positions(layer, row)[0]) for row in range(3))


LAYOUTS = st.lists(st.integers(1, 6) | st.sampled_from(["image", (1, 2), "video"]), min_size=1, max_size=4)


@given(
    variant=st.sampled_from(VARIANTS),
    backend=st.sampled_from(BACKENDS),
    layouts=st.lists(LAYOUTS, min_size=1, max_size=3),
    side=st.sampled_from(["left", "right"]),
    extra_padding=st.integers(0, 3),
    k=st.integers(1, LAYERS - 1),
    keep=st.integers(2, 40) | st.floats(0.01, 1.0),
    query=st.sampled_from(["last", "all", "text"]),
)
def test_any_padded_batch_matches_the_oracle_row_by_row(
    variant, backend, layouts, side, extra_padding, k, keep, query
):
    model = prune(tiny_model(variant, backend), "fastv", k=k, keep=keep, query=query)
    requests = [prompt(variant, *layout, seed=seed) for seed, layout in enumerate(layouts)]
    inputs = batch(*requests, side=side, extra_padding=extra_padding)
    logits = model(**inputs).logits
    for row, request in enumerate(requests):
        oracle = MaskingOracle(variant, k)
        assert kept_positions(model, row) == oracle.fastv(request, keep, query)
        kept = [i for i in range(len(request)) if i not in oracle.dropped]
        assert_close(logits[row][inputs["attention_mask"][row] == 1][kept], oracle.logits(request)[kept])
