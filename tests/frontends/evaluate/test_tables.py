"""A sweep's table and plot as a paper needs them, and the configs and task files that lead to them."""

import copy
import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from support.paths import ROOT
from support.plugins import EXAMPLES

from vlmprune import VLMPruneError
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.sweep import table
from vlmprune.apps.evaluate.sweep.controls import Controls
from vlmprune.apps.evaluate.sweep.plot import plot
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.evaluate.sweep.table import latex, markdown, notes_of, table_rows
from vlmprune.apps.evaluate.sweep.view import View, budget_of
from vlmprune.apps.evaluate.tasks.catalogue import Catalogue
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.methods import METHODS
from vlmprune.methods.cache.base import BUDGET_FLOOR

STORED = Path(__file__).with_name("stored")
HALF = ["salient keep=0.5", "fastv keep=0.5", "lookm budget=0.5", "random keep=0.5"]
QUARTER = [name.replace("0.5", "0.25") for name in HALF]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, checkpoints):
    """The output of a sweep with a plug-in, on short prompts whose images are one tile each."""
    root = tmp_path_factory.mktemp("paper")
    words = [f"w{i}" for i in range(0, 66, 3)]
    with (root / "mine.jsonl").open("w") as file:
        for i in range(4):
            Image.effect_mandelbrot((90, 60), (-2 + i / 3, -1, 1, 1), 9 + i).save(root / f"{i}.png")
            row = {"image": f"{i}.png", "question": f"w{i} " * 40, "answers": words, "metric": "contains"}
            print(json.dumps(row), file=file)
    (root / "my method.py").write_text(EXAMPLES["salient"])
    flags = "--methods salient,fastv,lookm,random --budgets 0.5,0.25 --fastv.k 1 --longest-edge 32"
    paths = {"tasks": "mine.jsonl", "plugin": "my method.py", "out": "out"}
    command = ["eval", "--model", checkpoints("idefics3"), "--max-new-tokens", "4", *flags.split()]
    try:
        assert main([*command, *(f"--{flag}={root / name}" for flag, name in paths.items())]) == 0
    finally:
        METHODS.pop("salient", None)
    return root / "out"


@pytest.fixture
def results(folder):
    return json.loads((folder / "results.json").read_text())


def arm(results, name):
    return next(x for x in results["arms"] if x["name"] == name)


def cells(results, **choices):
    header, *rows = table_rows(results, View(**choices))
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def set_scores(results, scores):
    for x in results["arms"]:
        x["scores"]["mine"]["value"] = x["kept"]["value"] = scores.get(x["name"], 0.1)


def test_each_result_has_one_row_in_its_budgets_group_with_its_own_controls(results, folder):
    controls = [x for x in results["arms"] if x["role"] == "control"]
    set_scores(results, {x["name"]: i / 100 for i, x in enumerate(controls)})
    rows = cells(results)
    assert list(rows) == ["unpruned", *HALF, *QUARTER]
    assert [row["Budget"] for row in rows.values()] == ["", *["0.5"] * 4, *["0.25"] * 4]
    assert latex(results).count(r"\midrule") == 3
    with (folder / "summary.csv").open(encoding="utf-8-sig") as file:
        matched = {row["arm"]: row["control_of"].split("; ") for row in csv.DictReader(file)}
    # The text alone fills more cache than lookm holds, so no dropping of image tokens can match it.
    assert arm(results, "no image")["cache_bytes"] > 1.25 * arm(results, HALF[2])["cache_bytes"]
    assert rows[HALF[2]]["Random"] == "-" and f"random control is left out for {HALF[2]}" in markdown(results)
    for name in (*HALF[:2], *QUARTER[:2]):
        (control,) = (x for x in arm(results, name)["lead_over_controls"] if x.startswith("random"))
        assert rows[name]["Random"].split()[0] == f"{arm(results, control)['kept']['value']:.0%}"
        assert name in matched[control]
    assert rows["random keep=0.5"]["Random"] == "-" and "random as" not in markdown(results)
    assert rows["unpruned"]["No image"] == f"{arm(results, 'no image')['kept']['value']:.0%}"


