"""Drafts never change a plan's answer, and `exact` gives the stock model's."""

import random
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.pairwise import pairwise
from support.processors import tiny_processor
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    generate,
    held_positions,
    keyed_layers,
    next_turn,
    prompt,
    tiny_model,
)
from support.zoo import FIRST_WORD, VARIANTS, VOCABULARY

from vlmprune import VLMPruneError, last_report, prune, unprune
from vlmprune.engine import linear
from vlmprune.engine.drafting.costs import WIDTHS, PassCosts

PLANS = {
    "exact": {"method": "exact"},
    "fastv": {"method": "fastv", "k": 1},
    "divprune": {"method": "divprune"},
    "snapkv": {"method": "snapkv", "budget": 14, "decode": "grow"},
    "kivi": {"method": "kivi", "read": 0.5},
}


@pytest.fixture(autouse=True)
def steady_costs(monkeypatch):
    """Passes keep their expected costs, so that no count depends on the machine's timing."""
    monkeypatch.setattr(PassCosts, "record", lambda *_: None)


def answers(output, inputs):
    return output.sequences[:, inputs["input_ids"].shape[1] :].tolist()


def edited(tokens, every, seed=0):
    """With a token changed, lost or added at each interval."""
    chance, result = random.Random(seed), []
    for number, token in enumerate(tokens, 1):
        other = chance.randrange(FIRST_WORD, VOCABULARY)
        result += [token] if number % every else [[other], [], [other, token]][number // every % 3]
    return result


def counting_passes(model):
    passes = []
    decoder_of(model).layers[0].register_forward_hook(lambda *_: passes.append(1))
    return passes


def three_rows(variant):
    rows = [[30, "image", "image", 4], [2, "image", 3], [9]]
    return batch(*(prompt(variant, *parts, seed=i) for i, parts in enumerate(rows)))


@pytest.mark.parametrize(("variant", "plan", "backend"), pairwise(VARIANTS, PLANS, ["sdpa", "eager"])[::2])
def test_each_row_takes_its_own_drafts_and_the_cache_serves_a_second_turn(variant, plan, backend):
    model, inputs = tiny_model(variant, backend), three_rows(variant)
    plain = generate(model if plan == "exact" else prune(model, **PLANS[plan]), inputs, 24)
    one, two, _ = answers(plain, inputs)
    drafted = generate(prune(model, **PLANS[plan]), inputs, 24, prediction=[one, edited(two, 5), None])
    assert torch.equal(drafted.sequences, plain.sequences)
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))
    report = last_report(model)
    assert report == drafted[CACHE].report
    assert report.drafts.passes <= 23 if report.drafts else "share their keys" in report.notes[-1]

    turn = next_turn(plain, inputs, *[prompt(variant, 3)] * 3)
    later = generate(model, turn, 3, cache=drafted[CACHE])
    expected = generate(unprune(model) if plan == "exact" else model, turn, 3, cache=plain[CACHE])
    assert_close(torch.stack(later.logits), torch.stack(expected.logits))


@pytest.mark.parametrize("variant", VARIANTS)
def test_exact_with_a_right_prediction_needs_few_passes_on_every_family(variant):
    model, inputs = (
        tiny_model(variant),
        batch(prompt(variant, 30, "image", 4), prompt(variant, 2, "image", 3)),
    )
    stock = generate(model, inputs, 40)
    passes, prediction = (
        counting_passes(model),
        [edited(x, 17 + i) for i, x in enumerate(answers(stock, inputs))],
    )
    drafted = generate(prune(model, "exact"), inputs, 40, prediction=prediction)
    assert_close(torch.stack(drafted.logits), torch.stack(stock.logits))
    drafts = last_report(model).drafts
    assert drafts.passes == len(passes) - 1 < 20
    assert drafts.accepted_tokens > 30 and drafts.rejected_tokens > 0


