"""`vlmprune check` passes on sound models, and catches faults."""

import json
from pathlib import Path

import pytest
import torch
from support.tiny import save_checkpoint
from support.zoo import VARIANTS

from vlmprune import KIVI
from vlmprune.apps.cli import main
from vlmprune.engine.vision import tiled
from vlmprune.io.loading import Checkpoint


def check(folder, capsys, *flags):
    status = main(["check", folder, "--json", *flags])
    return status, [x for x in json.loads(capsys.readouterr().out)["checks"] if not x["passed"]]


@pytest.mark.parametrize("variant", VARIANTS)
def test_check_passes_on_every_family(variant, tmp_path, capsys):
    assert check(save_checkpoint(tmp_path, variant), capsys) == (0, [])


@pytest.mark.parametrize("flags", [["--dtype", "bfloat16"], ["--dtype", "float16"], ["--device-map", "auto"]])
def test_check_passes_in_half_precision_and_under_a_device_map(flags, tmp_path, capsys):
    assert check(save_checkpoint(tmp_path), capsys, *flags) == (0, [])


@pytest.mark.parametrize(
    ("target", "fault", "caught"),
    [
        (
            "vlmprune.engine.attention.rope.RoPE.after_cut",
            lambda self, layer, tokens, hidden, inputs: {
                "position_embeddings": tuple(x[:, -hidden.shape[1] :] for x in inputs["position_embeddings"])
            },
            "dropped keys masked",
        ),
        ("vlmprune.methods.FastV.score", lambda self, tokens: -tokens.attention, "most attended"),
        (
            "vlmprune.engine.kv.bounded.BoundedLayer.limits",
            property(lambda self: (999,) * len(self.slots.counts)),
            "holds its budget",
        ),
        (
            "vlmprune.engine.kv.bounded.BoundedLayer.move_last_to",
            lambda self, slots: None,
            "evicted keys masked",
        ),
        (
            "vlmprune.engine.kv.slots.Slots.present",
            lambda self: torch.ones_like(self.index[:, 0], dtype=torch.bool),
            "padded row",
        ),
        (
            "vlmprune.methods.KIVI.pack",
            lambda self, keys, values, pack=KIVI.pack: pack(self, keys, values.flip(3)),
            "kivi equals stock",
        ),
        (
            "vlmprune.methods.KIVI.attend_fused",
            lambda self, blocks, queries, *others: torch.zeros_like(queries),
            "kivi equals stock",
        ),
        (
            "vlmprune.engine.vision.attention.MergedAttention._bias",
            lambda self, like: torch.zeros_like(self.sizes).to(like)[:, None, None],
            "merging patches",
        ),
    ],
)
def test_check_catches_a_fault(target, fault, caught, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(target, fault)
    status, failed = check(save_checkpoint(tmp_path), capsys)
    assert status == 1
    assert any(caught in x["name"] and "Error" not in x["detail"] for x in failed), failed


def test_check_catches_a_vision_method_that_removes_the_wrong_tokens(tmp_path, capsys, monkeypatch):
    by_token = tiled.by_token
    monkeypatch.setattr(tiled, "by_token", lambda *given: [x.roll(1, 0) for x in by_token(*given)])
    _, failed = check(save_checkpoint(tmp_path, "idefics3"), capsys)
    assert [x["name"].split()[0] for x in failed if "Error" not in x["detail"]] == ["skipping", "dropping"]


def test_gemmas_own_cache_setting_runs_and_float16_is_not_chosen_for_it(tmp_path, capsys):
    settings = Path(save_checkpoint(tmp_path, "gemma3"), "generation_config.json")
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "cache_implementation": "hybrid"}))
    assert check(str(tmp_path), capsys) == (0, [])
    checkpoint = Checkpoint.open(str(tmp_path))
    assert [checkpoint.dtype_for(x, torch.device("mps")) for x in ("auto", "float16")] == [
        torch.float32,
        torch.float16,
    ]