def test_the_best_of_each_budget_is_marked_and_so_is_a_tie(results):
    set_scores(results, {"unpruned": 0.9, HALF[1]: 0.8, QUARTER[0]: 0.4, QUARTER[2]: 0.4})
    marked = {name: row["mine"] for name, row in cells(results).items() if "[" in row["mine"]}
    assert marked == {HALF[1]: "[80.0]", QUARTER[0]: "[40.0]", QUARTER[2]: "[40.0]"}
    assert "| **80.0** | **80%" in markdown(results) and r"\textbf{80.0}" in latex(results)
    assert "**" not in markdown(results, View(rows=["fastv"]))  # a row that is alone has beaten nothing
    results["notes"].append(table.NOT_IN_KEPT.format("mine"))  # as for an error rate
    assert [cells(results)[name]["mine"] for name in HALF[:2]] == ["[10.0]", "80.0"]


@pytest.mark.parametrize(
    ("name", "plan", "more", "budget"),
    [
        ("kivi bits=3", "kivi(bits=3)", {"budget": 0.25}, "0.25"),
        ("fastv(r=0.75)", "fastv(k=3, keep=0.25, query=last)", {}, "0.25"),
        ("dart tokens=64", None, {}, "64 on average"),
        ("a+b", "a(keep=0.5) + b(budget=64)", {}, "0.5 + 64"),
        ("SparseVLM 192", "sparsevlm(keep=113)", {}, "192"),
        ("Ours 2026", "sparsevlm(keep=113)", {}, "113"),
        ("novel(keep=auto)", "novel(keep=auto, photo_keep=0.3)", {}, ""),
    ],
)
def test_a_rows_budget(name, plan, more, budget):
    row = {"name": name, "role": "method", "plan": plan, "image_tokens_layer_average": 192.3, **more}
    assert str(budget_of(row)) == budget


def test_a_resize_control_that_is_the_unpruned_model_is_left_out_with_a_note(results):
    resized = [x for x in results["arms"] if x["series"] == "resize"]
    assert (
        {x["image_tokens_layer_average"] for x in resized} == {16} == {results["samples"][0]["image_tokens"]}
    )
    assert any(
        lead["value"] < 0
        for x in results["arms"]
        for name, lead in x["lead_over_controls"].items()
        if name.startswith("resize")
    )
    assert not any("resize" in name for x in results["arms"] for name in x["loses_to"])
    note = f"The resize control is left out for {', '.join(HALF + QUARTER)}: it could not match the cost."
    assert note in notes_of(results) and "Resize" not in table_rows(results)[0]


@pytest.mark.parametrize(
    ("own", "control", "shown"),
    [
        (8, 8, "10%"),
        (8, 9.6, "10% at 60% of the image tokens"),
        (8, 4, "10% at 25% of the image tokens"),
        (4, 6, "-"),  # it is smaller than the unpruned model, but not small enough
        (15, 16, "-"),  # it is near in cost, but saves nothing
        (16, 16, "10%"),
    ],
)
def test_a_control_is_shown_only_near_or_below_its_methods_cost(results, own, control, shown):
    set_scores(results, {})
    method = arm(results, "fastv keep=0.5")
    (name,) = (x for x in method["lead_over_controls"] if x.startswith("resize"))
    method.update(image_tokens_layer_average=own, loses_to=[name])
    arm(results, name)["image_tokens_layer_average"] = control
    row = cells(results, columns=["resize", "loses_to"])["fastv keep=0.5"]
    assert (row["Resize"], row["Loses to"].rstrip("*")) == (shown, "" if shown == "-" else "resize")


def test_the_table_says_where_the_minimum_cache_size_applied(results):
    assert table.BUDGET_FLOOR == BUDGET_FLOOR
    held = {(x["prompt_tokens"], x["cache_entries"]) for x in results["samples"] if x["arm"] == QUARTER[2]}
    assert all(64 <= prompt < 128 and entries == BUDGET_FLOOR for prompt, entries in held)
    assert [name for name, row in cells(results).items() if "(minimum)" in row["Cache"]] == [QUARTER[2]]
    assert f"{QUARTER[2]} was raised to the minimum cache size of 32 entries on 4 of 4" in markdown(results)
    assert "Minimum marks a budget" in latex(results)
    arm(results, HALF[2])["cache_bytes"] = 0.9 * results["arms"][0]["cache_bytes"]
    assert f"{HALF[2]} holds 90% of the cache, for a budget of 50%" in markdown(results)


