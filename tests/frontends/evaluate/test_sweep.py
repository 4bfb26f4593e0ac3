"""`vlmprune eval`, on tiny checkpoints."""

import csv
import json
import shutil
import subprocess
import sys
import time
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save
from scipy import stats
from support.processors import tiny_processor
from support.tiny import tiny_model
from support.videos import write_video
from support.zoo import FAMILIES
from transformers import AutoProcessor

from vlmprune import last_report, prune
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.sweep.table import markdown
from vlmprune.evaluate import evaluate_model
from vlmprune.measure import encoder_cache
from vlmprune.measure.keys import model_fingerprint
from vlmprune.measure.measurer import Measurer
from vlmprune.measure.statistics import difference, estimate, jackknife, share_of
from vlmprune.models import family_of

FLAGS = ["--methods", "fastv,snapkv", "--budgets", "0.5", "--k", "1"]


@pytest.fixture
def arguments(questions, checkpoints):
    Path("suite.yaml").write_text("tasks: [{task: mine.jsonl, max_new_tokens: 4}]\n")
    return lambda variant="idefics3": ["eval", "--config", "suite.yaml", "--model", checkpoints(variant)]


@pytest.fixture
def sweep(arguments):
    def sweep(*flags, out="out", variant="idefics3"):
        assert main([*arguments(variant), "--out", out, *flags]) == 0
        return json.loads(Path(out, "results.json").read_text())

    return sweep


def column(results, arm, name):
    return [sample[name] for sample in results["samples"] if sample["arm"] == arm]


def csv_rows(path):
    return csv.DictReader(Path(path).read_text("utf-8-sig").splitlines(keepends=True))


def untimed(results):
    return [{k: v for k, v in x.items() if "seconds" not in k} for x in results["samples"] + results["arms"]]


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


@pytest.mark.parametrize(
    "variant", ["onevision", "video-llava", "qwen3-vl", "internvl", "gemma3", "smolvlm", "qwen3.5", "gemma4"]
)
@pytest.mark.slow
def test_other_families_answer_of_images_and_video_as_they_do_live(sweep, questions, checkpoints, variant):
    write_video(questions.parent / "clip.mp4", 9)
    rows = [json.loads(line) for line in questions.read_text().splitlines()][1:3]
    questions.write_text(json.dumps([*rows, {**rows[0], "image": ["clip.mp4", "0.png"]}]))
    results = sweep("--methods", "fastv", "--k", "1", "--frames", "2", variant=variant)
    model, tasks = prune(tiny_model(variant), "fastv", k=1), [{"task": questions, "max_new_tokens": 4}]
    processor = AutoProcessor.from_pretrained(checkpoints(variant))  # some families bring a tokenizer class
    live = evaluate_model(model, processor, tasks, frames=2)["samples"]["mine"]
    assert column(results, "fastv keep=0.5", "answer") == [x["filtered_resps"][0] for x in live]
    assert column(results, "unpruned", "image_tokens")[-1] == last_report(model).image_tokens_in
    if variant == "qwen3-vl":
        assert column(results, "resize as keep=0.5", "image_tokens")[0] == 15  # of 24, for an average of 15
    if variant == "smolvlm":  # one frame of the two
        assert column(results, "resize as keep=0.5", "image_tokens")[-1] < last_report(model).image_tokens_in


@pytest.mark.parametrize("variant", FAMILIES)
def test_answers_from_stored_features_are_those_of_the_live_model(sweep, questions, variant):
    results = sweep(*FLAGS, variant=variant)
    plans = {
        "unpruned": None,
        "fastv keep=0.5": {"method": "fastv", "k": 1},
        "snapkv budget=0.5": {"method": "snapkv", "budget": 0.5},
    }
    for arm, plan in plans.items():
        model = prune(tiny_model(variant), **plan) if plan else tiny_model(variant)
        live = evaluate_model(model, tiny_processor(variant), [{"task": questions, "max_new_tokens": 4}])
        assert column(results, arm, "answer") == [x["filtered_resps"][0] for x in live["samples"]["mine"]]
        (summary,) = (x for x in results["arms"] if x["name"] == arm)
        assert summary["scores"]["mine"]["value"] == pytest.approx(live["results"]["mine"]["contains,none"])
    changed = list(csv_rows("out/changed.csv"))
    assert len(changed) == sum(arm["answers_changed"] for arm in results["arms"]) > 0
    assert all(row["answer"] != row["unpruned_answer"] for row in changed)
    assert Image.open("out/plot.png").width > 1000
    assert ("no resize control" in Path("out/table.md").read_text()) == (variant == "llava")


