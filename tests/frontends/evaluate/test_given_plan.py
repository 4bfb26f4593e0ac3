"""`check`, `eval` and `tune` on a plan that the user brings, with files that have no labels."""

import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import pytest
from support.documents import drawing, write_pages
from support.processors import tiny_processor
from support.tiny import tiny_model

from vlmprune import VLMPruneError, open_pages, prune
from vlmprune.apps.cli import main
from vlmprune.apps.cli.differences import side_by_side
from vlmprune.evaluate import evaluate_model
from vlmprune.io.chat import Turn
from vlmprune.measure.agreement import agreement, worst_differences
from vlmprune.measure.responder import ModelResponder

ASKED = ["--prompt", "w1 w2", "--max-new-tokens", "6"]


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """Stock's answer and the plan's, for each of five pages."""
    monkeypatch.chdir(tmp_path)
    os.mkdir("in")
    drawing(1).save("in/a.png")
    write_pages("in/b.pdf", [drawing(n) for n in range(2, 6)], resolution=200)
    Path("plan.yaml").write_text("method: grid\nkeep: 0.25\n")
    chats = [
        (Turn("user", (page, "w1 w2")),) for name in ("a.png", "b.pdf") for page in open_pages(f"in/{name}")
    ]
    models = tiny_model(), prune(tiny_model(), "grid", keep=0.25)
    for saved in (models[1], tiny_processor()):
        saved.save_pretrained("shipped")
    stock, own = (ModelResponder(x, tiny_processor()).generate(chats, {"max_new_tokens": 6}) for x in models)
    assert stock != own
    return list(zip(stock, own, strict=True))


def results_of(command, model, plan, capsys):
    words = {
        "check": [model, "in"],
        "tune": ["in", "--model", model],
        "eval": ["--tasks", "in", "--model", model, "--controls", "none"],
    }
    status = main([command, *words[command], *ASKED, *plan, "--json"])
    out, err = capsys.readouterr()
    result = json.loads(out)
    return (
        status,
        result["answers"] if command == "check" else result["arms"][1] if command == "eval" else result,
        err,
    )


@pytest.mark.parametrize("command", ["check", "tune", "eval"])
def test_a_plan_from_a_file_from_flags_or_from_the_model_is_compared_with_stock(
    pairs, checkpoints, capsys, command
):
    stock = checkpoints("llava")
    ways = [
        (stock, ["--config", "plan.yaml"]),
        (stock, ["--method", "grid", "--keep", "25%"]),
        ("shipped", []),
    ]
    for model, plan in ways:
        status, result, err = results_of(command, model, plan, capsys)
        assert status == (command == "check")
        assert result["kept"]["value"] == pytest.approx(fmean(agreement(own, x) for x, own in pairs))
        assert 0 <= result["kept"]["low"] < result["kept"]["high"] <= 1
        shown = [(x["unpruned_answer"], x["answer"]) for x in result["differences"]]
        assert sorted(shown) == sorted(pair for pair in pairs if pair[0] != pair[1])
        assert agreement(*shown[0]) == min(agreement(*pair) for pair in pairs)
        assert ("the plan saved with" in err) == (not plan)
    assert Path("plan.yaml").read_text() == "method: grid\nkeep: 0.25\n"


def test_a_plan_that_changes_nothing_passes_but_five_pages_do_not_prove_it(pairs, capsys):
    assert main(["check", "shipped", "in", *ASKED, "--keep", "1.0"]) == 0
    said = capsys.readouterr().out
    assert "100% (44 to 100) agreement" in said and "too few" in said and "cut at 6 tokens" in said
    assert "77 more image(s)" in said and "keeps your answers" not in said
    assert "an answer on 0 of 5 images (0% to 52%)" in said and "not distinguishable from the noise" in said
    assert said.endswith("The plan is not shown to be safe.\n")
    tune = ["tune", "in", "--model", "shipped", *ASKED, "--out", "safe.yaml"]
    assert main([*tune, "--floor", "1%", "--json"]) == 0
    kept = json.loads(capsys.readouterr().out)["kept"]
    assert kept["low"] < 0.01 < kept["value"] and not Path("safe.yaml").exists()
    assert main([*tune, "--floor", f"{kept['low'] * 0.99:.8f}"]) == 0
    assert "unpruned" in capsys.readouterr().out and "keep: 0.25" in Path("safe.yaml").read_text()


def test_a_question_file_without_answers_reruns_from_its_config_and_a_plan_can_be_swept(pairs, capsys):
    Path("asked.csv").write_text("image,page,question\nin/b.pdf,2,w1 w2\nin/a.png,,w1 w2\n")
    flags = ["--config", "shipped", "--budgets", "0.25,1.0", "--controls", "none", "--max-new-tokens", "6"]
    assert (
        main(
            [
                "eval",
                "--model",
                "shipped",
                "--tasks",
                "asked.csv",
                "in/b.pdf",
                "--pages",
                "4",
                *ASKED[:2],
                *flags,
            ]
        )
        == 0
    )
    assert "The worst differences of grid keep=0.25" in capsys.readouterr().out
    results = json.loads(Path("vlmprune-eval/results.json").read_text())
    own = [x["answer"] for x in results["samples"] if x["arm"] == "grid keep=0.25"]
    assert own == [pairs[i][1] for i in (2, 0, 4)]
    assert main(["eval", "--config", "vlmprune-eval/config.yaml"]) == 0
    assert json.loads(Path("vlmprune-eval/results.json").read_text())["samples"] == results["samples"]
    with pytest.raises(VLMPruneError, match="no answers"):
        evaluate_model(tiny_model(), tiny_processor(), "asked.csv")


def test_long_answers_are_shown_where_they_differ_most(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    words = [f"w{i}" for i in range(900)]
    lossy = ["first", *words[1:500], "\x1b[2J", *words[540:]]
    pair = {
        "item": "a.pdf",
        "question": "Read it.",
        "unpruned_answer": " ".join(words),
        "answer": " ".join(lossy),
    }
    lines = list(side_by_side(worst_differences([pair, {**pair, "answer": pair["unpruned_answer"]}])))
    left, right = (" ".join(line.split(" | ")[side] for line in lines if " | " in line) for side in (0, 1))
    assert "w510" in left and "w510" not in right and "w540" in right and "\x1b" not in right
    assert len(lines) < 12 and max(map(len, lines)) <= 80


@pytest.mark.slow
def test_our_warnings_show_and_the_callers_filters_stay_whoever_imports_lmms_eval(questions):
    """In a fresh process, as it is the first import that silences them."""
    questions.write_text(json.dumps({"image": "0.png", "question": "w1 " * 2100, "answers": ["w2"]}))
    script = f"""
import sys, warnings
sys.path.insert(0, {str(Path(__file__).parents[2])!r})
from support.tiny import tiny_model, tiny_processor
from vlmprune.evaluate import evaluate_model
model, processor, task = tiny_model(), tiny_processor(), {{"task": "mine.jsonl", "max_new_tokens": 1}}
for _ in range(2):
    before = list(warnings.filters)
    evaluate_model(model, processor, [task])
    assert warnings.filters == before
    warnings.warn("the caller's own")
    warnings.filterwarnings("ignore")  # as if it had imported lmms-eval itself
"""
    said = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True).stderr
    assert (said.count("the model's limit is 2,048"), said.count("UserWarning: the caller's own")) == (2, 1)
    assert "1 answer(s) reached their task's max_new_tokens" in said