def test_the_plot_keeps_the_random_method_and_its_controls_apart_and_names_every_series(results):
    figure = plot(results)
    legend = [text.get_text() for text in figure.legends[0].get_texts()]
    assert legend == ["salient", "fastv", "lookm", "random", "unpruned", "random control", "no image control"]
    assert [axis.get_title() for axis in figure.axes] == ["Time", "Image tokens", "Memory"]
    lines = {line.get_label(): line for line in figure.axes[2].lines}
    for series, names in {"random": (QUARTER[3], HALF[3]), "lookm": (QUARTER[2], HALF[2])}.items():
        shares = [100 * arm(results, x)["cache_bytes"] / results["arms"][0]["cache_bytes"] for x in names]
        assert list(lines[series].get_xdata()) == pytest.approx(shares)
    assert (lines["random"].get_linestyle(), lines["random control"].get_linestyle()) == ("-", "None")


def test_report_chooses_rows_columns_and_panels(folder, results, tmp_path):
    flags = ["--rows", "lookm,fastv", "--columns", "cache,tasks", "flops", "--panels", "memory"]
    assert main(["report", str(folder), "--out", str(tmp_path), *flags]) == 0
    header, _, *rows = (x for x in (tmp_path / "table.md").read_text().splitlines() if x.startswith("|"))
    assert header == "|  | Cache | mine | FLOPs |"
    assert [x.split(" | ")[0][2:] for x in rows] == ["unpruned", HALF[2], HALF[1], QUARTER[2], QUARTER[1]]
    drawn = (tmp_path / "plot.svg").read_text()
    assert "Cache bytes" in drawn and "lookm" in drawn and "Time" not in drawn and "salient" not in drawn
    for word in ("0.25", "*=0.25"):
        assert list(cells(results, rows=[word])) == ["unpruned", *QUARTER]
    assert set(cells(results, rows=["*", "controls"])) == {x["name"] for x in results["arms"]}


@pytest.mark.parametrize(
    ("flag", "word", "meant"),
    [("--rows", "fastw", "fastv"), ("--columns", "kep", "kept"), ("--panels", "memry", "memory")],
)
def test_report_refuses_an_unknown_choice_and_writes_nothing(folder, tmp_path, capsys, flag, word, meant):
    assert main(["report", str(folder), "--out", str(tmp_path), flag, word]) == 2
    assert f"did you mean {meant!r}" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_published_scores_follow_their_row_and_column(results):
    results["config"]["published"] = [{"arm": HALF[1], "source": "A paper", "scores": {"mine": 61.9}}]
    rows = table_rows(results, View(rows=["fastv"], columns=["cache", "mine"]))
    assert rows[2][0] == HALF[1] and rows[3] == [f"  {table.PUBLISHED}", "", "61.9"]
    assert "A paper" in markdown(results) and "A paper" not in markdown(results, View(rows=["lookm"]))


def test_a_local_model_goes_by_its_folders_name(results, checkpoints):
    name = Path(checkpoints("idefics3")).name
    earlier = copy.deepcopy(results)
    del earlier["environment"]["model"]
    for stored in (results, earlier):
        assert f"\n{name} on mine" in markdown(stored)
        assert plot(stored).get_suptitle() == f"{name}, 4 items"
    earlier["config"]["model"] = "owner/name"
    assert "\nowner/name on mine" in markdown(earlier)


@pytest.mark.parametrize("release", ["226a43a", "89c0edd"])
def test_results_of_earlier_releases_get_the_same_table(release):
    stored = json.loads((STORED / release / "out/results.json").read_text())
    controls, rows = Controls(stored), cells(stored)
    assert [name for name in rows if controls.left_out(arm(stored, name))] == [
        "tome+mmtok+focus patches=0.7 keep=0.5 budget=0.2",
        "fastv keep=0.5",
        "scope keep=0.5",
    ]
    assert rows["ink blank=0.35"]["Resize"] != "-" and len(rows) == 5
    del stored["samples"]  # as in the output of --json
    assert list(cells(stored)) == list(rows)


def test_a_saved_config_names_its_plug_in_and_does_not_run_it(folder, results, monkeypatch, capsys):
    monkeypatch.chdir(folder.parent)
    assert results["config"]["plugin"] == ["../my method.py"]
    command = ["eval", "--config", "out/config.yaml", "--out", "out"]
    assert main(command) == 2
    assert "pass --plugin 'my method.py'" in capsys.readouterr().err and "salient" not in METHODS
    assert main([*command, "--plugin", "my method.py"]) == 0
    assert json.loads(Path("out/results.json").read_text()) == results