def test_controls_cost_what_their_methods_measured(sweep):
    results = sweep(*FLAGS)
    tokens = "image_tokens_layer_average"
    assert column(results, "random as keep=0.5", tokens) == column(results, "fastv keep=0.5", tokens)
    assert column(results, "random as budget=0.5", "cache_entries") == column(
        results, "snapkv budget=0.5", "cache_entries"
    )
    assert column(results, "unpruned", tokens) == [112, 112, 224, 112, 0, 112, 112]
    assert column(results, "resize as keep=0.5", tokens) == [
        80,
        80,
        160,
        80,
        0,
        80,
        80,
    ]  # nearest to 70 an image
    assert set(column(results, "no image", tokens)) == {0}
    kept = {arm["name"]: arm["kept"]["value"] for arm in results["arms"]}
    methods = [arm for arm in results["arms"] if arm["role"] == "method"]
    for arm in methods:
        assert len(arm["lead_over_controls"]) == 3
        assert arm["loses_to"] == [
            name for name in arm["lead_over_controls"] if kept[name] > kept[arm["name"]]
        ]


def test_a_layer_average_is_solved_for_each_item(sweep):
    results = sweep("--methods", "fastv", "grid", "--k", "1", "--tokens", "64", "--controls", "none")
    for arm in ("fastv tokens=64", "grid tokens=64"):
        assert column(results, arm, "image_tokens_layer_average") == pytest.approx(
            [64] * 4 + [0, 64, 64], abs=0.5
        )
    assert "missed its target on 1 of 7" in " ".join(results["notes"])


