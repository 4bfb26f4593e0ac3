"""How the engine runs a model: each layer once, on its own backend, in less memory."""

import pytest
import torch
from support.tiny import CACHE, assert_close, batch, decoder_of, generate, next_turn, prompt, tiny_model
from support.zoo import FAMILIES, LAYERS
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import flash_attention_mask

from vlmprune import FastV, Random, last_report, prune, unprune
from vlmprune.apps.bench.measure import peak_bytes
from vlmprune.engine.attention.blocks import product
from vlmprune.engine.attention.masks import causal_mask
from vlmprune.engine.attention.scores import Attention, grouped, step_probabilities

CPU = torch.device("cpu")


@pytest.mark.parametrize("variant", FAMILIES)
def test_each_layer_runs_once_on_sdpa_and_later_ones_on_fewer_tokens(variant, monkeypatch):
    model, request = prune(tiny_model(variant), "fastv", k=3), prompt(variant, 3, "image", 4)
    calls, attentions = [], []
    for layer in decoder_of(model).layers:
        layer.mlp.register_forward_pre_hook(lambda module, args: calls.append(args[0].shape[1]))
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def spy(query, *args, **kwargs):
        attentions.append((query.shape[2], kwargs.get("attn_mask"), kwargs.get("is_causal")))
        return sdpa(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    with torch.enable_grad():  # which rules out the shortcuts
        cache = model(**batch(request))[CACHE]
    lengths = [len(request)] * 3 + [len(request) - 8]
    assert (
        calls
        == [layer.keys.shape[2] for layer in cache.layers]
        == list(last_report(model).tokens_per_layer)
        == lengths
    )
    assert attentions[-LAYERS:] == [(length, None, True) for length in lengths]
    assert model.config.text_config._attn_implementation == "sdpa"


def test_unprune_leaves_no_trace_and_other_models_are_untouched():
    def state(model):
        return [
            (sorted(vars(m)), len(m._forward_pre_hooks), id(vars(m).get("config"))) for m in model.modules()
        ]

    model = tiny_model()
    neighbour = type(model)(model.config).eval()  # it even shares the config
    inputs = batch(prompt("llava", 3, "image", 4))
    expected = neighbour(**inputs).logits
    model(**inputs)
    before = state(model)
    prune(prune(model, "fastv"), "snapkv")(**inputs)
    assert torch.equal(neighbour(**inputs).logits, expected)
    assert state(unprune(model)) == before


def test_the_backend_may_be_changed_under_a_plan():
    model, inputs = prune(tiny_model(), "fastv", k=2), batch(prompt("llava", 3, "image", 4))
    model.set_attn_implementation("eager")
    attentions = model(**inputs, output_attentions=True).attentions
    assert [int(weights[0, 0, -1].count_nonzero()) for weights in attentions] == [23, 23, 15, 15]


def varlen_attention(module, query, key, value, attention_mask, scaling, position_ids=None, **kwargs):
    """FlashAttention's calling convention on a CPU: a padding mask only, and causal from the last key."""
    assert module.config._attn_implementation == "varlen"
    assert position_ids is None or attention_mask is not None or (position_ids.diff() == 1).all()
    output = torch.zeros_like(query)
    for row in range(len(query)):
        real = torch.ones(key.shape[2], dtype=torch.bool) if attention_mask is None else attention_mask[row]
        asking = real[-query.shape[2] :]
        causal = torch.ones(int(asking.sum()), int(real.sum()), dtype=torch.bool).tril(
            int(real.sum() - asking.sum())
        )
        output[row][:, asking] = torch.nn.functional.scaled_dot_product_attention(
            query[row][:, asking],
            key[row][:, real],
            value[row][:, real],
            causal,
            scale=scaling,
            enable_gqa=True,
        )
    return output.transpose(1, 2), None


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("method", ["fastv", "fastv+h2o"])
@pytest.mark.parametrize("variant", ["llava", "qwen2-vl", "gemma3"])
def test_a_backend_that_takes_only_a_padding_mask(variant, method, rows):
    AttentionInterface.register("varlen", varlen_attention)
    AttentionMaskInterface.register("varlen", flash_attention_mask)
    inputs = batch(*[prompt(variant, 3, "image", "image", 4), prompt(variant, 2, "image", 2)][:rows])
    seconds = [prompt(variant, 3), prompt(variant, "image", 2)][:rows]
    logits = []
    for backend in ("sdpa", {"text_config": "varlen"}):
        model = prune(tiny_model(variant, backend=backend), method, k=2)
        one = generate(model, inputs)
        two = generate(model, next_turn(one, inputs, *seconds), cache=one[CACHE])
        logits.append(torch.stack(one.logits + two.logits))
    assert decoder_of(model).config._attn_implementation == "varlen"
    assert_close(*logits)


@pytest.mark.parametrize("autocast", [False, True])
def test_scores_are_finite_where_float16_products_overflow(autocast):
    torch.manual_seed(0)
    queries, keys = (300 * torch.randn(1, 4, 9, 8)).half(), (300 * torch.randn(1, 2, 9, 8)).half()
    assert (queries[:, :2] @ keys.mT).isinf().any()
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        received = Attention(queries, keys, torch.arange(9)[None, None], False, 1.0).mass(
            torch.ones(1, 9, dtype=torch.bool)
        )
        last = step_probabilities(product(grouped(queries[:, :, -1:], keys), keys.mT), None)
    assert_close(received.sum(-1), torch.full((1, 2), 9.0))
    assert_close(last.sum(-1), torch.ones(1, 2, 2))


@pytest.mark.parametrize(
    "plan",
    [{"method": "fastv"}, {"method": "fastv", "query": "all"}, {"method": "lookm"}, {"method": "snapkv"}],
)
@pytest.mark.newest_only
def test_peak_memory_at_4000_image_tokens_is_below_stocks(plan):
    model = tiny_model(patch=1, layers=8, width=128, kv_heads=4)
    inputs = batch(prompt("llava", 3, *["image"] * 4, 4, tile_tokens=1024))
    stock = peak_bytes(lambda: generate(model, inputs, 2), CPU)
    prune(model, **plan)
    assert stock > 4096 * 8 * 2 * 128 * 4  # the measure sees at least the cache
    assert peak_bytes(lambda: generate(model, inputs, 2), CPU) < stock


def test_flops_follow_the_stated_formula():
    model = prune(tiny_model(kv_heads=4), Random(k=1, keep=4))
    model(**batch(prompt("llava", 3, "image", 4)))

    def layer(n, d=32, f=64):
        return 4 * n * d * d + n * n * d + 3 * n * d * f

    report = last_report(model)
    assert (report.stock_flops, report.flops) == (4 * layer(23), layer(23) + 3 * layer(11))
    assert report.image_tokens_layer_average == (16 + 3 * 4) / 4


@pytest.mark.parametrize("variant", ["llava", "qwen3-vl", "gemma3"])
@pytest.mark.parametrize("plan", [{"method": "fastv", "k": 2}, {"method": "fastv+h2o", "k": 3, "budget": 12}])
def test_shortcuts_skip_what_nothing_reads_and_change_no_logit(variant, plan):
    model, widths = prune(tiny_model(variant), **plan), []
    inputs = batch(prompt(variant, 3, "image", "image", 4), prompt(variant, 2, "image", 2))
    for layer in decoder_of(model).layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda module, args: widths.append(args[0].shape[1]))
    with torch.enable_grad():
        expected = model(**inputs).logits[:, -1]
    full, reduced, k = widths[0], widths[-1], plan["k"]
    widths.clear()
    assert_close(model(**inputs, logits_to_keep=1).logits[:, -1], expected)
    assert widths == [full] * (k - 1) + [reduced] * (LAYERS - k) + [1]
    assert not any(module._forward_hooks for module in decoder_of(model).layers[-1].modules())


def test_a_subclass_that_reads_the_hidden_states_gets_them():
    class Strongest(FastV):
        def score(self, tokens):
            seen.append(tokens.hidden)
            return tokens.hidden.norm(dim=1)

    model, inputs, seen = tiny_model(), batch(prompt("llava", 3, "image", 4)), []
    expected = model(**inputs, output_hidden_states=True).hidden_states[3][0, 3:19]
    generate(prune(model, Strongest()), inputs)
    assert_close(seen[0], expected)


def test_a_padded_prompt_builds_one_mask_for_each_side_of_the_cut(monkeypatch):
    built = []
    monkeypatch.setattr(
        "vlmprune.engine.attention.masks.causal_mask", lambda *args: built.append(1) or causal_mask(*args)
    )
    prune(tiny_model(), "fastv+snapkv", k=2, budget=12)(
        **batch(prompt("llava", 3, "image", 4), prompt("llava", 5))
    )
    assert len(built) == 2
