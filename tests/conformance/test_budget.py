"""The budget holds, in entries and in bytes."""

import re
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.registry import CACHE_METHODS
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    forward,
    generate,
    held_positions,
    next_turn,
    prompt,
    step_logits,
    storage_bytes,
    tiny_model,
)
from support.zoo import FAMILIES, FIRST_WORD, LAYERS

from vlmprune import VLMPruneError, VLMPruneWarning, image_prefix, last_report, prune

FLAT = {"schedule": "flat"}
each_method = pytest.mark.parametrize("method", CACHE_METHODS)
quietly = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")


@pytest.mark.parametrize("merge", ["pivotal", "weighted", "average", "none"])
@pytest.mark.parametrize("schedule", ["flat", "pyramid"])
def test_text_counts_and_one_warning_names_the_budget_that_holds_it(merge, schedule):
    request = prompt("llava", 100, *["image"] * 4, 100)
    model = prune(tiny_model(), "lookm", budget=100, merge=merge, schedule=schedule)
    with pytest.warns(VLMPruneWarning) as warned:
        entries = [layer.keys.shape[2] for layer in generate(model, batch(request))[CACHE].layers]
    assert entries == ([100] * LAYERS if schedule == "flat" else [150, 116, 84, 50])
    assert len(warned) == 1

    needed = int(re.search(r"budget=(\d+)", str(warned[0].message))[1])
    cache = prune(model, "lookm", budget=needed, schedule=schedule)(**batch(request))[CACHE]
    text = set(range(len(request))) - set(request.image_positions)
    assert all(text <= set(head) for layer in cache.layers for head in held_positions(layer))
    with pytest.warns(VLMPruneWarning):
        prune(model, "lookm", budget=needed - 1, schedule=schedule)(**batch(request))


@each_method
@pytest.mark.newest_only
def test_storage_levels_off_in_fixed_slots_when_the_cache_is_read_at_each_step(method):
    model, request = prune(tiny_model(), method, budget=64, **FLAT), prompt("llava", 3, *["image"] * 6, 4)
    sizes, addresses = [], set()

    def measure(module, args, output):
        cache = output[CACHE]
        assert {layer.keys.shape[2] for layer in cache.layers} == {64}
        assert storage_bytes(cache) == cache.report.cache_bytes
        sizes.append(cache.report.cache_bytes)
        addresses.add(cache.layers[0].keys.data_ptr())

    model.register_forward_hook(measure)
    cache = generate(model, batch(request), 150)[CACHE]
    assert len(sizes) == 150
    assert len(set(sizes[1:])) == 1
    assert sizes[1] == sizes[0] * 65 / 64
    assert len(addresses) <= 2
    assert cache.get_seq_length() == len(request) + 149
    images_left = [
        set(head) & set(request.image_positions) for x in cache.layers for head in held_positions(x)
    ]
    assert method == "window" or min(map(len, images_left)) >= 10


@each_method
@pytest.mark.newest_only
def test_a_long_answer_stays_in_the_decode_loop_and_in_its_first_buffers(method):
    model, seen = prune(tiny_model(), method, budget=64, **FLAT), []
    request = prompt("llava", 3, *["image"] * 6, 4)

    def measure(module, args, output):  # through no public member, which would make the loop flush
        cache = output[CACHE]
        seen.append((cache.state.unflushed, [x.data_ptr() for layer in cache.layers for x in layer.buffers]))

    model.register_forward_hook(measure)
    cache = generate(model, batch(request), 500)[CACHE]
    assert seen[1:] == [(step, seen[1][1]) for step in range(1, 500)]
    assert sum(layer.keys.shape[2] for layer in cache.layers) == 64 * LAYERS
    assert storage_bytes(cache) == cache.report.cache_bytes
    assert cache.get_seq_length() == len(request) + 499
    images = set(request.image_positions)
    assert method == "window" or all(
        len(images & set(x)) >= 10 for own in cache.layers for x in held_positions(own)
    )


@each_method
def test_grouped_queries_store_each_kv_head_once(method):
    model, inputs = tiny_model(heads=8, kv_heads=2), batch(prompt("llava", 8, *["image"] * 4, 8))
    stock = model(**inputs)[CACHE]
    cache = prune(model, method, budget="50%", **FLAT)(**inputs)[CACHE]
    for layer, whole in zip(cache.layers, stock.layers, strict=True):
        assert layer.keys.shape == (1, 2, 40, 4)
        assert 2 * storage_bytes([layer.keys, layer.values]) == storage_bytes([whole.keys, whole.values])
    assert last_report(model).stock_cache_bytes == storage_bytes(stock.layers)


