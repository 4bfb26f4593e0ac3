"""`--audit`, the flags of a line, and the review page."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.documents import drawing, write_pdf
from support.tiny import save_checkpoint

from vlmprune.apps.cli import main
from vlmprune.measure.changes import numbers_differ

HOSTILE = '</pre><script>document.title = "run"</script><img src="x" onerror="document.title = 1">'


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_checkpoint("model")
    Path("in").mkdir()
    for number in range(1, 9):
        drawing(number).save(f"in/{number}.png")

    def run(*words, out="out.jsonl", prompt="w1"):
        flags = ["--each", "--model", "model", "--prompt", prompt, "--max-new-tokens", "4", "--out", out]
        assert main(["run", *flags, *words]) == 0
        return [json.loads(line) for line in Path(out).read_text().splitlines()]

    return run


@pytest.mark.parametrize("plan", [["fastv", "--keep", "0.75"], ["h2o", "--budget", "12"]])
def test_an_audit_gives_the_unpruned_answer_and_leaves_the_plans(run, capsys, plan):
    plain, stock = run("in", "--method", *plan, out="a.jsonl"), run("in", "--method", "none", out="b.jsonl")
    capsys.readouterr()
    lines = run("in", "--method", *plan, "--audit", "1", "--json")
    pairs = [(a["answer"], b["answer"]) for a, b in zip(plain, stock, strict=True)]
    assert [x.pop("audit") for x in lines] == [{"same": a == b, "answer": b} for a, b in pairs]
    assert lines == plain
    printed, said = capsys.readouterr()
    summary, changed = json.loads(printed)["audit"], sum(a != b for a, b in pairs)
    assert (summary["audited"], summary["changed"]) == (8, changed) and changed > 0
    assert summary["numbers_changed"] == sum(numbers_differ(*pair) for pair in pairs)
    assert "95% interval" in said and "vlmprune check" in said


def test_a_resumed_run_audits_the_same_answers_and_counts_the_earlier_ones(run, capsys):
    flags = "--method", "fastv", "--audit", "50%"
    chosen = {x["file"] for x in run("in", *flags, out="a.jsonl") if "audit" in x}
    run("in/7.png", "in/2.png", "in/3.png", *flags, "--batch-size", "1")
    capsys.readouterr()
    assert {x["file"] for x in run("in", *flags) if "audit" in x} == chosen and 0 < len(chosen) < 8
    assert f"Of {len(chosen)} audited" in capsys.readouterr().err
    run("in", "--method", "fastv", "--audit", "1")
    assert f"{8 - len(chosen)} answers that were chosen for the audit were not" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*its audit failed")
def test_an_audit_that_runs_out_of_memory_leaves_the_answer(run, monkeypatch):
    def fail(*_):
        raise MemoryError

    [plain] = run("in/1.png", "--method", "fastv", out="a.jsonl")
    monkeypatch.setattr("vlmprune.apps.batch.generation.Generator._unpruned_answer", fail)
    [line] = run("in/1.png", "--method", "fastv", "--audit", "1")
    assert line == plain | {"warnings": ["its audit failed: MemoryError"]}


@pytest.mark.parametrize("share", ["5", "-0.1", "nan", "some"])
def test_a_bad_share_is_refused(share, capsys):
    assert main(["run", "a.png", "--each", f"--audit={share}"]) == 2
    assert "from 0 to 1" in capsys.readouterr().err


def test_lines_are_flagged_blank_and_unmatched(run):
    Image.new("RGB", (80, 80), "white").save("empty.png")
    sentence = "Floats drifted east on every ebb and came back by nightfall"
    write_pdf(Path("a.pdf"), [f"BT /F 9 Tf 10 70 Td ({sentence}) Tj ET"])
    empty, page, photo = run("empty.png", "a.pdf", "in/1.png", prompt="Transcribe this page.")
    assert [x["flags"][1:] for x in (empty, page, photo)] == [["blank"], ["unmatched"], []]
    assert page["unmatched"]["omitted"] == [sentence]
    assert run("a.pdf", prompt="Which way did they drift?", out="b.jsonl")[0]["flags"] == ["truncated"]


def test_the_review_page_never_replaces_another_file(run, capsys):
    run("in/1.png")
    assert main(["report", "out.jsonl"]) == main(["report", "out.jsonl"]) == 0
    Path("out.html").write_text("mine")
    for words in (["out.jsonl"], ["out.jsonl", "--out", "a.pdf"], ["absent.jsonl"]):
        assert main(["report", *words]) == 2
    assert Path("out.html").read_text() == "mine"


@pytest.mark.slow
def test_the_review_page_in_a_browser(run):
    from playwright.sync_api import sync_playwright

    shutil.copy("in/4.png", "in/<b>&.png")
    lines = run("in/1.png", "in/2.png", "in/3.png", "in/<b>&.png")
    lines[0] |= {"flags": [], "answer": HOSTILE}
    lines[1] |= {
        "flags": ["unmatched"],
        "answer": "a made up b",
        "unmatched": {"added": ["made up"], "omitted": [HOSTILE]},
    }
    lines[2] |= {"flags": [], "answer": "It is 0.925", "audit": {"same": False, "answer": "It is 0.923"}}
    del lines[3]["flags"]  # as version 0.1.0 wrote it
    Path("out.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
    assert main(["report", "out.jsonl"]) == 0
    shutil.rmtree("in")
    with sync_playwright() as playwright:
        program = next(
            filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
        )
        browser = playwright.chromium.launch(
            executable_path=program, args=["--disable-background-networking"]
        )
        page = browser.new_page(viewport={"width": 1200, "height": 800})
        page.goto(Path("out.html").resolve().as_uri())
        assert page.locator("h2").all_inner_texts() == [
            "in/3.png, page 1 number changed",
            "in/2.png, page 1 unmatched",
            "in/<b>&.png, page 1 truncated",
            "in/1.png, page 1",
        ]
        assert page.locator(".answer mark").all_inner_texts() == ["925", "made up"]
        assert page.locator("main del").all_inner_texts() == ["923", HOSTILE]
        assert (page.locator(".answer").last.inner_text(), page.title()) == (HOSTILE, "out.jsonl")
        assert page.evaluate("[...document.images].map(x => x.naturalWidth)") == [90] * 4
        image, answer = (page.locator(x).first.bounding_box() for x in ("img", ".answer"))
        assert image["x"] + image["width"] < answer["x"]
        page.set_viewport_size({"width": 360, "height": 700})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
