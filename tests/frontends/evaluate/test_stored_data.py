"""What earlier releases stored still opens whole. Each folder of `stored` was written by that release."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.tiny import tiny_model

from vlmprune import prune
from vlmprune.api import plan_of
from vlmprune.apps.batch.answerer import Answerer
from vlmprune.apps.batch.answers_file import AnswersFile
from vlmprune.apps.batch.pages import list_pages
from vlmprune.apps.cli import main
from vlmprune.measure import encoder_cache, measurer
from vlmprune.measure.keys import plan_text
from vlmprune.measure.measurer import MeasuredAnswers, Measurer

STORED = Path(__file__).with_name("stored")
SWEEP = ["eval", "--config", "out/config.yaml"]
PLAN = "tome+fastv(k=1, keep=0.25)+lookm"
every_release = pytest.mark.parametrize("release", ["226a43a", "89c0edd"], indirect=True)


def load(path):
    return json.loads(Path(path).read_text())


# A key holds the model's config and the processor's settings, as one version of transformers writes them.
same_transformers = pytest.mark.skipif(
    transformers.__version__ != load(STORED / "89c0edd/out/results.json")["environment"]["transformers"],
    reason="the stored keys were made with another version of transformers",
)


@pytest.fixture
def release(request, tmp_path, monkeypatch, checkpoints):
    """Works in a copy of the release's folder, beside the inputs and the model that it was made from."""
    for source in (STORED / "inputs", STORED / request.param):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    shutil.copytree(checkpoints("idefics3"), tmp_path / "model")
    monkeypatch.chdir(tmp_path)


def without(value, *names):
    if isinstance(value, dict):
        return {k: without(v, *names) for k, v in value.items() if not k.endswith(names)}
    return [without(x, *names) for x in value] if isinstance(value, list) else value


@every_release
def test_plans_results_answers_and_features_open(release):
    assert plan_text(plan_of(prune(tiny_model("idefics3"), config="plan.yaml"))) == PLAN
    assert main(["report", "out"]) == 0
    assert "tome+mmtok+focus" in Path("out/table.md").read_text()
    lines = Path("out/answers/process-0.jsonl").read_text().splitlines()
    assert len(MeasuredAnswers(Path("out/answers"), 0).by_key) == len(lines) > 0
    features = [encoder_cache._read(x, torch.device("cpu")) for x in Path("out/encoded").iterdir()]
    assert features and all(features)


@same_transformers
@every_release
def test_a_sweep_resumes_with_nothing_made_again(release, monkeypatch):
    released = load("out/results.json")
    monkeypatch.setattr(encoder_cache, "encode", None)
    with monkeypatch.context() as patches:
        patches.setattr(Measurer, "_run", None)
        assert main([*SWEEP, "--out", "out"]) == 0
        assert load("out/results.1.json") == released
        results = load("out/results.json")
        # The first release's intervals were too narrow on so few items, and it listed no differences.
        ignored = ("environment", "low", "high", "differences")
        assert without(results, *ignored) == without(released, *ignored)

        patches.setattr(measurer, "old_plan_key", lambda plan: None)  # the answers have been migrated
        assert main([*SWEEP, "--out", "out"]) == 0

    for out in ("new", "newer"):
        assert main([*SWEEP, "--out", out, "--cache-dir", "out/encoded"]) == 0
        again = load(f"{out}/results.json")
        for part in ("samples", "arms"):
            for new, old in zip(again[part], results[part], strict=True):
                assert without(new, "seconds", "cache_bytes") == without(old, "seconds", "cache_bytes")
                # The engine's bookkeeping is counted, and it is a little smaller than in those releases.
                assert 0.97 * old["cache_bytes"] <= new["cache_bytes"] <= old["cache_bytes"]
        monkeypatch.setattr(encoder_cache, "old_encoder_key", lambda plan: None)  # and so have the features


@pytest.mark.parametrize("release", ["89c0edd"], indirect=True)
def test_a_saved_plan_and_a_file_of_answers_open(release):
    assert plan_text(plan_of(prune(tiny_model("idefics3"), config="saved"))) == PLAN
    before = Path("answers.jsonl").read_bytes()
    pages = [dataclasses.replace(x, prompt="w1 w2") for x in list_pages(["0.png", "1.png"], None)]
    assert AnswersFile(Path("answers.jsonl")).resume(pages) == []
    assert Path("answers.jsonl").read_bytes() == before


@same_transformers
@pytest.mark.parametrize("release", ["89c0edd"], indirect=True)
def test_a_run_on_each_file_resumes_with_nothing_made_again(release, monkeypatch, capsys):
    monkeypatch.setattr(Answerer, "_generate", None)
    flags = ["--prompt", "w1 w2", "--max-new-tokens", "4", "--method", "fastv", "--k", "1"]
    assert (
        main(["run", "0.png", "1.png", "--model", "model", "--each", *flags, "--out", "answers.jsonl"]) == 0
    )
    assert "2 were answered before" in capsys.readouterr().err
