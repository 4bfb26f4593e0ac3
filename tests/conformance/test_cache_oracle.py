"""Each cache method equals its slow oracle: logits, survivors, and merged keys and values."""

import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from support.cache_oracle import CacheOracle
from support.pairwise import pairwise
from support.registry import CACHE_METHODS
from support.tiny import (
    CACHE,
    Prompt,
    assert_close,
    batch,
    generate,
    held_positions,
    keyed_layers,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
    window_of,
)
from support.zoo import FAMILIES, IMAGE, VARIANTS, VIDEO, has_mrope, has_two_way_images, meets

from vlmprune import last_report, prune
from vlmprune.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")

FLAT = {"schedule": "flat"}
SETTINGS = [
    *[(method, FLAT) for method in CACHE_METHODS],
    *[("lookm", {"merge": merge}) for merge in ("weighted", "average", "none")],
    ("lookm", {"recent": 3}),
    ("h2o", {"recent": 0}),
    ("h2o", {"pooling": "avg", "kernel": 3}),
    ("h2o", {"pooling": "max"}),
    ("snapkv", {"window": 4, "pooling": "max", "kernel": 3}),
    ("snapkv", {"window": 3, "pooling": "none"}),
    ("window", {"sinks": 0}),
    ("window", {"sinks": 2, "positions": "compact"}),
]
each_method = pytest.mark.parametrize("method", CACHE_METHODS)


def assert_turn_matches(oracle, fed, output, row=0, chunks=None):
    """Returns the answer's last token, which the next turn feeds."""
    answer = output.sequences[row, -len(output.logits) :].tolist()
    expected = [oracle.feed(fed, chunks=chunks)[len(fed) - 1]]
    if steps := len(answer) - 1:
        expected += oracle.feed(
            Prompt(fed.variant, answer[:-1], []), answer=True, chunks=[1] * steps
        ).values()
    assert_close(step_logits(output, row), torch.stack(expected))
    return Prompt(fed.variant, answer[-1:], [])


def assert_cache_matches(oracle, cache, row=0):
    assert list(keyed_layers(cache)) == [i for i, heads in enumerate(oracle.entries) if heads]
    for number, layer in keyed_layers(cache).items():
        assert held_positions(layer, row) == oracle.positions(number)
        for head, entries in enumerate(oracle.entries[number]):
            slots = layer.positions[row, head].argsort()[-len(entries) :]
            assert_close(layer.keys[row, head, slots], torch.stack([entry.key for entry in entries]))
            assert_close(layer.values[row, head, slots], torch.stack([entry.value for entry in entries]))


@pytest.mark.parametrize(
    ("setting", "model_kind", "decode"),
    pairwise(SETTINGS, [("llava", "sdpa"), ("idefics3", "eager"), ("gemma3", "sdpa")], ["bounded", "grow"]),
    ids=str,
)
@pytest.mark.newest_only
def test_through_decoding_and_a_second_turn(setting, model_kind, decode):
    (method, options), (variant, backend) = setting, model_kind
    model = prune(tiny_model(variant, backend), method, budget=20, decode=decode, **options)
    oracle = CacheOracle(variant, method, 20, decode=decode, **options)
    first, second = prompt(variant, 3, "image", 2, "image", 4), prompt(variant, 2, "image", 9, seed=1)

    inputs = batch(first)
    output = generate(model, inputs, 14)
    unfed = assert_turn_matches(oracle, first, output)
    assert_cache_matches(oracle, output[CACHE])
    for number, layer in enumerate(output[CACHE].layers):
        assert layer.keys.shape[2] == min(
            20 if decode == "bounded" else 33, (window_of(model, number) or 99) - 1
        )

    output = generate(model, next_turn(output, inputs, second), 4, cache=output[CACHE])
    assert_turn_matches(oracle, unfed + second, output)
    assert_cache_matches(oracle, output[CACHE])


@pytest.mark.parametrize(
    ("variant", "method", "budget"),
    pairwise([*FAMILIES, "llava-qwen3", "next-mistral", "qwen3-vl", "gemma3"], CACHE_METHODS, [14, 30]),
)
@pytest.mark.newest_only
def test_after_the_token_stage_where_layers_hold_different_tokens(variant, method, budget):
    options = {"positions": "compact"} if method == "window" and not has_mrope(variant) else FLAT
    qualified = {f"{method}.{name}": value for name, value in options.items()}
    model = prune(tiny_model(variant), f"fastv+{method}", k=2, keep=0.25, budget=budget, **qualified)
    request = prompt(variant, 3, "image", 2, "image", 3)
    output = generate(model, batch(request), 14)
    kept = {position for image in last_report(model).rows[0].images for position in image.kept_positions}
    oracle = CacheOracle(
        variant, method, budget, cut=2, dropped=set(request.image_positions) - kept, **options
    )
    assert_turn_matches(oracle, request, output)
    assert_cache_matches(oracle, output[CACHE])