@pytest.mark.parametrize("plan", ["exact", "fastv", "divprune"])
@pytest.mark.parametrize("is_text", [False, True])
def test_the_drafter_finds_its_place_after_an_edit(plan, is_text):
    processor, inputs = tiny_processor(), batch(prompt("llava", 3, "image", 4))
    model = prune(tiny_model(), processor=processor, **PLANS[plan])
    settings = {"repetition_penalty": 3.0, "no_repeat_ngram_size": 2}  # so that it cannot draft from itself
    [answer] = answers(generate(model, inputs, 150, **settings), inputs)
    prediction = edited(answer[:60] + answer[75:110] + answer[20:35] + answer[110:], 24)
    prediction = processor.decode(prediction).replace(" w3", "\r\nw3") if is_text else [prediction]
    assert answers(generate(model, inputs, 150, prediction=prediction, **settings), inputs) == [answer]
    assert last_report(model).drafts.passes < 150 / 3


@pytest.mark.newest_only
@given(
    variant=st.sampled_from(["llava", "gemma3", "qwen3-vl", "qwen3.5"]),
    every=st.lists(st.none() | st.integers(2, 30), min_size=3, max_size=3),
    end=st.integers(0, 29),
    tokens=st.integers(1, 80),
    penalty=st.sampled_from([1.0, 1.4]),
)
def test_ends_limits_and_penalties_fall_as_without_drafts(variant, every, end, tokens, penalty):
    model, inputs = prune(tiny_model(variant), "fastv", k=1), three_rows(variant)
    whole = answers(generate(model, inputs, 30, repetition_penalty=penalty), inputs)
    settings = {"eos_token_id": [whole[0][end], whole[1][-1]], "repetition_penalty": penalty}
    plain = generate(model, inputs, tokens, **settings)
    prediction = [n and edited(x, n) for x, n in zip(whole, every, strict=True)]
    drafted = generate(model, inputs, tokens, prediction=prediction, **settings)
    assert torch.equal(drafted.sequences, plain.sequences)
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))
    for a, b in zip(*(keyed_layers(x[CACHE]).values() for x in (plain, drafted)), strict=True):
        assert [held_positions(a, row) for row in range(3)] == [held_positions(b, row) for row in range(3)]


def test_a_long_answer_that_is_predicted_exactly_takes_a_few_wide_passes():
    model, inputs = prune(tiny_model(), "exact"), batch(prompt("llava", 3, "image", 4))
    expected = answers(generate(model, inputs, 600, no_repeat_ngram_size=2), inputs)
    assert (
        answers(generate(model, inputs, 600, no_repeat_ngram_size=2, prediction=expected), inputs) == expected
    )
    assert last_report(model).drafts.passes < 12


def test_a_long_answer_is_drafted_past_a_sliding_window():
    model, inputs = tiny_model("gemma3"), batch(prompt("gemma3", 3, "image", 4))
    stock = generate(model, inputs, 200, repetition_penalty=1.5)
    prediction = [edited(answers(stock, inputs)[0], 24)]
    drafted = generate(prune(model, "exact"), inputs, 200, repetition_penalty=1.5, prediction=prediction)
    assert_close(torch.stack(drafted.logits), torch.stack(stock.logits))
    assert last_report(model).drafts.passes < 60


