"""On a GPU: `make gpu` runs these."""

import json
from importlib.util import find_spec

import pytest
import torch
from support.tiny import (
    CACHE,
    batch,
    generate,
    held_positions,
    next_turn,
    prompt,
    save_checkpoint,
    tiny_model,
)
from transformers import CompileConfig

from vlmprune import last_report, prune
from vlmprune.cli import main

DEVICE = "cuda"
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA GPU")
VARIANTS = ["llava", "idefics3", "onevision", "qwen3-vl", "gemma3"]


def two_turns(model, variant, **settings):
    def moved(inputs):
        return {
            k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()
        }

    inputs = batch(prompt(variant, 3, "image", "image", 4), prompt(variant, 9, "image", 2))
    # One word is forced, as rounding may tip a choice.
    settings["prefix_allowed_tokens_fn"] = lambda row, ids: [20]
    one = generate(model, moved(inputs), 8, **settings)
    one.sequences = one.sequences.cpu()
    turn = next_turn(one, inputs, prompt(variant, 3), prompt(variant, "image", 2))
    two = generate(model, moved(turn), 4, cache=one[CACHE], **settings)
    return torch.stack(one.logits + two.logits).float().cpu(), two[CACHE]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_oracle_and_budget_checks_pass(variant, dtype, tmp_path):
    assert main(["check", save_checkpoint(tmp_path, variant), "--device", DEVICE, "--dtype", dtype]) == 0


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("method", ["fastv+h2o", "grid+snapkv", "random+window"])
def test_the_gpu_chooses_as_the_cpu_does(variant, method):
    with torch.backends.cudnn.flags(allow_tf32=False):
        runs = [
            two_turns(prune(tiny_model(variant).to(x), method, k=2, budget=16), variant)
            for x in ("cpu", DEVICE)
        ]
    torch.testing.assert_close(runs[0][0], runs[1][0], atol=2e-3, rtol=1e-2)
    assert held_positions(runs[0][1].layers[2]) == held_positions(runs[1][1].layers[2])


@pytest.mark.parametrize("variant", ["llava", "idefics3"])
@pytest.mark.parametrize("method", ["tome+scope+focus", "ink+novel+snapkv", "mmtok+h2o", "feather+window"])
def test_the_gpu_encodes_and_selects_as_the_cpu_does(variant, method):
    with torch.backends.cudnn.flags(allow_tf32=False):
        runs = [
            two_turns(prune(tiny_model(variant).to(x), method, budget=16), variant) for x in ("cpu", DEVICE)
        ]
    torch.testing.assert_close(runs[0][0], runs[1][0], atol=2e-3, rtol=1e-2)


@pytest.mark.skipif(find_spec("flash_attn") is None, reason="FlashAttention is not installed")
@pytest.mark.parametrize("variant", ["llava", "qwen3-vl", "gemma3"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_flash_attention_agrees_with_sdpa(variant, dtype):
    models = [
        tiny_model(variant, backend).to(DEVICE, dtype)
        for backend in ("sdpa", {"text_config": "flash_attention_2"})
    ]
    logits = [two_turns(prune(model, "grid+window", k=2, budget=16), variant)[0] for model in models]
    assert torch.cosine_similarity(*logits, dim=-1).min() > 0.99
    assert last_report(models[1]).cache_entries == (16,) * 4


def test_decoding_under_cuda_graphs():
    model = prune(tiny_model().to(DEVICE), "h2o", budget=16)
    compiled = two_turns(model, "llava", compile_config=CompileConfig(fullgraph=True))[0]
    torch.testing.assert_close(compiled, two_turns(model, "llava")[0], atol=2e-3, rtol=1e-2)


def test_the_benchmark_runs(capsys):
    flags = [
        "--shape",
        "llava-next-cpu",
        "--layers",
        "8",
        "--width",
        "128",
        "--rounds",
        "1",
        "--methods",
        "snapkv",
    ]
    assert main(["bench", *flags, "--device", DEVICE, "--json"]) == 0
    stock, _, snapkv = json.loads(capsys.readouterr().out)["arms"]
    assert snapkv["peak_bytes"] < stock["peak_bytes"]
    assert 0 < snapkv["seconds"]["selection"]["median"] < snapkv["seconds"]["prefill"]["median"]
