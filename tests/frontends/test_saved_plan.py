"""A plan travels with the weights."""

import copy
import gc
import json
import weakref
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from support.processors import tiny_processor
from support.tiny import tiny_model
from transformers import AutoModelForImageTextToText

from vlmprune import TokenMethod, VLMPruneError, VLMPruneWarning, prune, pruned, unprune
from vlmprune.apps.cli import main
from vlmprune.engine.hf.attach import current_plan
from vlmprune.methods import METHODS


def saved(folder):
    return yaml.safe_load(Path(folder, "vlmprune.yaml").read_text())


@pytest.fixture(scope="module")
def shipped(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")
    prune(tiny_model(), "grid", keep=0.25).save_pretrained(folder)
    tiny_processor().save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("method", "options"),
    [
        *((name, {}) for name in METHODS),
        ("fastv", {"r": "75%", "k": 2}),
        ("tome+fastv+window", {"keep": 5, "window.positions": "compact"}),
        ("lookm", {"merge": "none", "budget": 1.0}),
    ],
)
def test_a_saved_plan_is_the_plan_and_the_files_are_otherwise_stocks(tmp_path, method, options):
    model = prune(tiny_model("idefics3"), method, **options)
    model.save_pretrained(tmp_path / "pruned")
    assert (
        current_plan(prune(tiny_model("idefics3"), config=tmp_path / "pruned"))[0] == current_plan(model)[0]
    )
    assert saved(tmp_path / "pruned")["version"] == 1
    unprune(model).save_pretrained(tmp_path / "stock")
    files = [{x.name: x.read_bytes() for x in (tmp_path / name).iterdir()} for name in ("pruned", "stock")]
    assert files[0].pop("vlmprune.yaml") and files[0] == files[1]


def test_the_weights_load_as_stock(shipped):
    model = AutoModelForImageTextToText.from_pretrained(shipped)
    assert current_plan(model) is None
    assert all(torch.equal(a, b) for a, b in zip(model.parameters(), tiny_model().parameters(), strict=True))


def test_a_copy_a_block_and_a_lesser_process_each_save_their_own(tmp_path):
    model = prune(tiny_model(), "grid")
    prune(copy.deepcopy(model), "novel").save_pretrained(tmp_path / "copy")
    with pruned(model, "h2o"):
        model.save_pretrained(save_directory=str(tmp_path / "block"))
    model.save_pretrained(tmp_path / "own")
    assert [saved(tmp_path / x)["method"] for x in ("copy", "block", "own")] == ["novel", "h2o", "grid"]
    model.save_pretrained(tmp_path / "lesser", is_main_process=False)
    assert not (tmp_path / "lesser" / "vlmprune.yaml").exists()


def test_an_adapter_saves_the_plan_and_is_still_freed_at_once(tmp_path):
    adapter = prune(get_peft_model(tiny_model(), LoraConfig(target_modules=["q_proj"])), "grid")
    adapter.save_pretrained(tmp_path)
    assert saved(tmp_path)["method"] == "grid" and (tmp_path / "adapter_config.json").exists()
    gc.collect()  # PEFT's first call imports bitsandbytes, which can leave a traceback that holds its frames
    gc.disable()
    try:
        reference = weakref.ref(adapter)
        del adapter
        assert reference() is None
    finally:
        gc.enable()


def test_a_method_that_no_file_can_name_is_not_saved_in_silence(tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class Mine(TokenMethod):
        def score(self, tokens):
            return tokens.hidden.norm(dim=-1)

    with pytest.warns(VLMPruneWarning, match="without their plan.*Mine"):
        prune(tiny_model(), Mine()).save_pretrained(tmp_path)
    assert not (tmp_path / "vlmprune.yaml").exists() and (tmp_path / "config.json").exists()


def test_an_upload_holds_the_plan(tmp_path, monkeypatch):
    uploaded = []

    def upload(self, working_dir, repo_id, files_timestamps, **_):
        uploaded.extend(path.name for path in Path(working_dir).iterdir())

    monkeypatch.setattr("transformers.PreTrainedModel._upload_modified_files", upload)
    monkeypatch.setattr(
        huggingface_hub.HfApi, "create_repo", lambda *_, **__: SimpleNamespace(repo_id="me/mine")
    )
    card = huggingface_hub.ModelCard("")
    monkeypatch.setattr("transformers.modeling_utils.create_and_tag_model_card", lambda *_, **__: card)
    prune(tiny_model(), "grid").save_pretrained(tmp_path, push_to_hub=True)
    assert "vlmprune.yaml" in uploaded


def test_a_hub_id_gives_its_plan_and_a_missing_one_is_named(shipped, tmp_path, monkeypatch):
    def download(repo, name):
        if repo != "me/mine":
            raise huggingface_hub.errors.EntryNotFoundError("404")
        return str(Path(shipped, name))

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    assert current_plan(prune(tiny_model(), config="me/mine", k=1))[0].tokens.changed_options() == {
        "k": 1,
        "keep": 0.25,
    }
    for config, message in (("me/other", "nor a model on the Hub"), (tmp_path, "has no vlmprune.yaml")):
        with pytest.raises(VLMPruneError, match=message):
            prune(tiny_model(), config=config)


@pytest.mark.parametrize(
    ("flags", "kept", "says_so"),
    [([], 4, True), (["--keep", "0.75"], 12, True), (["--method", "fastv"], 8, False)],
)
def test_a_command_with_no_method_takes_it_and_says_so(shipped, capsys, flags, kept, says_so):
    assert main(["run", "--model", shipped, "--max-new-tokens", "2", "--json", *flags]) == 0
    out, err = capsys.readouterr()
    assert (json.loads(out)["report"]["image_tokens_out"], "the plan saved with" in err) == (kept, says_so)


@pytest.mark.slow
def test_bench_takes_it_too(shipped, capsys):
    assert main(["bench", "--model", shipped, "--rounds", "1", "--decode-rounds", "1", "--json"]) == 0
    out, err = capsys.readouterr()
    assert "grid(k=0, keep=0.25" in out and "lookm" not in out and "the plan saved with" in err