def test_wide_layers_on_a_cpu_give_the_same_logits_and_are_left_as_they_were(monkeypatch):
    model, inputs, copies = tiny_model(width=256, layers=1), batch(prompt("llava", 3, "image", 4)), []
    stock, reorder = generate(model, inputs, 60), torch.ops.mkldnn._reorder_linear_weight
    monkeypatch.setattr(
        torch.ops.mkldnn, "_reorder_linear_weight", lambda *x: copies.append(1) or reorder(*x)
    )
    drafted = generate(prune(model, "exact"), inputs, 60, prediction=[edited(answers(stock, inputs)[0], 5)])
    assert_close(torch.stack(drafted.logits), torch.stack(stock.logits))
    assert copies or not torch.backends.mkldnn.is_available()
    assert not any("forward" in vars(x) for x in model.modules() if isinstance(x, torch.nn.Linear))


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_each_size_of_a_linear_layer_settles_on_the_library_that_was_faster(monkeypatch):
    calls, seconds = [], {("default", 1): 2, ("oneDNN", 1): 1, ("default", 500): 80, ("oneDNN", 500): 90}
    for name, owner, function in (
        ("default", torch.nn.functional, "linear"),
        ("oneDNN", torch.ops.mkldnn, "_linear_pointwise"),
    ):
        own = getattr(owner, function)
        monkeypatch.setattr(
            owner,
            function,
            lambda x, *rest, name=name, own=own: calls.append((name, len(x))) or own(x, *rest),
        )
    monkeypatch.setattr(linear, "_SECONDS", {})
    monkeypatch.setattr(linear, "time", SimpleNamespace(perf_counter=lambda: sum(map(seconds.get, calls))))
    layer = torch.nn.Linear(256, 256)
    with torch.no_grad(), linear.fast_linears(layer):
        for rows in (1, 500) * 20:
            x = torch.randn(rows, 256)
            assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert set(calls[4 * linear.TRIALS :]) == {("oneDNN", 1), ("default", 500)}


def test_in_bfloat16_steps_without_drafts_round_exactly_as_stock(monkeypatch):
    monkeypatch.setattr(PassCosts, "best_width", lambda *_: 1)
    model, inputs = tiny_model().bfloat16(), three_rows("llava")
    stock = generate(model, inputs, 20)
    assert torch.equal(
        torch.stack(generate(prune(model, "exact"), inputs, 20).logits), torch.stack(stock.logits)
    )


def test_exact_takes_embeddings_without_ids_as_stock_does():
    model, inputs = tiny_model(), {"inputs_embeds": torch.randn(1, 7, 32)}
    stock = generate(model, inputs)
    assert_close(torch.stack(generate(prune(model, "exact"), inputs).logits), torch.stack(stock.logits))


def test_a_second_turn_takes_a_prediction_and_ends_at_a_stop_string():
    model, inputs = prune(tiny_model("qwen3-vl"), "divprune"), batch(prompt("qwen3-vl", 3, "image", 4))
    first = generate(model, inputs)
    turn, tokenizer = next_turn(first, inputs, prompt("qwen3-vl", 3)), tiny_processor().tokenizer
    [whole] = answers(generate(model, turn, 20, cache=first[CACHE].fork(), repetition_penalty=3.0), turn)
    tokenizer.add_tokens(["abcdef"])  # transformers' stop strings need this word
    settings = {"stop_strings": tokenizer.decode(whole[9]), "tokenizer": tokenizer, "repetition_penalty": 3.0}
    plain = generate(model, turn, 20, cache=first[CACHE].fork(), **settings)
    drafted = generate(model, turn, 20, cache=first[CACHE], prediction=[whole], **settings)
    assert answers(drafted, turn) == answers(plain, turn) and 3 < len(answers(plain, turn)[0]) <= 10
    assert drafted[CACHE].get_seq_length() == plain[CACHE].get_seq_length()
    assert last_report(model).drafts.passes < 4


def test_a_seeded_sample_and_its_stream_are_stocks():
    class Stream(list):
        put, end = list.append, list.copy

    def sample(model, **settings):
        torch.manual_seed(1)
        output = generate(model, inputs, 30, do_sample=True, streamer=(stream := Stream()), **settings)
        return answers(output, inputs), [x.tolist() for x in stream]

    model, inputs = tiny_model(), batch(prompt("llava", 3, "image", 4))
    expected = sample(model, num_return_sequences=2)
    assert sample(prune(model, "exact"), num_return_sequences=2, prediction=expected[0][:1]) == expected
    assert last_report(model).drafts.accepted_tokens > 0