@each_method
def test_a_prompt_within_the_budget_equals_stock_and_the_report_says_why(method):
    model, inputs = tiny_model(), batch(prompt("llava", 15))
    stock = step_logits(generate(model, inputs))
    assert torch.equal(step_logits(generate(prune(model, method, budget=64, **FLAT), inputs)), stock)
    assert "within its budget of 64" in last_report(model).reason
    generate(model, inputs, 60)
    assert last_report(model).reason is None


@pytest.mark.parametrize(
    ("budget", "tokens", "entries"), [(0.29, 200, 58), (0.2, 199, 39), (0.2, 100, 32), (9, 100, 9)]
)
def test_a_fraction_rounds_down_to_a_stated_floor_and_a_count_is_exact(budget, tokens, entries):
    model = prune(tiny_model(), "h2o", budget=budget)
    inputs = batch(prompt("llava", tokens), extra_padding=50)
    one = generate(model, inputs)
    assert any("floor of 32" in note for note in last_report(model).notes) == (entries == 32)
    two = generate(model, next_turn(one, inputs, prompt("llava", 300)), cache=one[CACHE])
    assert {layer.keys.shape[2] for layer in two[CACHE].layers} == {entries}


@pytest.mark.parametrize("budget", [0.5, 0.2])
def test_a_turn_that_dwarfs_the_prompt_that_set_the_budget_warns_once(budget):
    model = prune(tiny_model(), "snapkv", budget=budget)
    cache, turn = (
        model(**batch(prompt("llava", 5)))[CACHE],
        {"input_ids": batch(prompt("llava", 200))["input_ids"]},
    )
    with pytest.warns(VLMPruneWarning, match=f"became 32 entries.*such as budget={int(budget * 205)}$"):
        forward(model, turn, cache)
    forward(model, turn, cache)
    assert cache.report.cache_entries == (32,) * LAYERS


@quietly
@given(
    method=st.sampled_from(CACHE_METHODS),
    backend=st.sampled_from(["eager", "sdpa"]),
    budget=st.integers(6, 16),
    lengths=st.tuples(st.integers(17, 40), st.integers(2, 9)),
    data=st.data(),
)
@pytest.mark.newest_only
def test_over_three_turns_no_later_token_moves_an_earlier_logit(method, backend, budget, lengths, data):
    model = prune(tiny_model(backend=backend), method, budget=budget, **FLAT)
    cache = model(**batch(prompt("llava", 2, "image", 3)))[CACHE]
    for turn, length in enumerate(lengths):
        ids = torch.tensor([prompt("llava", length, seed=turn).ids])
        changed, at = ids.clone(), data.draw(st.integers(1, length - 1))
        changed[0, at] = FIRST_WORD + (ids[0, at] == FIRST_WORD)
        other = forward(model, {"input_ids": changed}, cache.fork()).logits
        logits = forward(model, {"input_ids": ids}, cache).logits
        assert torch.equal(logits[:, :at], other[:, :at])
        assert not torch.equal(logits[:, at], other[:, at])
        assert {layer.keys.shape[2] for layer in cache.layers} == {budget}
    assert cache.get_seq_length() == 21 + sum(lengths)


@each_method
def test_chunked_prefill_never_holds_more_than_the_budget_and_one_chunk(method):
    model, held = prune(tiny_model(), method, budget=24, **FLAT), []

    def measure(module, args, kwargs, output):
        held.extend(layer.keys.shape[2] for layer in kwargs[CACHE].layers if layer.keys is not None)
        assert output[1].shape[-1] <= 24 + 10

    model.set_attn_implementation("eager")
    for layer in decoder_of(model).layers:
        layer.self_attn.register_forward_hook(measure, with_kwargs=True)
    generate(model, batch(prompt("llava", 3, *["image"] * 8, 4)), 1, prefill_chunk_size=10)
    assert max(held) == 24  # each layer is compressed as soon as it has attended