def test_a_config_takes_the_name_of_any_flag(questions, tmp_path):
    Path("sub").mkdir()
    Path("sub/suite.yaml").write_text(
        "tasks: [../mine.jsonl, {task: needle, max_new_tokens: 9}, ../0.png]\nprompt: w1\nmax_new_tokens: 3\n"
        "method: [fastv, random]\nk: [1, 2]\nfastv.query: all\nseeds: [4, 5]\nlongest-edge: 64\ndpi: 72\n"
        "pages: 1\nencoding: cp1251\nout: here\ncache_dir: ../shared\ndevice: cpu\njson: true\n"
    )
    sweep = Sweep.build("sub/suite.yaml", {}, "model")
    assert [(x.max_new_tokens, x.dpi, x.pages, x.encoding, x.files) for x in sweep.tasks] == [
        (3, 72, None, "cp1251", None),
        (9, None, None, None, None),
        (3, 72, "1", None, (str(tmp_path / "0.png"),)),
    ]
    assert (sweep.options, sweep.longest_edge) == ({"k": [1, 2], "fastv.query": "all", "seed": [4, 5]}, 64)
    places = {"out": str(tmp_path / "sub/here"), "cache_dir": str(tmp_path / "shared")}
    assert sweep.running == {**places, "device": "cpu", "json": True}
    Path("saved.yaml").write_text(sweep.to_yaml(tmp_path))
    assert Sweep.build("saved.yaml", {}, "model").tasks == sweep.tasks
    assert {x.max_new_tokens for x in Sweep.build("sub/suite.yaml", {"max_new_tokens": 5}, "").tasks} == {5}
    assert Sweep.build("sub/suite.yaml", {"tasks": ["pope"]}, "").tasks == (
        TaskEntry("pope", max_new_tokens=3),
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_new_token: 3", "did you mean 'max_new_tokens'"),
        ("max_new_tokens: 0", "max_new_tokens must be"),
        ("dpi: 72", "dpi applies to none"),
        ("prompt: w1", "is asked of images"),
        ("k: 1\noptions: {k: 2}", "k is set twice"),
    ],
)
def test_a_bad_setting_in_a_config_is_named(tmp_path, line, message):
    (tmp_path / "suite.yaml").write_text(f"tasks: pope\n{line}\n")
    with pytest.raises(VLMPruneError, match=message):
        Sweep.build(tmp_path / "suite.yaml", {}, "model")


def copy_template(source, template="needle", more=""):
    Path("tasks").mkdir(exist_ok=True)
    text = (ROOT / f"eval/tasks/{template}.yaml").read_text()
    Path("tasks/own.yaml").write_text(text.replace(f"source: {template}", f"source: {source}") + more)


@pytest.mark.parametrize("template", ["needle", "dense_text", "scans"])
def test_a_copied_task_file_finds_its_source_from_its_own_folder(questions, template):
    def count():
        (task,) = Catalogue("tasks").load(TaskEntry(f"vlmprune_{template}"), None)
        return len(task.dataset["test"])

    copy_template("mine.jsonl", template)
    assert count() == 7  # from the working folder, as there is none beside the task
    shutil.copy("0.png", "tasks")
    Path("tasks/mine.jsonl").write_text(questions.read_text().splitlines()[0])
    assert count() == 1


@pytest.mark.slow
@pytest.mark.parametrize("fault", [None, "source", "class"])
def test_lmms_evals_command_runs_a_copied_task_and_fails_on_any_error(questions, checkpoints, fault):
    copy_template("gone.jsonl" if fault == "source" else "../mine.jsonl", more="max_new_tokens: 2\n")
    if fault == "class":  # lmms-eval raises this error itself, outside our code
        Path("tasks/own.yaml").write_text(Path("tasks/own.yaml").read_text().replace("LocalTask", "Gone"))
    command = f"-m lmms_eval --model vlmprune --model_args pretrained={checkpoints('llava')},method=grid"
    command += " --tasks vlmprune_needle --include_path tasks --limit 2"
    done = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True, timeout=600)
    expected = {None: "contains", "source": "gone.jsonl", "class": "Gone"}[fault]
    assert (done.returncode != 0) == bool(fault) and expected in done.stdout + done.stderr
