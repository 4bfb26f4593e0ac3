"""Layers with no keys of their own: recurrent ones, and those that share an earlier layer's."""

import copy

import pytest
import torch
from support.cache_oracle import CacheOracle
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.tiny import (
    CACHE,
    Prompt,
    assert_close,
    batch,
    decoder_of,
    forward,
    generate,
    kept_positions,
    keyed_layers,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)
from torch.utils.flop_counter import FlopCounterMode

from vlmprune import VLMPruneError, image_prefix, last_report, prune, unprune
from vlmprune.models.layers import describe_layers

HYBRID, SHARING = "qwen3.5", "gemma4"
each_kind = pytest.mark.parametrize("variant", [HYBRID, SHARING])


def request(variant):
    return prompt(variant, 3, "image", "image", 4)


@pytest.mark.parametrize(("k", "reads", "cut"), [(1, 1, 2), (2, 1, 2), (3, 1, 3), (4, 3, 4), (5, 3, 5)])
def test_a_cut_reads_the_nearest_attention_and_the_report_says_which(k, reads, cut):
    model, asked = prune(tiny_model(HYBRID, layers=6), "fastv", k=k), request(HYBRID)
    output, oracle = generate(model, batch(asked), 3), MaskingOracle(HYBRID, k, layers=6)
    assert kept_positions(model) == oracle.fastv(asked, 0.5)
    assert_turn_matches(oracle, asked, output)
    report = last_report(model)
    assert report.tokens_per_layer == (len(asked),) * cut + (len(asked) - 16,) * (6 - cut)
    assert len(report.notes) == (reads != k - 1)
    assert all(f"attention of layer {reads}" in x and f"before layer {cut}" in x for x in report.notes)


def test_attention_that_no_cut_can_follow_is_refused():
    model = tiny_model(HYBRID, layers=2)
    with pytest.raises(VLMPruneError, match="only the last layer has any"):
        prune(model, "fastv", k=1)
    prune(model, "divprune", k=1)(**batch(request(HYBRID)))
    assert last_report(model).image_tokens_out < 32


def test_a_mask_would_not_do_for_a_recurrent_layer():
    asked, oracle = request(HYBRID), MaskingOracle(HYBRID, 0)
    oracle.drop(asked.image_positions[::2])
    masked = batch(asked)
    masked["attention_mask"][0, asked.image_positions[::2]] = 0
    positions = oracle.model.model.get_rope_index(
        **{x: y for x, y in batch(asked).items() if "pixel" not in x}
    )[0]
    with pytest.raises(AssertionError):
        assert_close(oracle.model(**masked, position_ids=positions).logits[0, -1], oracle.logits(asked)[-1])


@pytest.mark.parametrize(("variant", "entries"), [(HYBRID, (0, 21, 0, 7)), (SHARING, (21, 7, 0, 0))])
def test_a_schedule_spreads_over_the_layers_with_keys(variant, entries):
    model, asked = prune(tiny_model(variant), "h2o", budget=14, schedule="pyramid"), request(variant)
    output = generate(model, batch(asked), 1)
    assert last_report(model).cache_entries == entries
    assert_close(output.logits[0][0], CacheOracle(variant, "h2o", list(entries)).feed(asked)[len(asked) - 1])


def test_the_bytes_of_a_hybrid_include_its_states():
    model, inputs = tiny_model(HYBRID), batch(request(HYBRID))
    stock = model(**inputs)[CACHE]
    tensors = [x for layer in keyed_layers(stock).values() for x in (layer.keys, layer.values)]
    tensors += [layer.conv_states[0] for layer in stock.layers[::2]]
    tensors += [layer.recurrent_states[0] for layer in stock.layers[::2]]
    report = prune(model, "h2o", budget=8)(**inputs)[CACHE].report
    assert report.stock_cache_bytes == sum(x.nbytes for x in tensors)
    assert sum(x.nbytes for x in tensors[4:]) < report.cache_bytes < report.stock_cache_bytes


@each_kind
@pytest.mark.parametrize("duplicate", [lambda cache: cache.fork(), copy.deepcopy])
def test_a_fork_shares_no_state(variant, duplicate):
    model, inputs = prune(tiny_model(variant), "grid+h2o", budget=20), batch(request(variant))
    one = generate(model, inputs)
    turns = [next_turn(one, inputs, prompt(variant, 2, "image", 3, seed=seed)) for seed in (1, 2)]
    forked = [step_logits(generate(model, turn, cache=duplicate(one[CACHE]))) for turn in turns]
    for turn, logits in zip(turns, forked, strict=True):
        assert torch.equal(logits, step_logits(generate(model, turn, cache=generate(model, inputs)[CACHE])))


