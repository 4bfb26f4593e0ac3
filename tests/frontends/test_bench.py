"""`vlmprune bench`: what it counts and says. No test here compares times."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image
from support.tiny import save_checkpoint

from vlmprune.apps.bench.describe import advice
from vlmprune.apps.bench.measure import interleaved, paired_ratio, peak_bytes
from vlmprune.apps.bench.shapes import SHAPES
from vlmprune.apps.cli import main

SMALL = ["--width", "64", "--layers", "4", "--rounds", "1", "--decode-rounds", "1"]


def bench(capsys, *flags):
    assert main(["bench", *flags, "--json"]) == 0
    results = json.loads(capsys.readouterr().out)
    return results, {arm["name"]: arm for arm in results["arms"]}


@pytest.mark.parametrize(
    ("name", "billions", "image_tokens"),
    [("llava-1.5", 7.06, 576), ("llava-next", 7.06, 2928), ("onevision", 8.03, 10_950)],
)
def test_shapes_have_the_true_sizes(name, billions, image_tokens):
    model = SHAPES[f"{name}-7b"].model(torch.device("meta"), torch.float16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)
    shape = SHAPES[f"{name}-cpu"].narrowed(64)
    small = shape.model(torch.device("cpu"), torch.float32)
    request = shape.request(small, 4)
    assert (request["input_ids"][0] == 1).sum() == image_tokens
    assert len(request["attention_mask"].sum(dim=1).unique()) == 4
    pixels = {key: value for key, value in request.items() if key not in ("input_ids", "attention_mask")}
    assert (
        sum(map(len, small.model.get_image_features(**pixels).pooler_output))
        == (request["input_ids"] == 1).sum()
    )


@pytest.mark.parametrize(("name", "billions"), [("qwen3-vl-8b", 8.77), ("qwen3.5-9b", 9.41)])
def test_shapes_with_a_packed_encoder_have_the_true_sizes(name, billions):
    model = SHAPES[name].model(torch.device("meta"), torch.float16)
    assert model.num_parameters() / 1e9 == pytest.approx(billions, abs=0.01)


@pytest.mark.parametrize("name", ["qwen3-vl-cpu", "qwen3.5-cpu"])
@pytest.mark.slow
def test_the_flop_ratio_of_a_page_includes_its_encoder(name, capsys, tmp_path, monkeypatch):
    monkeypatch.setitem(SHAPES, name, replace(SHAPES[name], tower=SHAPES[name].tower | {"depth": 1}))
    page = Image.new("RGB", (128, 192), "white")
    page.paste("black", (40, 40, 50, 50))
    page.save(tmp_path / "page.png")
    results, arms = bench(
        capsys, str(tmp_path / "page.png"), "--shape", name, *SMALL, "--methods", "pixelprune"
    )
    assert results["request"]["image_tokens"] == 24

    def encoder(tokens):
        patches, mergers = 4 * tokens, 2 if name == "qwen3-vl-cpu" else 1
        layer = 4 * 144**2 + 2 * 144 * 538 + 2 * patches * 144
        return patches * (6 * 16**2 * 144 + layer) + mergers * tokens * 576 * (576 + 64)

    # The first block stays, and so do the mark and the two that it would have predicted.
    stock, pruned = arms["stock"]["encoder_flops"], arms["pixelprune"]
    assert (stock, pruned["encoder_flops"]) == (encoder(24), encoder(4))
    decoder = stock / results["encoder_share"] - stock
    expected = (stock + decoder) / (encoder(4) + decoder / pruned["flop_ratio"])
    assert pruned["total_flop_ratio"] == pytest.approx(expected)
    reached = pruned["speed_up"]["first_token"]["median"] / expected
    assert pruned["of_total_flop_ratio"]["median"] == pytest.approx(reached)


def test_a_ragged_batch_of_typeset_pages():
    shape = replace(SHAPES["qwen3-vl-cpu"].narrowed(64), layers=2, pictures=2, area=200**2)
    request = shape.request(shape.model(torch.device("cpu"), torch.float32), 3)
    assert (request["input_ids"] == 1).sum(dim=1).tolist() == [70, 30, 24]
    assert len(request["pixel_values"]) == 4 * 124


def test_counts_and_limits_on_a_ragged_batch(capsys):
    results, arms = bench(
        capsys, "--shape", "llava-1.5-cpu", *SMALL, "--batch", "2", "--methods", "fastv,h2o", "--k", "1"
    )
    assert list(arms) == ["stock", "stock again", "fastv", "fastv, published recipe", "h2o"]
    assert results["request"] == {"tokens": [620, 664], "image_tokens": 1152}
    per_entry = 2 * 2 * 64 * 4
    assert arms["stock"]["cache_bytes"] == 4 * 664 * per_entry
    assert arms["fastv"]["key_value_bytes"] == (664 + 3 * 376) * per_entry
    assert arms["h2o"]["key_value_bytes"] == 4 * 132 * per_entry < arms["h2o"]["cache_bytes"]
    assert arms["stock"]["peak_bytes"] == arms["stock again"]["peak_bytes"] > arms["fastv"]["peak_bytes"]
    assert (
        arms["stock"]["seconds"]["selection"]["median"] == 0 < arms["fastv"]["seconds"]["selection"]["median"]
    )
    assert [name for name, arm in arms.items() if arm["growing_of_limit"]] == ["h2o"]


def test_budgets_size_each_method_as_in_a_sweep(capsys):
    flags = ["--methods", "fastv,h2o,snapkv", "--k", "1", "--budgets", "0.5,25%", "--snapkv.budget", "64"]
    results, arms = bench(capsys, "--shape", "llava-1.5-cpu", *SMALL, *flags)
    assert list(arms)[2:] == [
        *("fastv keep=0.5", "fastv, published recipe", "fastv keep=0.25"),
        *("h2o budget=0.5", "h2o budget=0.25", "snapkv budget=64"),
    ]
    (tokens,), per_entry = results["request"]["tokens"], 2 * 64 * 4
    assert arms["h2o budget=0.25"]["key_value_bytes"] == 4 * (tokens // 4) * per_entry
    assert arms["fastv keep=0.25"]["key_value_bytes"] == (tokens + 3 * (tokens - 432)) * per_entry
    assert "The published recipe ran only as fastv keep=0.5." in results["notes"]


@pytest.mark.parametrize("variant", ["idefics3", "qwen3-vl", "gemma3"])
@pytest.mark.slow
def test_any_model_by_name(variant, tmp_path, capsys):
    flags = [
        "--model",
        save_checkpoint(tmp_path, variant),
        "--rounds",
        "1",
        "--decode-rounds",
        "1",
        "--batch",
        "2",
    ]
    assert main(["bench", *flags, "--methods", "fastv+window", "--keep", "1.0", "--budget", "999"]) == 0
    assert "It removed nothing: keep=1.0" in capsys.readouterr().out


@pytest.mark.slow
def test_the_vision_stage_and_auto(tmp_path, capsys):
    flags = ["--model", save_checkpoint(tmp_path, "idefics3"), "--rounds", "1", "--decode-rounds", "1"]
    _, arms = bench(capsys, *flags, "--methods", "auto,tome+snapkv,novel")
    assert [name for name, arm in arms.items() if arm["acts_in_encoder"]] == ["auto", "tome+snapkv"]
    assert arms["auto"]["plan"].startswith("ink(")


def test_pairing_cancels_a_drift_that_medians_alone_would_not():
    clock = iter(range(100, 200))
    seconds = interleaved({"a": lambda: next(clock), "b": lambda: 2 * next(clock)}, 40, lambda: None)
    ratio = paired_ratio(seconds["b"], seconds["a"])
    assert 1.98 < ratio["low"] < 2 < ratio["high"] < 2.02


def test_the_peak_is_of_what_is_held_at_once():
    assert (
        peak_bytes(lambda: [torch.zeros(n).numel() for n in (1000, 3000, 2000)], torch.device("cpu"))
        == 12_000
    )


@pytest.mark.parametrize(
    ("stock", "pruned", "again", "expected"),
    [
        ((9, 1, 0), (9, 0.5, 0), 1.0, ["encoder dominates", "1.11x at most", "1.05x", "no help"]),
        ((9, 1, 0), (3, 1, 0), 1.0, ["vision method", "gives 2.50x"]),
        ((1, 9, 0), (1, 4, 0), 1.2, ["Prefill dominates", "2.00x", "differs from itself by 20%"]),
        ((0, 1, 0.9), (0, 1, 0.9), 1.0, ["decoding 90%", "Decoding dominates"]),
    ],
)
def test_advice(stock, pruned, again, expected):
    def arm(seconds):
        stages = {x: {"median": s} for x, s in zip(("encoder", "prefill", "per_token"), seconds, strict=True)}
        ratios = {x: {"median": again} for x in ("first_token", "per_token")}
        plain = {"name": "fastv", "cache_bytes": 1, "reason": None, "acts_in_encoder": seconds[0] == 3}
        return {**plain, "seconds": stages, "speed_up": ratios}

    said = " ".join(advice({"arms": [arm(stock), arm(stock), arm(pruned)]}, 11))
    assert [words for words in expected if words not in said] == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "llava-15-cpu"], "did you mean 'llava-1.5-cpu'"),
        (["--layers", "4"], "changes a --shape"),
        (["--shape", "llava-1.5-cpu", "a.png"], "brings its own"),
        (["--shape", "qwen3-vl-cpu", "--longest-edge", "512"], "accepts only files"),
        (["--shape", "qwen3-vl-cpu", "--pages", "2"], "--pages is for PDF"),
        (["--shape", "llava-1.5-cpu", "--width", "100"], "multiple of 64"),
        (["--methods", "fastv", "--budget", "0.5"], "belongs to lookm"),
        (["--methods", "fastv", "--compile"], "for cache methods"),
        (["--kvpress", "no-such-python"], "cannot run"),
        (["--batch", "99999"], "at most"),
        (["--budgets", "1"], "ambiguous"),
        (["--budgets", "0.5", "50%"], "named twice"),
        (["--methods", "fastv", "--keep", "0.5", "--budgets", "0.25"], "would have no effect"),
        (["--drafts", "--budgets", "0.25"], "measures the exact plan"),
    ],
)
def test_bad_input(flags, message, capsys):
    assert main(["bench", *flags]) == 2
    assert message in capsys.readouterr().err