@each_method
@pytest.mark.newest_only
def test_the_pyramid_spreads_the_same_total(method):
    model = prune(tiny_model(), method, budget=18, schedule="pyramid")
    request = prompt("llava", 3, "image", "image", 3)
    output = generate(model, batch(request), 6)
    assert [layer.keys.shape[2] for layer in output[CACHE].layers] == [27, 21, 15, 9]
    oracle = CacheOracle("llava", method, [27, 21, 15, 9])
    assert_turn_matches(oracle, request, output)
    assert_cache_matches(oracle, output[CACHE])


def test_focus_gives_the_middle_layers_most_of_the_same_total():
    request, budgets = prompt("llava", 3, *["image"] * 5, 3), [16, 23, 59, 22]
    output = generate(prune(tiny_model(), "focus", budget=30), batch(request), 6)
    assert [layer.keys.shape[2] for layer in output[CACHE].layers] == budgets
    oracle = CacheOracle("llava", "focus", budgets)
    assert_turn_matches(oracle, request, output)
    assert_cache_matches(oracle, output[CACHE])


def test_focus_follows_measured_layers_and_heads():
    request, budgets = prompt("llava", 3, *["image"] * 5, 3), [58, 16, 30, 16]
    options = {"budget": 30, "layer_shares": "3 0 1 0", "head_weights": "1 9; 0 2; 50 1; 3 3"}
    output = generate(prune(tiny_model(), "focus", **options), batch(request), 6)
    oracle = CacheOracle(
        "llava", "focus", budgets, head_weights={0: [1, 9], 1: [0, 2], 2: [50, 1], 3: [3, 3]}
    )
    assert_turn_matches(oracle, request, output)
    assert_cache_matches(oracle, output[CACHE])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"layer_shares": "1 2 3"}, "has 4 layers with keys"),
        ({"head_weights": "1 2; 3 4"}, "has 4 layers with keys"),
        ({"head_weights": "1 2; 1 2; 1 2 3; 1 2"}, "has 2 KV heads"),
        ({"layer_shares": "0 0 0 0"}, "not all 0"),
        ({"layer_shares": "1 nan 1 1"}, "must be numbers"),
        ({"head_weights": "1 2;; 1 -2"}, "must be numbers"),
    ],
)
def test_focus_refuses_measures_that_do_not_fit(options, cause):
    with pytest.raises(OptionError, match=cause):
        generate(
            prune(tiny_model(), "focus", budget=20, **options), batch(prompt("llava", "image", "image", 3))
        )


@each_method
@pytest.mark.newest_only
def test_rows_with_budgets_of_their_own(method):
    """One row is full at once, one fills while decoding, and one has a larger budget than either."""
    model = prune(tiny_model(), method, budget=0.5, **FLAT)
    requests = [
        prompt("llava", 3, "image", "image", 4),
        prompt("llava", 26),
        prompt("llava", 40, "image", 20),
    ]
    output = generate(model, batch(*requests), 12)
    assert [row.budget for row in last_report(model).rows] == [32, 32, 38]
    for row, (request, budget) in enumerate(zip(requests, [32, 32, 38], strict=True)):
        oracle = CacheOracle("llava", method, budget)
        assert_turn_matches(oracle, request, output, row)
        assert_cache_matches(oracle, output[CACHE], row)


@each_method
@pytest.mark.parametrize("decode", ["bounded", "grow"])
@pytest.mark.newest_only
def test_a_long_answer_in_the_decode_loop(method, decode):
    """Nothing reads the cache meanwhile, so the loop is flushed only at the end."""
    model, unflushed = prune(tiny_model(), method, budget=20, decode=decode, **FLAT), []
    model.register_forward_hook(lambda module, args, output: unflushed.append(output[CACHE].state.unflushed))
    requests = [prompt("llava", 3, "image", "image", 4), prompt("llava", 2, "image", 5, seed=1)]
    output = generate(model, batch(*requests), 80)
    assert unflushed[-1] >= 78
    oracle = CacheOracle("llava", method, 20, decode=decode)
    assert_turn_matches(oracle, requests[1], output, 1)
    assert_cache_matches(oracle, output[CACHE], 1)


@pytest.mark.newest_only
def test_a_merge_of_more_entries_than_one_block():
    request = prompt("llava", 2, *["image"] * 20, 3)
    output = generate(prune(tiny_model(), "lookm", budget=16), batch(request), 2)
    oracle = CacheOracle("llava", "lookm", 16)
    assert_turn_matches(oracle, request, output)
    assert_cache_matches(oracle, output[CACHE])


