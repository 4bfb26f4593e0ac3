"""`vlmprune tune`. Times are made from the counted work, so that no test depends on the machine."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.documents import drawing

from vlmprune import Auto, Focus, prune
from vlmprune.api import plan_of
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.tasks.rows import Row
from vlmprune.apps.tune.items import by_image, calibration_split, read_items, sample, split
from vlmprune.apps.tune.requests import RequestSettings
from vlmprune.apps.tune.search import Search
from vlmprune.io.loading import Checkpoint
from vlmprune.measure.agreement import agreement
from vlmprune.measure.calibration import calibrated
from vlmprune.measure.comparison import Outcome
from vlmprune.measure.measurer import Measurer, Treatment
from vlmprune.measure.responder import ModelResponder
from vlmprune.measure.runner import Runner
from vlmprune.plan.plan import make_plan


@pytest.fixture
def runs(monkeypatch):
    calls, run = [], Measurer._run

    def counted(*arguments):
        calls.append(cost := run(*arguments))
        encoder = cost.image_tokens * cost.encoder_share
        return replace(
            cost, encoder_seconds=encoder, prefill_seconds=cost.image_tokens_layer_average, decode_seconds=1
        )

    monkeypatch.setattr(Measurer, "_run", counted)
    return calls


@pytest.fixture
def tune(tmp_path, monkeypatch, checkpoints, runs, capsys):
    monkeypatch.chdir(tmp_path)
    for i in range(6):
        Image.effect_mandelbrot((90, 60), (-2 + i / 4, -1, 1, 1 - i / 6), 9 + i).convert("RGB").save(
            f"{i}.png"
        )
    Path("asked.csv").write_text("image,question\n" + "".join(f"{i}.png,w{i} w9\n" for i in range(6)))

    def tune(*flags, variant="idefics3", status=0):
        assert main(["tune", "--model", checkpoints(variant), "--max-new-tokens", "8", *flags]) == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in flags else printed.out

    return tune


def test_the_saved_plan_keeps_what_was_reported_and_a_rerun_resumes(tune, checkpoints, runs):
    flags = ["asked.csv", "--floor", "1%", "--methods", "tome,novel,focus", "--json"]
    result = tune(*flags, "--longest-edge", "32")
    assert (result["verdict"], result["quality"]) == ("plan", "agreement")
    assert result["plan"]["config"]["method"] == "tome+novel"
    assert any("Not tried: focus" in note for note in result["notes"])

    checkpoint = Checkpoint.open(checkpoints("idefics3"), 32)
    model = checkpoint.load(torch.device("cpu"), torch.float32)
    chats = [
        RequestSettings(False, 1).chat(row)
        for row in split(sample(read_items(["asked.csv"], None, None), 100, 0))[1]
    ]
    responder = ModelResponder(model, checkpoint.processor)
    stock = responder.generate(chats, {"max_new_tokens": 8})
    prune(model, config="plan.yaml")
    kept = sum(map(agreement, responder.generate(chats, {"max_new_tokens": 8}), stock)) / 4
    assert result["plan"]["held_out"]["kept"]["value"] == pytest.approx(kept)

    assert all(0 <= end <= 1 for x in result["tried"] for end in x["tuning"]["kept"].values())

    runs.clear()
    assert "--force" in tune(*flags, status=2)
    assert tune(*flags, "--longest-edge", "32", "--force") == result
    assert runs == []


def test_focus_is_measured_on_some_images_tested_on_the_others_and_saved(tune, checkpoints):
    result = tune("asked.csv", "--method", "focus", "--calibrate", "--floor", "1%", "--json")
    assert result["items"] == 3 and "measured on 3 image(s)" in result["notes"][-1]
    assert len(result["plan"]["name"]) < 100

    checkpoint = Checkpoint.open(checkpoints("idefics3"), None)
    model = checkpoint.load(torch.device("cpu"), torch.float32)
    rows, _ = calibration_split(sample(read_items(["asked.csv"], None, None), 100, 0))
    prompts = [
        ModelResponder(model, checkpoint.processor).inputs([RequestSettings(False, 1).chat(x)]) for x in rows
    ]
    expected = calibrated(Focus(), Runner(model), prompts)
    assert plan_of(prune(model, config="plan.yaml")).cache == expected


def test_a_search_measures_focus_too(tune, monkeypatch):
    monkeypatch.setattr("vlmprune.apps.tune.run.LEAST_STAGE_SHARE", 0)
    result = tune("asked.csv", "--floor", "1%", "--methods", "focus", "--json")
    configs = [x["config"] for x in result["tried"] if x["config"]]
    assert [x["budget"] for x in configs] == [0.5, 0.2, 0.1]
    assert all(x["head_weights"].count(";") == 3 for x in configs)


def test_calibration_says_what_it_lacks(tune):
    assert "add --method focus" in tune("asked.csv", "--method", "snapkv", "--calibrate", status=2)
    assert "add --method focus" in tune("asked.csv", "--calibrate", status=2)
    assert "2 or more" in tune("0.png", "--prompt", "w1", "--method", "focus", "--calibrate", status=2)


@pytest.mark.parametrize("variant", ["idefics3", "qwen2-vl"])
def test_resizing_can_win(tune, variant):
    words = "|".join(f"w{i}" for i in range(66))
    Path("right.csv").write_text(
        "image,question,answers\n" + "".join(f"{i}.png,w1,{words}\n" for i in range(4))
    )
    flags = ["right.csv", "--metric", "contains", "--methods", "grid"]
    said = tune(*flags, variant=variant)
    assert "Nothing is shown to be safe" in said and "2 image(s) are too few" in said
    assert not Path("plan.yaml").exists()
    said = tune(*flags, "--floor", "10%", variant=variant)
    assert "Resizing is better" in said and "of the unpruned score" in said and "too few" not in said


def test_nothing_may_be_safe_and_then_nothing_is_written(tune):
    said = tune(
        *(f"{i}.png" for i in range(6)),
        "--prompt",
        "w3",
        "--floor",
        "1.0",
        "--methods",
        "grid",
        variant="llava",
    )
    assert "Nothing is shown to be safe" in said and "grid keep=0.75" in said and "The noise floor" in said
    assert not Path("plan.yaml").exists()


@pytest.mark.parametrize(
    ("variant", "tried"),
    [
        ("llava", {"ink", "tome", "novel", "divprune", "fastv"}),
        ("qwen3-vl", {"ink", "novel", "divprune", "fastv"}),
    ],
)
def test_by_default_it_tries_what_fits_the_model(tune, variant, tried):
    result = tune("asked.csv", "--limit", "4", "--max-new-tokens", "2", "--json", variant=variant)
    assert {x["config"]["method"] for x in result["tried"] if x["config"] and "+" not in x["name"]} == tried


def test_a_label_names_every_option_that_was_changed():
    assert str(Treatment(make_plan(Auto(effort=0.75).as_ink(), None, {}))) == "ink photo_tiles=0.5 blank=0.65"


def test_labels_that_are_partial_or_never_met(tune):
    rows = "image,question,answer\n" + "".join(f"{i}.png,w1,cat\n" for i in range(5))
    Path("some.csv").write_text(rows + "5.png,w1,\n[],w2,dog\n")
    result = tune("some.csv", "--methods", "grid", "--floor", "1.0", "--json")
    assert result["quality"] == "agreement"
    notes = ["2 of 2 unpruned ans", "6 of 7 items were u", "1 of the items have"]
    assert [note[:19] for note in result["notes"]] == notes
    Path("wrong.csv").write_text(rows)
    assert "scores 0 on the tuning items" in tune("wrong.csv", "--force", status=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["0.png", "1.png"], "need a --prompt"),
        (["0.png", "1.png", "./0.png", "2.png", "--prompt", "w1"], "and has 3"),
        (["0.png", "1.png", "2.png", "gone.png", "--prompt", "w1"], "gone.png"),
        ([".", "--prompt", "w1", "--pages", "0"], "pages count from 1"),
        (["asked.csv", "--methods", "grid", "--keep", "0.5"], "use --method alone"),
        (["asked.csv", "0.png"], "give it alone"),
        (["asked.csv", "--floor", "95"], "--floor"),
        (["asked.csv", "--out", "asked.csv"], "must name a .yaml"),
        (["asked.csv", "--out", "no/plan.yaml"], "missing or read-only"),
        (["asked.csv", "--cache-dir", "0.png"], "cannot use"),
        (["asked.csv", "--metric", "anls"], "needs one for every item"),
        (["asked.csv", "--methods", "auto"], "single methods"),
        (["asked.csv", "--methods", "inc"], "did you mean 'ink'"),
    ],
)
def test_bad_input(tune, runs, flags, message):
    assert message in tune(*flags, status=2)
    assert runs == []


def test_the_search_stops_at_a_fall_joins_stages_and_trusts_only_held_out_items():
    tuning = {
        "tome patches=0.8": (1.3, 1.0),
        "tome patches=0.6": (1.6, 0.96),
        "tome patches=0.4": (2.5, 0.9),
        "grid keep=0.8": (1.1, 0.99),
        "grid keep=0.6": (1.2, 0.5),
        "tome patches=0.6 + grid keep=0.8": (1.8, 0.95),
    }

    def chosen(*held_out):
        """Each held-out result is a speed-up and the low end of an interval."""
        names = ["tome patches=0.8", "tome patches=0.6", "tome patches=0.6 + grid keep=0.8"]

        def holding_out(treatments):
            assert list(map(str, treatments)) == names
            figures = dict(zip(names, held_out, strict=True))
            return lambda x: Outcome(figures[str(x)][0], {"value": 1.0, "low": figures[str(x)][1]})

        search = Search(lambda x: Outcome(tuning[str(x)][0], {"value": tuning[str(x)][1]}), holding_out, 0.95)
        plan, _ = search.best(ladders, [])
        assert [str(x.treatment) for x in search.tried] == list(tuning)
        return plan and names.index(str(plan.treatment))

    sizes = (0.8, 0.6, 0.4, 0.2)
    ladders = [
        [make_plan(x, None, {size: n}) for n in sizes] for x, size in [("tome", "patches"), ("grid", "keep")]
    ]
    assert chosen((1.3, 0.96), (1.5, 0.95), (1.8, 0.95)) == 2
    assert chosen((1.3, 0.96), (1.5, 0.95), (1.8, 0.94)) == 1
    assert chosen((1.3, 0.96), (1.5, 0.95), (1.52, 0.95)) == 1  # so small a gain may be noise
    assert chosen((1.3, 0.94), (1.5, 0.99), (1.8, 0.99)) is None  # no plan gets a turn after a failure


def test_eight_images_certify_nothing_and_as_many_more_as_it_asks_for_do(tune):
    for i in range(100):
        drawing(i).save(f"many{i}.png")

    def tested(count):
        flags = ["--prompt", "w1", "--method", "grid", "--keep", "1.0", "--max-new-tokens", "1"]
        images = (f"many{i}.png" for i in range(count))
        return tune(*images, *flags, "--out", "plan.yaml", "--json", variant="llava")

    few = tested(8)
    assert (few["verdict"], few["answers_changed"], few["saved"]) == ("unsure", 0, None)
    assert tested(7 + few["more_images"])["more_images"] == 1 and not Path("plan.yaml").exists()
    assert tested(8 + few["more_images"])["verdict"] == "safe" and Path("plan.yaml").exists()


def test_each_plan_is_warmed_up_and_takes_turns_with_stock(tune, monkeypatch):
    calls, generate = [], Runner.generate

    def noted(self, inputs, plan=None, **settings):
        calls.append(("plan" if plan else "stock") + ("" if self.encoder_cache else " warm-up"))
        return generate(self, inputs, plan, **settings)

    monkeypatch.setattr(Runner, "generate", noted)
    tune("asked.csv", "--method", "grid", "--keep", "0.5")
    assert calls[:6] == ["stock warm-up", "stock", "plan warm-up", "plan", "plan", "stock"]
    assert sum("warm-up" in x for x in calls) == 2


def test_stored_times_are_not_compared_with_another_plan_or_other_code(tune, runs, monkeypatch):
    def answers_made(keep):
        runs.clear()
        tune("asked.csv", "--limit", "2", "--method", "grid", "--keep", keep)
        return len(runs)

    assert [answers_made(keep) for keep in ("0.5", "0.5", "0.25")] == [6, 0, 6]
    monkeypatch.setattr("vlmprune.apps.tune.requests._source_digest", lambda: "edited")
    assert answers_made("0.5") == 6


def test_a_metric_of_a_whole_set_gives_way_to_agreement(tune):
    Path("captions.csv").write_text("image,question,answer\n0.png,w1,w2 w3\n1.png,w1,w4 w5\n")
    result = tune("captions.csv", "--metric", "caption", "--method", "grid", "--keep", "0.5", "--json")
    assert result["quality"] == "agreement" and "no exact interval" in result["notes"][-1]


@given(
    st.lists(st.lists(st.sampled_from("abcdefghijkl"), min_size=1, max_size=2), max_size=12),
    st.integers(0, 9),
)
def test_no_image_is_on_both_sides(images, seed):
    rows = [Row(str(i), own, "?", [], "exact") for i, own in enumerate([*images, "w", "x", "y", "z"])]
    halves = split(sample(rows, 100, seed))
    assert sorted(row.id for half in halves for row in half) == sorted(row.id for row in rows)
    first, second = ({image for row in half for image in row.images} for half in halves)
    assert not first & second
    assert min(len(by_image(half)) for half in halves) >= 2


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ("Yes.", "yes", 1),
        ("12.50", "12.80", 0),
        ("-3", "3", 0),
        ("a red cup", "a blue cup", 2 / 3),
        ("", "no", 0),
        ("+", "=", 0),
        ("<text><loc_1>a cup</text>", "<text><loc_2>a cup</text>", 1),
        ("<loc_1><loc_2>", "<loc_1><loc_3>", 1 / 2),
        ("<fcel>tea<nl>", "<text>tea</text>", 1 / 3),
        ("Total -$5", "Total $5", 1 / 2),
        ("(12.00) A+ .5", "12.00 A- 5", 0),
        ("कुल राशि", "काल रेशा", 0),
        ("one " + "a b c " * 3000, "a b c " * 2000, 12000 / 15001),
        ("一只黑猫", "一只白猫", 3 / 4),
    ],
    ids=lambda value: str(value)[:20],
)
def test_agreement(a, b, expected):
    assert agreement(a, b) == pytest.approx(expected)
