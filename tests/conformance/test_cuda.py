"""On a GPU: `make gpu` runs these. Its rehearsal runs them with the CPU in the GPU's place."""

import json
import os
from importlib.util import find_spec

import pytest
import torch
from support.registry import CACHE_METHODS, TOKEN_METHODS, VISION_METHODS, removing
from support.tiny import (
    CACHE,
    batch,
    generate,
    held_positions,
    kept_positions,
    next_turn,
    prompt,
    save_checkpoint,
    tiny_model,
)
from transformers import CompileConfig

from benchmarks.cuda_graphs import counting_graphs
from vlmprune import last_report, prune
from vlmprune.apps.cli import main
from vlmprune.methods import METHODS
from vlmprune.methods.tokens.loops import launcher

DEVICE = os.environ.get("VLMPRUNE_TEST_DEVICE", "cuda")
pytestmark = [
    pytest.mark.skipif(DEVICE == "cuda" and not torch.cuda.is_available(), reason="there is no CUDA GPU"),
    pytest.mark.filterwarnings("ignore:lookm had to evict prompt text"),
]
FORCED = {"prefix_allowed_tokens_fn": lambda row, ids: [20]}  # one word, as rounding may tip a choice
VARIANTS = ["llava", "idefics3", "onevision", "qwen3-vl", "gemma3"]


def moved(inputs, model):
    return {k: v.to(model.device, model.dtype if v.is_floating_point() else None) for k, v in inputs.items()}


def two_turns(model, variant, **settings):
    inputs = batch(prompt(variant, 3, "image", "image", 4), prompt(variant, 9, "image", 2))
    settings |= FORCED
    one = generate(model, moved(inputs, model), 8, **settings)
    one.sequences = one.sequences.cpu()
    turn = next_turn(one, inputs, prompt(variant, 3), prompt(variant, "image", 2))
    two = generate(model, moved(turn, model), 4, cache=one[CACHE], **settings)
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


