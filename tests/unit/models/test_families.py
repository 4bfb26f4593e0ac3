"""The list of families, adding one, and `vlmprune check`."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from support.paths import ROOT
from support.processors import tiny_processor
from support.tiny import batch, prompt, save_checkpoint, tiny_model
from support.zoo import VARIANTS, ZOO, has_video_tokens

import vlmprune
from vlmprune import Family, VLMPruneError, VLMPruneWarning, last_report, prune, register_family
from vlmprune.cli import main
from vlmprune.io.chat import Turn, chat_inputs
from vlmprune.io.loading import Checkpoint
from vlmprune.models import FAMILIES

PAGE = (ROOT / "docs" / "models.md").read_text()


def test_the_support_table_is_what_the_suite_runs():
    rows = [
        [cell.strip() for cell in line.split("|")]
        for line in PAGE.splitlines()
        if re.match(r"\|.*`\w+For\w+`", line)
    ]
    listed = {name: row for row in rows for name in re.findall(r"`(\w+For\w+)`", row[2])}
    assert set(listed) == set(FAMILIES)
    tested = {f"{ZOO[x][0]}ForConditionalGeneration": x for x in VARIANTS}
    assert set(listed) - set(tested) == {"LlavaLlamaForCausalLM", "LlavaMistralForCausalLM"}
    for name, variant in tested.items():
        assert (listed[name][3] == "video tokens") == has_video_tokens(variant)
    run_for_real = re.findall(
        r'"(HuggingFaceTB/[^"]+)"', (ROOT / "tests" / "frontends" / "test_real_weights.py").read_text()
    )
    assert {name for row in rows for name in re.findall(r"real: `([^`]+)`", row[4])} == set(run_for_real)
    assert all(row[4].startswith(("real: `", "random")) for row in rows)


def test_the_family_in_the_docs_prunes_a_model_that_was_refused(monkeypatch):
    monkeypatch.setattr("vlmprune.models.FAMILIES", dict(FAMILIES))
    stock = tiny_model().config
    config = transformers.VipLlavaConfig(
        text_config=stock.text_config,
        vision_config=stock.vision_config,
        image_token_id=1,
        vision_feature_layers=[-2, -1],
    )
    model = transformers.VipLlavaForConditionalGeneration(config).eval()
    with pytest.raises(VLMPruneError, match="register_family"):
        prune(model, "grid")
    exec(re.search(r"```python\n(from vlmprune import Family.*?)```", PAGE, re.DOTALL)[1], {})
    prune(model, "grid", keep=4).generate(**batch(prompt("llava", 2, "image", "image", 2)), max_new_tokens=2)
    assert [image.kept_indices for image in last_report(model).rows[0].images] == [(0, 10)] * 2


def test_a_family_that_is_incomplete_is_refused():
    class Nameless(Family):
        def pictures(self, inputs):
            return []

    for family, message in [(Family, "`pictures` method"), (Nameless, "model_classes")]:
        with pytest.raises(VLMPruneError, match=message):
            register_family(family)


def test_too_old_a_transformers_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr("vlmprune.requirements.version", lambda name: "4.36.2")
    with pytest.raises(VLMPruneError, match=r"4\.36\.2 is too old.*--no-deps llava-torch"):
        _ = vlmprune.prune
    assert main(["run"]) == 2
    assert "pip install -U" in capsys.readouterr().err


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
            "vlmprune.engine.decoder.rope.RoPE.after_cut",
            lambda self, layer, tokens, hidden, inputs: {
                "position_embeddings": tuple(x[:, -hidden.shape[1] :] for x in inputs["position_embeddings"])
            },
            "dropped keys masked",
        ),
        ("vlmprune.methods.FastV.score", lambda self, tokens: -tokens.attention, "most attended"),
        ("vlmprune.engine.kv.evictor.Evictor.evict_one", lambda *_: None, "holds its budget"),
        (
            "vlmprune.engine.kv.layer.PrunedLayer.move_newest",
            lambda self, slot, frees: setattr(self, "has_free_slot", frees),
            "evicted keys masked",
        ),
        (
            "vlmprune.engine.kv.slots.Slots.present",
            lambda self: torch.ones_like(self.index[:, 0], dtype=torch.bool),
            "padded row",
        ),
    ],
)
def test_check_catches_a_fault(target, fault, caught, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(target, fault)
    status, failed = check(save_checkpoint(tmp_path), capsys)
    assert status == 1
    assert any(caught in x["name"] and "Error" not in x["detail"] for x in failed), failed


def test_gemmas_own_cache_setting_runs_and_float16_is_not_chosen_for_it(tmp_path, capsys):
    settings = Path(save_checkpoint(tmp_path, "gemma3"), "generation_config.json")
    settings.write_text(json.dumps({**json.loads(settings.read_text()), "cache_implementation": "hybrid"}))
    assert check(str(tmp_path), capsys) == (0, [])
    checkpoint = Checkpoint.open(str(tmp_path))
    assert [checkpoint.dtype_for(x, torch.device("mps")) for x in ("auto", "float16")] == [
        torch.float32,
        torch.float16,
    ]


def test_the_context_limit_follows_rope_scaling_and_only_warns_in_an_evaluation():
    config, processor = tiny_model().config, tiny_processor()
    config.text_config.max_position_embeddings, chats = 10, [(Turn("user", ("w1 " * 20,)),)]
    with pytest.raises(VLMPruneError, match="limit is 10"):
        chat_inputs(processor, config, chats)
    with pytest.warns(VLMPruneWarning, match="limit is 10"):
        chat_inputs(processor, config, chats, may_overrun=True)
    config.text_config.rope_parameters.update(rope_type="linear", factor=2.5)
    assert chat_inputs(processor, config, chats)["input_ids"].shape == (1, 22)