@each_method
def test_a_labelled_answer_meets_the_cache_that_its_prompt_left(method):
    model = prune(tiny_model(), method, budget=12, **FLAT)
    questions = [prompt("llava", 2, "image", 3), prompt("llava", 1, "image", "image", 2, seed=1)]
    answers = [prompt("llava", 6, seed=2), prompt("llava", 3, seed=3)]
    inputs = batch(*(q + a for q, a in zip(questions, answers, strict=True)), side="right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    for row, question in enumerate(questions):
        labels[row, : len(question)] = -100
    output = model(**inputs, labels=labels)
    for row, (question, answer) in enumerate(zip(questions, answers, strict=True)):
        oracle = CacheOracle("llava", method, 12)
        expected = [*oracle.feed(question).values(), *oracle.feed(answer, answer=True).values()]
        assert_close(output.logits[row, : len(expected)], torch.stack(expected))
        assert_cache_matches(oracle, output[CACHE], row)


LAYOUTS = st.lists(st.integers(1, 9) | st.just("image"), min_size=1, max_size=3)


def chunk_sizes(mask, size, whole_images=None):
    """The real tokens that a row has in each chunk of a padded batch. No chunk ends inside `whole_images`."""
    sizes, start = [], 0
    while start < len(mask):
        stop = start + (size or len(mask))
        while (
            whole_images is not None
            and stop < len(mask)
            and any(x[stop - 1] and x[stop] for x in whole_images)
        ):
            stop += 1
        sizes.append(int(mask[start:stop].sum()))
        start = stop
    return [count for count in sizes if count]


@pytest.mark.parametrize(
    ("variant", "method", "cut", "backend"),
    pairwise(
        VARIANTS,
        CACHE_METHODS,
        [None, 2],
        ["eager", "sdpa"],
        allowed=lambda variant, method, *_: meets(variant, method, CACHE_METHODS, 3),
    ),
)
def test_every_family_in_a_padded_batch_over_two_turns(variant, method, cut, backend):
    plan = {"method": f"fastv+{method}", "k": cut} if cut else {"method": method}
    model = prune(tiny_model(variant, backend), **plan, budget=16, **FLAT)
    oracles = [CacheOracle(variant, method, 16, cut=cut) for _ in range(2)]
    turns = [([2, (1, 2), 3], [1, "video", 2]), ([9], [2, "image", 4])]
    run_two_turns(model, oracles, turns)


def run_two_turns(model, oracles, turns, extra_padding=0, chunk=None):
    variant = oracles[0].conversation.variant
    unfed = [Prompt(variant, [], [])] * len(turns)
    output = inputs = None
    for turn in range(2):
        requests = [prompt(variant, *layouts[turn], seed=2 * row + turn) for row, layouts in enumerate(turns)]
        inputs = (
            next_turn(output, inputs, *requests) if turn else batch(*requests, extra_padding=extra_padding)
        )
        cache, seen = (output[CACHE], output[CACHE].get_seq_length()) if turn else (None, 0)
        output = generate(model, inputs, 4, cache=cache, prefill_chunk_size=chunk)
        whole_images = None
        if has_two_way_images(variant):
            whole_images = torch.isin(inputs["input_ids"][:, seen:], torch.tensor([IMAGE, VIDEO]))
        for row, oracle in enumerate(oracles):
            fed = unfed[row] + requests[row]
            kept = {
                position for image in last_report(model).rows[row].images for position in image.kept_positions
            }
            oracle.dropped |= {oracle.seen + position for position in fed.image_positions} - kept
            chunks = chunk_sizes(inputs["attention_mask"][row, seen:], chunk, whole_images)
            unfed[row] = assert_turn_matches(oracle, fed, output, row, chunks)
            assert_cache_matches(oracle, output[CACHE], row)
        for number, layer in keyed_layers(output[CACHE]).items():
            assert layer.keys.shape[2] == max(len(oracle.positions(number)[0]) for oracle in oracles)
            assert layer.keys.shape[2] <= oracle.budgets[number] + 3 * (
                oracle.options.get("decode") == "grow"
            )


@given(
    variant=st.sampled_from(
        [*FAMILIES, "gemma3", "next-mistral", "qwen3-vl", "qwen3.5", "gemma4", "gemma4-moe"]
    ),
    backend=st.sampled_from(["eager", "sdpa"]),
    setting=st.sampled_from(SETTINGS),
    turns=st.lists(st.tuples(LAYOUTS, LAYOUTS), min_size=1, max_size=3),
    extra_padding=st.integers(0, 4),
    budget=st.integers(6, 30),
    chunk=st.none() | st.integers(1, 20),
    decode=st.sampled_from(["bounded", "grow"]),
    thinned=st.booleans(),
)
def test_any_batch_in_any_chunks_matches_the_oracle_row_by_row(
    variant, backend, setting, turns, extra_padding, budget, chunk, decode, thinned
):
    method, options = setting
    assume(not (has_mrope(variant) and "positions" in options))
    qualified = {f"{method}.{name}": value for name, value in options.items()}
    plan = f"random+{method}" if thinned else method
    model = prune(tiny_model(variant, backend), plan, budget=budget, decode=decode, **qualified)
    oracles = [CacheOracle(variant, method, budget, cut=0, decode=decode, **options) for _ in turns]
    run_two_turns(model, oracles, turns, extra_padding, chunk)