def test_compact_positions_outrun_the_context_without_drift():
    """In one layer a key depends on its token alone, so the stream must equal stock on what is left."""
    model, ids = tiny_model(layers=1), prompt("llava", 20_000).ids
    expected = model(input_ids=torch.tensor([ids[:4] + ids[-13:]])).logits[:, -1]
    prune(model, "sink", budget=16, positions="compact")
    cache = generate(model, {"input_ids": torch.tensor([ids[:-1]])}, 1, prefill_chunk_size=100)[CACHE]
    logits = forward(model, {"input_ids": torch.tensor([ids[-1:]])}, cache).logits[:, -1]
    torch.testing.assert_close(logits, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("variant", [*FAMILIES, "qwen3-vl", "gemma3"])
@pytest.mark.parametrize(
    "method", [*(pytest.param(x, marks=pytest.mark.newest_only) for x in CACHE_METHODS), "fastv+h2o"]
)
def test_one_image_many_questions(variant, method):
    model, image = prune(tiny_model(variant), method, budget=24), prompt(variant, 2, "image", 1, (1, 1))
    questions = [image + prompt(variant, 3 + i, seed=i) for i in range(3)]
    if variant == "gemma3":  # the blank line that follows its image is text
        del image.ids[-2:]
    prefix = image_prefix(model, **batch(questions[0]))
    assert prefix.get_seq_length() == len(image)
    before = [(x.keys.clone(), x.values.clone(), x.positions.clone()) for x in prefix.layers]
    for question in questions:
        inputs = batch(question)
        forked = generate(model, inputs, 8, cache=prefix.fork())
        inputs = {name: x for name, x in inputs.items() if name not in ("pixel_values", "image_grid_thw")}
        afresh = generate(model, inputs, 8, cache=model(**batch(image))[CACHE])
        assert torch.equal(step_logits(forked), step_logits(afresh))
    assert prefix.get_seq_length() == len(image)
    for layer, tensors in zip(prefix.layers, before, strict=True):
        assert all(map(torch.equal, (layer.keys, layer.values, layer.positions), tensors))


@pytest.mark.parametrize(
    "plan", [{"method": "fastv"}, {"method": "fastv+snapkv", "budget": 20, "decode": "grow"}]
)
def test_crop_goes_back_as_far_as_nothing_was_removed(plan):
    model, inputs = (
        prune(tiny_model(), **plan),
        batch(prompt("llava", 2, "image", 9), prompt("llava", "image", 3)),
    )
    output = generate(model, inputs, 6)
    cache = output[CACHE]
    cache.crop(-5)
    assert cache.get_seq_length() == 27
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    again = generate(model, {"input_ids": output.sequences[:, :28], "attention_mask": mask}, 5, cache=cache)
    assert_close(torch.stack(again.logits), torch.stack(output.logits[1:]))
    with pytest.raises(VLMPruneError, match="cannot be cropped"):
        cache.crop(-25)
    assert cache.get_seq_length() == 32


@each_method
def test_rows_of_a_cache_can_be_picked_and_repeated(method):
    model = prune(tiny_model(), method, budget=0.5, **FLAT)
    requests = [prompt("llava", 3, *["image"] * 5, 3), prompt("llava", 20)]
    output = generate(model, batch(*requests), 4)
    cache = output[CACHE]
    cache.batch_select_indices(torch.tensor([1]))
    cache.batch_repeat_interleave(2)
    logits = forward(
        model, {"input_ids": output.sequences[[1, 1], -1:]}, cache, position_ids=torch.tensor([[23]])
    ).logits[:, -1]
    assert_close(logits, generate(model, batch(requests[1]), 5).logits[-1].expand(2, -1))
    assert cache.layers[0].keys.shape[:3] == (2, 2, 24)


@pytest.mark.parametrize("plan", [{"method": "fastv"}, {"method": "h2o", "budget": 40, "decode": "grow"}])
def test_sliding_layers_store_no_more_than_stocks(plan):
    model, inputs = tiny_model("gemma3"), batch(prompt("gemma3", 20, "image", "image", 9))
    stock = generate(model, inputs, 30)[CACHE]
    cache = generate(prune(model, **plan), inputs, 30)[CACHE]
    for number in (0, 1, 3):
        assert cache.layers[number].keys.shape == stock.layers[number].keys.shape
        assert storage_bytes(cache.layers[number].keys) <= storage_bytes(stock.layers[number].keys)
    assert cache.report.stock_cache_bytes == sum(x.keys.nbytes + x.values.nbytes for x in stock.layers)
    with pytest.raises(VLMPruneError, match="cannot be cropped"):
        cache.crop(-2)


@pytest.mark.parametrize(
    "plan", [{"method": "grid", "keep": 4}, {"method": "h2o", "budget": 12, "decode": "grow"}]
)
def test_a_growing_cache_is_seldom_copied_and_stays_below_stocks(plan):
    model, addresses = prune(tiny_model(), **plan), []

    def measure(module, args, output):
        cache, report = output[CACHE], output[CACHE].report
        assert storage_bytes(cache) == report.cache_bytes < report.stock_cache_bytes
        addresses.append(cache.layers[-1].keys.data_ptr())

    model.register_forward_hook(measure)
    generate(model, batch(prompt("llava", 3, *["image"] * 6, 4)), 90)
    assert sum(a != b for a, b in pairwise(addresses)) <= 90 // 4 + 1
