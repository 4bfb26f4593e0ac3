"""What cannot be done right is refused by name, and nothing is lost."""

import pytest
import torch
from support.tiny import (
    CACHE,
    batch,
    decoder_of,
    forward,
    generate,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)
from support.zoo import LAYERS
from transformers import DynamicCache, LlamaForCausalLM, StaticCache

from vlmprune import VLMPruneError, last_report, prune, pruned, unprune


@pytest.fixture
def inputs():
    return batch(prompt("llava", 3, "image", "image", 4))


@pytest.mark.parametrize(
    ("plan", "settings", "reason"),
    [
        ({"method": "fastv"}, {"cache_implementation": "static"}, "static"),
        ({"method": "h2o"}, {"cache_implementation": "quantized"}, "quantized"),
        ({"method": "h2o"}, {"use_cache": False}, "use_cache"),
        ({"method": "h2o"}, {"prompt_lookup_num_tokens": 3}, "evicted"),
        ({"method": "fastv"}, {"prefill_chunk_size": 8}, "prompt's end"),
        ({"method": "window"}, {"prefill_chunk_size": 8, "output_attentions": True}, "output_attentions"),
        ({"method": "window", "sinks": 40}, {}, "sinks=40"),
        ({"method": "fastv"}, {"pruning": {"method": "fastv", "k": 9}}, "out of range"),
    ],
)
def test_generate_settings(inputs, plan, settings, reason):
    with pytest.raises(VLMPruneError, match=reason):
        generate(prune(tiny_model(), **plan), inputs, **settings)


def test_inputs_whose_layout_is_hidden(inputs):
    model = prune(tiny_model(), "fastv")
    with pytest.raises(VLMPruneError, match="input_ids"):
        model(inputs_embeds=torch.zeros(1, 5, 32))
    with pytest.raises(VLMPruneError, match="2-D"):
        model(**{**inputs, "attention_mask": torch.zeros(1, 1, 39, 39)})
    with pytest.raises(VLMPruneError, match="packed"):
        model(input_ids=torch.full((1, 4), 20), position_ids=torch.tensor([[0, 1, 0, 1]]), use_cache=False)


@pytest.mark.parametrize("method", ["fastv", "window"])
def test_compact_positions_where_positions_have_three_axes(method):
    with pytest.raises(VLMPruneError, match="M-RoPE"):
        prune(tiny_model("qwen2-vl"), method, positions="compact")


@pytest.mark.parametrize("variant", ["next-vicuna", "qwen2-vl", "gemma3"])
def test_pixels_that_do_not_match_the_prompt(variant):
    inputs = batch(prompt(variant, 2, "image", 2))
    inputs["input_ids"][0, -6:] = 20
    with pytest.raises(VLMPruneError, match="do not match its pixel inputs"):
        generate(prune(tiny_model(variant), "fastv"), inputs)


def test_foreign_caches(inputs):
    model = tiny_model()
    stock = model(**batch(prompt("llava", 3)))[CACHE]
    prune(model, "snapkv")
    with pytest.raises(VLMPruneError, match="unpruned model"):
        generate(model, inputs, cache=stock)
    with pytest.raises(VLMPruneError, match="StaticCache"):
        generate(model, inputs, cache=StaticCache(model.config, max_cache_len=64))


@pytest.mark.parametrize("method", ["fastv", "h2o"])
def test_a_refused_turn_leaves_the_cache_usable(inputs, method):
    model = prune(tiny_model(), method)
    one = generate(model, inputs)
    cache, turn = one[CACHE], next_turn(one, inputs, prompt("llava", 4))
    expected = step_logits(generate(model, turn, cache=cache.fork()))
    with pruned(model, "grid"), pytest.raises(VLMPruneError, match=f"filled under the plan {method}"):
        generate(model, turn, cache=cache)
    with pytest.raises(VLMPruneError, match="an unpruned model"):
        generate(unprune(model), turn, cache=cache)
    prune(model, method)
    with pytest.raises(VLMPruneError, match="at least one new token"):
        generate(model, inputs, cache=cache)
    with pytest.raises(VLMPruneError, match="batch_repeat_interleave"):
        generate(model, turn, cache=cache, num_beams=2)
    with pytest.raises(VLMPruneError, match="pads the cached tokens differently"):
        generate(
            model,
            {**turn, "attention_mask": turn["attention_mask"].index_fill(1, torch.tensor(0), 0)},
            cache=cache,
        )
    assert torch.equal(step_logits(generate(model, turn, cache=cache)), expected)


def test_a_cache_that_a_failure_left_half_written(inputs):
    model, cache = prune(tiny_model(), "fastv"), DynamicCache()
    with (
        decoder_of(model).layers[1].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        forward(model, inputs, cache)
    with pytest.raises(VLMPruneError, match="half written"):
        forward(model, {"input_ids": torch.tensor([[20]])}, cache)


def test_other_models_and_backends():
    with pytest.raises(VLMPruneError, match=r"LlamaForCausalLM is not supported.*register_family"):
        prune(LlamaForCausalLM(tiny_model().config.text_config), "fastv")
    with pytest.raises(VLMPruneError, match="expected a model"):
        prune("llava-hf/llava-1.5-7b-hf", "fastv")
    model = tiny_model()
    model.config.text_config._attn_implementation = "flex_attention"
    with pytest.raises(VLMPruneError, match="flex_attention"):
        prune(model, "fastv")
    assert "forward" not in vars(model)


@pytest.mark.parametrize("bad", [{"k": LAYERS}, {"kep": 0.5}, {"keep": 0}, {"processor": object()}])
def test_a_failed_prune_leaves_the_plan_before_it(inputs, bad):
    model = prune(tiny_model(), "grid", keep=5)
    with pytest.raises(ValueError) as raised:
        prune(model, "fastv", **bad)
    assert isinstance(raised.value, VLMPruneError)
    model(**inputs)
    assert last_report(model).image_tokens_out == 5