@each_kind
def test_one_image_and_many_questions(variant):
    model, shown = prune(tiny_model(variant), "divprune"), prompt(variant, 3, "image")
    prefix = image_prefix(model, **batch(shown + prompt(variant, 2)))
    for seed in (1, 2):
        inputs = batch(shown + prompt(variant, 4, seed=seed))
        assert_close(
            step_logits(generate(model, inputs, cache=prefix.fork())), step_logits(generate(model, inputs))
        )


@each_kind
def test_rows_of_a_cache_can_be_picked_and_repeated(variant):
    model, token = prune(tiny_model(variant), "fastv", k=2), {"input_ids": torch.tensor([[20]])}
    requests = [request(variant), prompt(variant, 2, "image", 9, seed=1)]
    cache = model(**batch(*requests))[CACHE]
    cache.batch_select_indices(torch.tensor([1, 0, 1]))
    mask = torch.nn.functional.pad(batch(*requests)["attention_mask"], (0, 1), value=1)[[1, 0, 1]]
    together = model(**{"input_ids": torch.full((3, 1), 20), "attention_mask": mask, CACHE: cache}).logits
    alone = [forward(model, token, model(**batch(x))[CACHE]).logits for x in requests]
    assert_close(together, torch.cat([alone[1], alone[0], alone[1]]))


def test_a_recurrent_state_cannot_be_cropped_or_used_unpruned():
    model, token = prune(tiny_model(HYBRID), "divprune"), {"input_ids": torch.tensor([[20]])}
    cache = model(**batch(request(HYBRID)))[CACHE]
    expected = forward(model, token, cache.fork()).logits
    with pytest.raises(VLMPruneError, match=r"recurrent state cannot forget.*fork"):
        cache.crop(-2)
    with pytest.raises(VLMPruneError, match="an unpruned model"):
        forward(model, token, cache, pruning=False)
    assert torch.equal(forward(model, token, cache).logits, expected)


@each_kind
def test_a_cache_that_was_reset_serves_the_stock_model(variant):
    model, inputs = prune(tiny_model(variant), "divprune"), batch(request(variant))
    cache = model(**inputs)[CACHE]
    cache.reset()
    unprune(model)
    assert_close(step_logits(generate(model, inputs, cache=cache)), step_logits(generate(model, inputs)))


@each_kind
@pytest.mark.newest_only  # before, stock cannot take back a recurrent state
def test_rejected_drafts_leave_no_trace(variant):
    model = prune(tiny_model(variant), "fastv", k=2)
    inputs = batch(prompt(variant, 3, "image") + Prompt(variant, [*range(10, 96), 30, 31], []))
    drafted = generate(model, inputs, 12, prompt_lookup_num_tokens=3)
    assert_close(step_logits(drafted), step_logits(generate(model, inputs, 12)))


def test_layers_that_share_keys_run_on_the_last_token_alone():
    model, asked, widths = prune(tiny_model(SHARING), "divprune", keep=8), request(SHARING), []
    for layer in decoder_of(model).layers:
        layer.mlp.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
    last = model(**batch(asked), logits_to_keep=1).logits
    assert widths == [len(asked) - 24] * 2 + [1] * 2
    assert_close(last, model(**batch(asked)).logits[:, -1:])


def test_keys_that_are_shared_across_a_cut_cannot_be_renumbered():
    with pytest.raises(VLMPruneError, match="k must be at most 0"):
        prune(tiny_model(SHARING), "fastv", k=1, positions="compact")(**batch(request(SHARING)))


@pytest.mark.parametrize("variant", ["qwen3-vl-moe", "qwen3.5-moe", "gemma4-moe", SHARING, "llava+mixtral"])
def test_flops_count_the_weights_that_a_token_meets(variant):
    """Torch counts the products of one token. All but those of the state and of attention are weights."""
    model = tiny_model(variant, "eager").requires_grad_(False)
    model.set_experts_implementation("eager")
    decoder = decoder_of(model)
    with FlopCounterMode(display=False) as counter:
        decoder(input_ids=torch.tensor([[20]]), use_cache=False)
    counts = counter.get_flop_counts()
    for spec in describe_layers(decoder):
        if not spec.is_recurrent:
            own = counts[f"{type(decoder).__name__}.layers.{spec.index}"]
            assert 2 * spec.linear_flops == sum(n for op, n in own.items() if "bmm" not in str(op))
