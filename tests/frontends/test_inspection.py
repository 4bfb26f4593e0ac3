"""`inspect`, against the attention weights of the stock model."""

import json

import numpy as np
import pytest
import torch
from PIL import Image
from support.cache_oracle import CacheOracle
from support.processors import tiny_processor
from support.tiny import CACHE, assert_close, batch, generate, prompt, save_checkpoint, tiny_model

from vlmprune import VLMPruneError, inspect, last_report, prune
from vlmprune.apps.cli import main
from vlmprune.apps.viz.holdings import cache_split, share_held


@pytest.mark.parametrize("variant", ["llava", "qwen3-vl", "gemma3"])
def test_shares_and_hit_rates_are_those_of_the_stock_weights(variant):
    request, stock = prompt(variant, 3, "image", "image", 4), tiny_model(variant, "eager")
    model = prune(tiny_model(variant), "grid", keep=2)
    found = inspect(model, budget=14, max_new_tokens=6, **batch(request))
    answer = generate(stock, batch(request), 6).sequences[0, len(request) : -1].tolist()
    weights = stock(**batch(request + answer), output_attentions=True, use_cache=False).attentions
    snapkv = CacheOracle(variant, "snapkv", 14)
    snapkv.feed(request)
    for layer, attention in enumerate(weights):
        share = attention[0, :, len(request) - 1, request.image_positions].sum(dim=1).mean()
        assert_close(torch.tensor(found.image_share[layer]), share)
        by_kv_head = attention[0, :, len(request) :, : len(request)].unflatten(0, (2, 2)).mean(dim=1)
        hits = [
            position in snapkv.positions(layer)[head]
            for head, _, position in (by_kv_head >= 0.01).nonzero().tolist()
        ]
        assert found.hit_rate[layer] == pytest.approx(sum(hits) / len(hits))
    assert found.image_token_share == pytest.approx(len(request.image_positions) / len(request))
    model(**batch(request))
    assert last_report(model).image_tokens_out == 2


@pytest.mark.parametrize(("variant", "without"), [("qwen3.5", [0, 2]), ("gemma4", [])])
def test_a_recurrent_layer_has_no_share_and_one_that_shares_keys_has(variant, without, tmp_path):
    request = prompt(variant, 3, "image", "image", 4)
    found = inspect(tiny_model(variant), budget=14, max_new_tokens=2, **batch(request))
    weights = tiny_model(variant, "eager")(**batch(request), output_attentions=True).attentions
    expected = [x[0, :, -1, request.image_positions].sum(dim=1).mean() for x in weights if x is not None]
    assert [i for i, share in enumerate(found.image_share) if share is None] == without
    assert_close(torch.tensor([x for x in found.image_share if x is not None]), torch.stack(expected))
    model = save_checkpoint(tmp_path / "model", variant)
    assert main(["inspect", "--model", model, "--budget", "8", "--out", str(tmp_path / "plots")]) == 0
    assert len(list((tmp_path / "plots").iterdir())) == 3


def test_the_map_is_brightest_on_the_most_attended_patch():
    inputs = batch(prompt("llava", 3, "image", 4))
    weights = tiny_model("llava", "eager")(**inputs, output_attentions=True).attentions[1]
    found = inspect(tiny_model(), **inputs)
    heat = np.asarray(found.attention_map(Image.new("RGB", (40, 40)), tiny_processor(), 1).convert("L"))
    assert heat[5::10, 5::10].argmax() == weights[0, :, -1, 3:19].mean(dim=0).argmax()
    with pytest.raises(VLMPruneError, match="from 0 to 3"):
        found.attention_map(Image.new("RGB", (40, 40)), tiny_processor(), 4)
    with pytest.raises(VLMPruneError, match="no image"):
        inspect(tiny_model(), **batch(prompt("llava", 5)))


def test_what_a_window_holds_is_its_sinks_and_its_recent_run():
    cache = prune(tiny_model(), "window", budget=12, sinks=5)(**batch(prompt("llava", 3, "image", 4)))[CACHE]
    assert cache_split(cache) == {"text": [3] * 4, "image": [2] * 4, "recent": [7] * 4}
    assert share_held(cache).tolist() == [1] * 5 + [0] * 11 + [1] * 7


def test_the_command_prints_and_draws(tmp_path, capsys):
    flags = ["inspect", "--model", save_checkpoint(tmp_path / "model"), "--budget", "8"]
    assert main([*flags, "--json", "--out", str(tmp_path / "plots"), "--layer", "1"]) == 0
    assert len(json.loads(capsys.readouterr().out)["hit_rate"]) == 4
    drawn = {path.name for path in (tmp_path / "plots").iterdir() if Image.open(path).width > 500}
    assert drawn == {"image-share.png", "hit-rate.png", "attention-layer-1.png"}
    assert main(flags) == 0
    assert "SnapKV hit rate (8 entries)" in capsys.readouterr().out
    assert main([*flags, "--out", str(tmp_path), "--layer", "9"]) == 2
    assert "from 0 to 3" in capsys.readouterr().err