@pytest.mark.slow
def test_each_image_is_encoded_once_and_its_time_still_counts(sweep, monkeypatch):
    encodings = count_calls(monkeypatch, encoder_cache, "encode")
    ticks = iter(range(0, 10**6, 100))
    monkeypatch.setattr("vlmprune.measure.features.clock", lambda device: next(ticks))
    flags = [*FLAGS, "--controls", "random", "--cache-dir", "shared"]
    sweep(*flags)
    assert len(encodings) == 4
    results = sweep(*flags, out="again")
    assert len(encodings) == 4
    assert [int(x) // 100 for x in column(results, "fastv keep=0.5", "seconds")] == [1, 1, 2, 1, 0, 1, 1]

    cut_short, zeroed, unchecked, _ = Path("shared").glob("*.safetensors")
    cut_short.write_bytes(cut_short.read_bytes()[:-9])
    zeroed.write_bytes(zeroed.read_bytes()[:-8] + bytes(8))
    with safe_open(unchecked, "pt") as file:  # as the first release wrote it, and then damaged
        metadata = {key: value for key, value in file.metadata().items() if key != "checksum"}
    unchecked.write_bytes(save(load_file(unchecked), metadata)[:-512] + bytes(512))
    assert untimed(sweep(*flags, out="mended")) == untimed(results)
    assert len(encodings) == 7
    sweep(*flags, "--longest-edge", "64", out="smaller")
    assert len(encodings) == 11


def test_other_weights_have_another_fingerprint():
    model = tiny_model()
    assert model_fingerprint(model) == model_fingerprint(tiny_model())
    model.model.multi_modal_projector.linear_1.bias += 1
    assert len({model_fingerprint(x) for x in (model, tiny_model(), tiny_model().to(torch.bfloat16))}) == 3


@pytest.mark.parametrize("size", [(90, 60), (60, 90), (200, 20), (50, 50), (97, 33)])
def test_the_resize_control_picks_the_nearest_size_that_the_processor_makes(size):
    def tokens(edge):
        inputs = tiny_processor("idefics3", size={"longest_edge": edge})(
            text="<image>", images=[Image.new("RGB", size)]
        )
        return inputs["input_ids"][0].count(1)

    model, made = tiny_model("idefics3"), {edge: tokens(edge) for edge in (32, 64, 96)}
    for edge, count in made.items():
        found = family_of(model)(model).longest_edge_for(tiny_processor("idefics3"), [size], count + 5)
        assert (found or 96) == edge


@pytest.mark.slow
def test_a_killed_sweep_resumes_with_nothing_lost_or_run_twice(sweep, arguments, monkeypatch):
    runs = count_calls(monkeypatch, Measurer, "_run")
    whole = sweep(*FLAGS, out="whole")
    total, journal = len(runs), Path("out/answers/process-0.jsonl")
    with subprocess.Popen([sys.executable, "-m", "vlmprune", *arguments(), *FLAGS, "--out", "out"]) as child:
        while child.poll() is None and not (journal.exists() and journal.read_text().count("\n") >= 5):
            time.sleep(0.01)
        child.kill()
    finished = journal.read_text().count("\n")
    assert 5 <= finished < total
    journal.write_text(journal.read_text() + '{"version": 1, "key": "cut o')

    runs.clear()
    assert main(["eval", "--config", "out/config.yaml", "--out", "out"]) == 0
    assert len(runs) == total - finished
    assert len([json.loads(line) for line in journal.open()]) == total
    assert untimed(json.loads(Path("out/results.json").read_text())) == untimed(whole)


def test_a_damaged_line_is_made_again_and_a_later_version_is_refused(sweep, arguments, monkeypatch, capsys):
    flags, path = ["--controls", "none", "--limit", "2"], Path("out/answers/process-0.jsonl")
    whole = sweep(*flags)
    path.write_text("damaged" + path.read_text())
    runs = count_calls(monkeypatch, Measurer, "_run")
    with warnings.catch_warnings(action="default"):
        assert untimed(sweep(*flags)) == untimed(whole)
    assert len(runs) == 1 and "line 1 is damaged" in capsys.readouterr().err
    path.write_text('{"version": 2}\n')
    assert main([*arguments(), *flags, "--out", "out"]) == 2
    assert "has version 2" in capsys.readouterr().err


def test_a_changed_algorithm_is_run_again_and_nothing_else(sweep, monkeypatch):
    flags = [*FLAGS, "--controls", "none"]
    sweep(*flags)
    runs = count_calls(monkeypatch, Measurer, "_run")
    monkeypatch.setattr("vlmprune.methods.SnapKV.revision", 2)
    sweep(*flags)
    assert [plan.cache.name for _, _, plan, _ in runs] == ["snapkv"] * 7


def test_a_changed_question_or_plan_is_run_again_and_nothing_else(sweep, questions, monkeypatch):
    flags = ["--controls", "none", "--budgets", "0.5"]
    sweep(*flags)
    runs = count_calls(monkeypatch, Measurer, "_run")
    Image.new("RGB", (90, 60), "red").save("3.png")
    sweep(*flags)
    assert len(runs) == 2
    sweep(*flags, "--query", "all")
    assert len(runs) == 2 + 7


@pytest.mark.slow
def test_two_processes_give_the_results_of_one(sweep, arguments):
    launcher = [
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    subprocess.run(
        [sys.executable, "-m", *launcher, "-m", "vlmprune", *arguments(), *FLAGS, "--out", "two"],
        check=True,
        timeout=600,
    )
    two = json.loads(Path("two/results.json").read_text())
    assert two["environment"]["processes"] == len(list(Path("two/answers").glob("*.jsonl"))) == 2
    assert untimed(two) == untimed(sweep(*FLAGS))


def test_users_text_stays_text(sweep, questions):
    questions.write_text(json.dumps({"image": "0.png", "question": '=HYPERLINK("x")', "answer": "-5"}))
    Path("suite.yaml").write_text("tasks: [{task: mine.jsonl, name: '@<b>|$x^$', max_new_tokens: 2}]\n")
    results = sweep("--methods", "none")
    row = next(csv_rows("out/samples.csv"))
    assert row["question"].startswith("'=HYPERLINK")
    assert row["task"].startswith("'@")
    assert r"@\<b\>\|" in markdown(results)
    assert results["arms"][0]["kept"]["value"] is None
    assert "left out of the kept column" in results["notes"][0]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--tasks", "gone.csv"], "gone.csv"),
        (["--tasks", "mine.jsonl:exakt"], "did you mean 'exact'"),
        (["--tasks", "mine.jsonl,mine.jsonl"], "two tasks are called mine"),
        (["--methods", "fastv", "--merge", "none"], "belongs to lookm"),
        (["--methods", "snapkv", "--tokens", "64"], "token methods only"),
        (["--methods", "fastv", "--keep", "0.5", "--budgets", "0.25"], "budgets would have no effect"),
        (["--budgets", "1"], "ambiguous"),
        (["--budgets", "0.5,50%"], "twice"),
        (["--controls", "blur"], "random, resize, no_image"),
        (["--k", "7"], "out of range"),
        (["--out", "0.png"], "cannot use"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(arguments, flags, message, capsys, monkeypatch):
    monkeypatch.setattr("vlmprune.io.loading.Checkpoint.load", None)
    assert main([*arguments(), *flags]) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


def test_someone_elses_files_are_not_overwritten(arguments, capsys):
    Path("table.md").write_text("mine")
    assert main([*arguments(), "--out", "."]) == 2
    assert Path("table.md").read_text() == "mine"


def jackknifed(values):
    return jackknife(values, range(len(values)), np.mean)


def test_the_interval_of_a_mean_difference_is_the_paired_t_interval():
    generator = np.random.default_rng(0)
    before = generator.random(40)
    after = before + generator.normal(-0.05, 0.1, 40)
    change = difference(jackknifed(after), jackknifed(before))
    interval = estimate([replace(change, images=0)])  # without the least margin for few images
    assert (interval["low"], interval["high"]) == pytest.approx(
        stats.ttest_rel(after, before).confidence_interval()
    )


@pytest.mark.parametrize("images", [3, 30, 300])
def test_a_sample_with_no_failure_gets_the_exact_binomial_bound(images):
    perfect = jackknifed(np.ones(images))
    low = estimate([share_of(perfect, perfect)])["low"]
    assert low == pytest.approx(stats.binomtest(images, images).proportion_ci().low)


def test_another_sweep_keeps_the_earlier_files_and_a_rerun_adds_none(sweep):
    flags = ["--controls", "none", "--limit", "2"]
    sweep(*flags)
    Path("out/config.yaml").write_text("# my notes\n" + Path("out/config.yaml").read_text())
    before = {path.name: path.read_bytes() for path in Path("out").glob("*.*")}
    for _ in range(2):
        results = sweep(*flags, "--methods", "grid")
    assert {path.name.replace(".1", ""): path.read_bytes() for path in Path("out").glob("*.1.*")} == before
    assert len(before) == 10 and not list(Path("out").glob("*.2.*"))
    assert results["notes"] == [
        "mine: 4 of 4 answers were cut at 4 tokens, 2 of them unpruned. See --max-new-tokens."
    ]


def test_the_interval_of_the_score_kept_covers_the_truth_95_times_in_100():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(400):
        shares = []
        for accuracy, survives in [(0.5, 0.6), (0.8, 0.9)]:
            right = generator.random(80) < accuracy
            shares.append(share_of(jackknifed(right & (generator.random(80) < survives)), jackknifed(right)))
        interval = estimate([replace(x, images=0) for x in shares])
        covered += interval["low"] <= 0.75 <= interval["high"]
    assert 0.92 <= covered / 400 <= 0.98


@pytest.mark.slow
def test_stored_features_give_plans_in_the_encoder_their_direct_answers(sweep, checkpoints):
    flags = [
        "--methods",
        "auto,tome+mmtok,scope,pyramiddrop",
        "--budgets",
        "0.6",
        "--controls",
        "resize,random",
    ]
    results, processor = sweep(*flags), tiny_processor("idefics3")
    task = [{"task": "mine.jsonl", "max_new_tokens": 4}]
    for arm, plan in {
        "auto effort=0.6": {"method": "auto", "effort": 0.6},
        "tome+mmtok patches=0.6 keep=0.6": {"method": "tome+mmtok", "patches": 0.6, "keep": 0.6},
        "scope keep=0.6": {"method": "scope", "keep": 0.6},
    }.items():
        (samples,) = evaluate_model(prune(tiny_model("idefics3"), **plan), processor, task)[
            "samples"
        ].values()
        assert column(results, arm, "answer") == [sample["filtered_resps"][0] for sample in samples]
    assert min(column(results, "auto effort=0.6", "encoder_share")) < 0.6
    shutil.rmtree("out/answers")
    Path("out/answers").mkdir()
    assert untimed(sweep(*flags)) == untimed(results)  # now from the files
