"""Users' files, generated tasks, and lmms-eval's own."""

from contextlib import nullcontext
from pathlib import Path

import datasets
import pytest
from PIL import Image
from support.paths import ROOT

from vlmprune import VLMPruneError, VLMPruneWarning
from vlmprune.apps.evaluate.sweep.arms import list_arms
from vlmprune.apps.evaluate.sweep.run import _load_tasks
from vlmprune.apps.evaluate.sweep.scoring import Answered, score_arm
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.evaluate.tasks.catalogue import Catalogue
from vlmprune.apps.evaluate.tasks.entry import TaskEntry
from vlmprune.apps.evaluate.tasks.generated import GENERATORS
from vlmprune.apps.evaluate.tasks.metrics import METRICS, cider
from vlmprune.apps.evaluate.tasks.rows import read_rows

EVAL = ROOT / "eval"


@pytest.fixture
def read(tmp_path):
    (tmp_path / "img").mkdir()
    for name in ("a.png", "é b.png"):
        Image.new("RGB", (8, 8)).save(tmp_path / "img" / name)

    def read(name, text, encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return [
            ([Path(x).name for x in row.images], row.question, row.answers)
            for row in read_rows(tmp_path / name)
        ]

    return read


EXPECTED = [(["a.png"], "Red, or blue?", ["1.50"]), (["a.png", "é b.png"], "Café?", ["yes", "oui"])]
OBJECTS = [
    '{"image": "img/a.png", "question": "Red, or blue?", "answer": 1.50}',
    '{"images": ["img/a.png", "img/é b.png"], "Question": "Café?", "answers": ["yes", "oui"], "other": {}}',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", "\n\n".join(OBJECTS)),
        ("a.json", f"[\n{OBJECTS[0]},\n{OBJECTS[1]}\n]\n"),
        (
            "a.csv",
            'images,question,answers\nimg/a.png,"Red, or blue?",1.50\nimg/a.png|img/é b.png,Café?,yes|oui\n',
        ),
        (
            "a.CSV",
            "sep=;\nMy set;;\n;;\n Image 1;Image 2;QUESTION ;Answer 1;Answer 2;\n"
            "img\\a.png;;Red, or blue?;1.50;;\n;;;;;\nimg/a.png;img/é b.png; Café? ;yes;oui;",
        ),
        (
            "a.tsv",
            "\timage\tquestion\tanswer\n0\timg/a.png\tRed, or blue?\t1.50\n"
            "1\t['img/a.png', 'img/é b.png']\tCafé?\t['yes', 'oui']\n",
        ),
    ],
    ids=["jsonl", "json", "csv", "spreadsheet", "pandas"],
)
def test_files_as_people_save_them(read, name, text, newline, encoding):
    with pytest.warns(VLMPruneWarning, match="windows-1252") if encoding == "cp1252" else nullcontext():
        assert read(name, text.replace("\n", newline), encoding) == EXPECTED


HEAD = 'image,question,answer,metric\nimg/a.png,"Two\nlines?",x,\n'


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", HEAD + "img/gone.png,Why?,x,", "line 4: image img/gone.png was not found"),
        ("a.csv", HEAD + "a.csv,Why?,x,", "line 4: .*not a PDF, or an image"),
        ("a.csv", HEAD + "https://example.com/a.png,Why?,x,", "line 4: images are not downloaded"),
        ("a.csv", HEAD + "img/a.png,,x,", "line 4: the question is empty"),
        ("a.csv", HEAD + "img/a.png,Why?,,", "line 4: there is no answer"),
        ("a.csv", HEAD + "img/a.png,Red, or blue?,x,exact", "line 4: there are more cells"),
        ("a.csv", HEAD + 'img/a.png,"Why?,x,', "line 4: not valid CSV"),
        ("a.csv", HEAD + "img/a.png,Why?,x,relaxd", "line 4: .*did you mean 'relaxed'"),
        ("a.csv", HEAD + 'img/a.png,Why?,"3,5",relaxed', "line 4: .*ambiguous"),
        ("a.csv", HEAD + "img/a.png,Why?,x,vqa", "line 4: the vqa metric needs"),
        ("a.csv", HEAD + "img/a.png,Why?,x,yes_no", "line 4: .*yes or no"),
        ("a.csv", HEAD + "img/a.png,Why?,x,caption", "line 4: captions"),
        ("a.csv", "img/a.png,Why?,x", "no header row"),
        ("a.csv", "foto,question,answer\nimg/a.png,Why?,x", "line 2: there is no image among foto"),
        ("a.jsonl", OBJECTS[0] + "\n\n" + OBJECTS[1][:-9], "line 3: not valid JSON"),
        ("a.jsonl", OBJECTS[0] + '\n"text"', "line 2: expected a JSON object"),
        ("a.jsonl", "\n", "holds no rows"),
    ],
)
def test_a_bad_row_is_named_by_its_line(read, name, text, message):
    with pytest.raises(VLMPruneError, match=f"{name}.*{message}"):
        read(name, text)