def test_a_caller_that_reads_the_cache_sees_only_the_tokens_chosen_so_far():
    model, inputs, seen = prune(tiny_model(), "fastv"), batch(prompt("llava", 3, "image", 4)), []
    plain = generate(model, inputs, 12)

    def read(module, args, output):
        if output[CACHE].get_seq_length() == 26:
            seen.append(output[CACHE].layers[0].keys.clone())

    with model.register_forward_hook(read):
        drafted = generate(model, inputs, 12, prediction=answers(plain, inputs))
    assert_close(torch.stack(drafted.logits), torch.stack(plain.logits))
    assert_close(seen[0], plain[CACHE].layers[0].keys[:, :, :26])


@pytest.mark.parametrize(
    ("plan", "settings", "cause"),
    [
        ({"method": "h2o", "budget": 14}, {}, "evicts at each step"),
        ({"method": "fastv", "positions": "compact"}, {}, "renumbers"),
        ({"method": "exact"}, {"num_beams": 2}, "beam search"),
        ({"method": "exact"}, {"use_cache": False}, "turned off"),
        ({"method": "exact"}, {"output_hidden_states": True}, "hidden states"),
    ],
)
def test_a_call_that_cannot_draft_says_why_and_keeps_its_answer(plan, settings, cause):
    model, inputs = prune(tiny_model(), **plan), batch(prompt("llava", 3, "image", 4))
    expected = answers(generate(model, inputs, 8, **settings), inputs)
    assert answers(generate(model, inputs, 8, prediction=expected, **settings), inputs) == expected
    assert cause in last_report(model).notes[-1] and last_report(model).drafts is None


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("w1 w2", "processor=processor"),
        ([[10], [11]], "one for each of the 1 rows"),
        ([[10, VOCABULARY]], f"from 0 to {VOCABULARY - 1}"),
        ([[1.5]], "token ids must be"),
        (7, "string or a list"),
        ([[10] * 1_000_001], "at most"),
    ],
    ids=range(6),
)
def test_a_bad_prediction_is_refused(prediction, message):
    with pytest.raises(VLMPruneError, match=message):
        generate(prune(tiny_model(), "exact"), batch(prompt("llava", 3)), prediction=prediction)


@pytest.mark.parametrize("variant", VARIANTS)
def test_an_image_in_several_rows_is_encoded_once(variant, monkeypatch):
    monkeypatch.setattr("vlmprune.engine.vision.repeats.CPU_PIXEL_VALUES", 7000)  # two tiles at a time
    monkeypatch.setattr("vlmprune.engine.linear.LEAST_WEIGHTS", 1)
    request, model, work = prompt(variant, 2, (1, 2), 3), tiny_model(variant), Counter()
    other = prompt(variant, 4, "image", seed=1) + prompt(variant, 2)
    stock = generate(model, batch(request, other, request), 2)
    prune(model, "exact")
    encoder = [
        x for name, x in model.named_modules() if "vis" in name and name.endswith(("fc1", "down_proj"))
    ]
    for module in encoder:
        module.register_forward_hook(lambda module, args, output: work.update(values=output.numel()))
    generate(model, batch(request, other), 1)
    distinct = work.pop("values", 0)
    assert_close(
        torch.stack(generate(model, batch(request, other, request), 2).logits), torch.stack(stock.logits)
    )
    assert work["values"] == distinct and (distinct > 0) == bool(encoder)


@pytest.mark.parametrize(("second", "further", "width"), [(0.05, 0.01, 12), (0.2, 0.25, 4), (9.0, 0.0, 1)])
def test_the_draft_length_follows_the_measured_cost(second, further, width, monkeypatch):
    monkeypatch.undo()
    costs = PassCosts(rows=1, is_cpu=True)
    for n in WIDTHS * 2:
        costs.record(n, 1 + second * (n > 1) + further * (n - 1))
    assert costs.best_width([[0.75**n for n in range(1, 32)]], [1]) == width