@pytest.mark.parametrize("variant", ["onevision", "idefics3"])
@pytest.mark.parametrize("method", [*VISION_METHODS, *TOKEN_METHODS, *CACHE_METHODS, "auto"])
@pytest.mark.filterwarnings("ignore:evs found no frames")
def test_every_method_keeps_on_the_gpu_what_it_keeps_on_the_cpu(variant, method):
    """On a ragged batch, of tiled images and a video."""
    inputs = batch(prompt(variant, 3, (2, 2), "video", 4), prompt(variant, 9, (1, 2), 2, seed=1))
    runs = []
    for device in ("cpu", DEVICE):
        model = prune(tiny_model(variant).to(device), **removing(method))
        with torch.backends.cudnn.flags(allow_tf32=False):
            output = generate(model, moved(inputs, model), 6, **FORCED)
        kept = [kept_positions(model, row) for row in (0, 1)]
        held = [held_positions(layer, row) for layer in output[CACHE].layers for row in (0, 1)]
        runs.append((torch.stack(output.logits).cpu(), kept, held))
    assert runs[0][1:] == runs[1][1:]
    torch.testing.assert_close(runs[0][0], runs[1][0], atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize("read", [1.0, 0.5])
def test_a_packed_cache_answers_on_the_gpu_as_on_the_cpu(read):
    """At 8 bits, where a number that rounds the other way changes little."""
    inputs, logits = batch(prompt("llava", 3, *["image"] * 8, 4), prompt("llava", *["image"] * 5, 9)), []
    for device in ("cpu", DEVICE):
        model = prune(tiny_model().to(device), "kivi", bits=8, read=read)
        with torch.backends.cudnn.flags(allow_tf32=False):
            logits.append(torch.stack(generate(model, moved(inputs, model), 6, **FORCED).logits).cpu())
        assert last_report(model).reason is None
    assert torch.cosine_similarity(*logits, dim=-1).min() > 0.99


@pytest.mark.parametrize("method", ["divprune", "novel", "cdpruner", "scope", "mmtok"])
@pytest.mark.parametrize("group", [None, 48])
def test_a_greedy_method_runs_in_triton_and_chooses_as_on_the_cpu(method, group, monkeypatch):
    """With more tokens than a kernel's smallest block, and a number that fills none evenly."""
    launches, launch = [], launcher.launch
    monkeypatch.setattr(launcher, "launch", lambda *x, **y: launches.append(x[0]) or launch(*x, **y))
    inputs, kept = batch(prompt("llava", 3, *["image"] * 5, 4, tile_tokens=64)), []
    for device in ("cpu", DEVICE):
        model = prune(tiny_model(patch=4, width=64).to(device), method, keep=24, group=group)
        with torch.backends.cudnn.flags(allow_tf32=False):
            generate(model, moved(inputs, model), 1)
        kept.append(kept_positions(model))
    assert kept[0] == kept[1] and len(kept[0]) == 24
    assert bool(launches) == (DEVICE == "cuda" and torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("method", ["fastv", "feather", "snapkv", "focus", "lookm", "h2o"])
def test_scoring_in_16_bits_keeps_nearly_what_float32_does(method, dtype):
    """Rounding may tip near ties. A choice that ignored the scores would share about half of the entries."""
    inputs, held = batch(prompt("llava", 20, *["image"] * 4, 12, tile_tokens=64)), []
    options = {"budget": 0.4} if METHODS[method].stage == "cache" else {"keep": 0.25, "k": 1}
    for device, own in (("cpu", torch.float32), (DEVICE, dtype)):
        model = prune(tiny_model(patch=4).to(dtype).to(device, own), method, **options)
        output = generate(model, moved(inputs, model), 6, **FORCED)
        assert torch.stack(output.logits).isfinite().all()
        heads = [head for layer in output[CACHE].layers[1:] for head in held_positions(layer)]
        held.append({(number, position) for number, head in enumerate(heads) for position in head})
    most = max(map(len, held))  # feather's count at its first cut depends on the scores
    assert most < 0.7 * len(heads) * inputs["input_ids"].shape[1]
    assert len(held[0] & held[1]) >= 0.9 * most


@pytest.mark.skipif(DEVICE != "cuda", reason="the next test rehearses compiling")
def test_decoding_under_cuda_graphs():
    model = prune(tiny_model().to(DEVICE), "h2o", budget=16)
    compiled = two_turns(model, "llava", compile_config=CompileConfig(fullgraph=True))[0]
    torch.testing.assert_close(compiled, two_turns(model, "llava")[0], atol=2e-3, rtol=1e-2)


@pytest.mark.parametrize(
    "plan",
    [
        {"method": "fastv", "k": 1},
        {"method": "lookm", "budget": 0.3, "schedule": "pyramid"},
        {"method": "grid+snapkv", "k": 1, "budget": 0.3},
        {"method": "h2o", "budget": 16},
    ],
    ids=lambda plan: plan["method"],
)
def test_cuda_graphs_are_recorded_once_over_requests_of_several_lengths(plan):
    """These lengths are close enough to share one width of cache."""
    torch.compiler.reset()
    model, counts = prune(tiny_model(layers=2).to(DEVICE), **plan), []
    config = CompileConfig(True) if DEVICE == "cuda" else CompileConfig(True, backend="eager", mode=None)
    for words in (545, 538, 543, 540):
        inputs = moved(batch(prompt("llava", 3, "image", words, seed=words)), model)
        with counting_graphs() as graphs:
            compiled = generate(model, inputs, 8, compile_config=config, **FORCED).logits
        plain = generate(model, inputs, 8, **FORCED).logits
        torch.testing.assert_close(torch.stack(compiled), torch.stack(plain), atol=2e-3, rtol=1e-2)
        counts.append(graphs)
    assert [x["compiled"] for x in counts] == [1, 0, 0, 0]
    if DEVICE == "cuda":
        assert [x["recorded"] for x in counts] == [1, 0, 0, 0]
        assert all(x["replayed"] >= 6 for x in counts[1:])


@pytest.mark.skipif(find_spec("bitsandbytes") is None, reason="bitsandbytes is not installed")
@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantised_model_is_pruned(bits, tmp_path, capsys):
    flags = ["--model", save_checkpoint(tmp_path), "--device", DEVICE, f"--load-in-{bits}bit"]
    assert main(["run", *flags, "--method", "fastv+h2o", "--budget", "12", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["report"]["image_tokens_out"] == 8


@pytest.mark.skipif(DEVICE != "cuda", reason="the benchmark's own tests cover the CPU")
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