@pytest.mark.parametrize(
    ("metric", "prediction", "answers", "score"),
    [
        ("exact", "Red.", ["blue", "red"], 1),
        ("exact", "15", ["1.5"], 0),
        ("relaxed", "104.", ["100"], 1),
        ("relaxed", "106", ["100"], 0),
        ("vqa", "Two", ["2"] * 2 + ["3"] * 8, 0.6),
        ("anls", "hallo", ["hello"], 0.8),
        ("yes_no", "No, it is not.", ["no"], 1),
        ("yes_no", "Nothing", ["no"], 0),
        ("contains", "It costs $12.", ["12"], 1),
        ("contains", "12.5 or 120 or 3.12", ["12"], 0),
    ],
)
def test_metrics(metric, prediction, answers, score):
    assert METRICS[metric].score(prediction, answers) == pytest.approx(score)


def test_cider_is_ten_for_copies_and_zero_for_nothing_shared():
    captions = ["A dog runs in the park.", "Two plates of hot food!", "Some snow on tall mountains"]
    assert cider([METRICS["caption"].score(x.upper(), [x]) for x in captions]) == pytest.approx(10)
    assert cider([METRICS["caption"].score("zebra", [x]) for x in captions]) == 0


@pytest.mark.parametrize("name", GENERATORS)
def test_generated_items_follow_their_seed(name):
    def item(seed, number):
        made = GENERATORS[name](seed, number)
        return made.question, made.answer, [image.tobytes() for image in made.draw()]

    assert item(0, 3) == item(0, 3)
    assert len({str(item(seed, number)) for seed in (0, 1) for number in (0, 1)}) == 4
    (task,) = Catalogue(str(EVAL / "tasks")).load(TaskEntry(f"vlmprune_{name}"), None)
    assert task.eval_docs[3]["answers"] == [item(0, 3)[1]]


def test_the_needle_is_in_the_text_of_odd_items_only():
    items = [GENERATORS["needle"](0, number) for number in range(4)]
    assert [item.answer in item.question for item in items] == [False, True, False, True]


@pytest.fixture(scope="module")
def catalogue():
    return Catalogue()


@pytest.mark.parametrize("suite", sorted(EVAL.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_task_and_metric_in_a_suite_resolves(suite, catalogue, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "unused")
    monkeypatch.setenv("OPENAI_API_KEY", "unused")
    monkeypatch.setattr("shutil.which", lambda name: name)
    sweep = Sweep.build(suite, {}, "model")
    for entry in sweep.tasks:
        catalogue.check(entry)
        assert entry.task in (*GENERATORS, "milebench") or list(catalogue.configs(entry.task)) == [entry.task]
    assert {arm.role for arm in list_arms(sweep)} == {"unpruned", "method", "control"}


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ("pope", "hf auth login"),
        ("nocaps_val", "Java"),
        ("mmvet", "OPENAI_API_KEY"),
        ("mmbench_en_dev", "OPENAI_API_KEY"),
        ("chartqq", "did you mean 'chartqa'"),
        ("mmmu_val:mmu_acc", "did you mean 'mmmu_acc'"),
    ],
)
def test_what_a_task_lacks_is_found_before_anything_runs(catalogue, monkeypatch, task, message):
    monkeypatch.setattr("vlmprune.apps.evaluate.tasks.preflight.get_token", lambda: "mmmu" in task or None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    with pytest.raises(VLMPruneError, match=message):
        catalogue.check(TaskEntry.parse(task))


def test_stock_tasks_score_local_rows_in_their_own_schema(tmp_path, monkeypatch, catalogue):
    monkeypatch.setattr("vlmprune.apps.evaluate.sweep.run.Catalogue", lambda *_: catalogue)
    yes_no = ["Yes", "No", "Yes", "No"]
    cases = {
        "chartqa": (
            {"type": ["human_test"] * 4, "answer": ["100", "7", "Peru", "5"]},
            ["103", "9", "peru", "5"],
            0.75,
        ),
        "pope": ({"question_id": list("0123"), "answer": ["yes", "no"] * 2}, ["Yes", "yes", "no", "no"], 0.5),
        "textvqa_val": (
            {"question_id": [0, 1, 2, 3], "answers": [["ab"] * 10] * 4},
            ["AB", "b", "c", "d"],
            0.25,
        ),
        # Per image: 100 times the share right, and 100 more if both are.
        "mme": (
            {"question_id": list("aabb"), "category": ["color"] * 4, "answer": yes_no},
            ["Yes", "No", "No", "No"],
            125,
        ),
    }
    for name, (columns, _, _) in cases.items():
        rows = {"image": [Image.new("RGB", (8, 8))] * 4, "question": ["Why?"] * 4, **columns}
        datasets.Dataset.from_dict(rows).to_parquet(tmp_path / f"{name}.parquet")
    entries = [{"task": name, "data": tmp_path / f"{name}.parquet"} for name in cases]
    for loaded in _load_tasks(Sweep.build(None, {"tasks": entries}, "model")):
        _, responses, expected = cases[loaded.name]
        assert loaded.requests[0][0].args[0].startswith("Why?")
        answered = [Answered(i, str(i // 2), {"arm": [[text]]}, {}) for i, text in enumerate(responses)]
        score = score_arm(loaded, answered, list(loaded.task.eval_docs_no_media), "arm", str(tmp_path))
        assert score.value == pytest.approx(expected)
        assert len(score.left_out) == 2
