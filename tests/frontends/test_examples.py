"""Every snippet and command in the README and the guides runs, on a tiny model or on real weights."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from support.documents import drawing, write_pages
from support.pages import blocks, programs, run_page
from support.paths import ROOT
from support.plugins import EXAMPLES
from support.processors import tiny_processor
from support.spelling import save_spelling_checkpoint
from support.tiny import save_checkpoint
from transformers import GenerationConfig

from vlmprune import last_report
from vlmprune.api import plan_of
from vlmprune.apps.evaluate.tasks.generated import dense_text
from vlmprune.io.images import SAMPLE_IMAGE

SMOLVLM, GRANITE = "HuggingFaceTB/SmolVLM-256M-Instruct", "ibm-granite/granite-docling-258M"
INPUTS = ("photo.jpg", "report.pdf", "scans/")


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    pages = [dense_text(0, n).draw()[0].crop((0, 0, 512, 300)) for n in range(3)]
    write_pages("report.pdf", pages, resolution=200)
    shutil.copy(SAMPLE_IMAGE, "photo.jpg")
    Path("scans").mkdir()
    for number in range(4):
        drawing(number).save(f"scans/{number}.png")
    yield
    for name in EXAMPLES:
        sys.modules.pop(name, None)


@pytest.fixture
def tiny(tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", "idefics3")
    # An answer with special tokens would be tokenised differently when a chat quotes it in the next turn.
    special = list(tiny_processor("idefics3").tokenizer.added_tokens_decoder)
    GenerationConfig.from_pretrained(folder, suppress_tokens=special).save_pretrained(folder)
    return [
        ("vlmprune run --method", f"vlmprune run --model {SMOLVLM} --method"),
        # Random weights seldom end an answer, and hardly agree with their pruned selves.
        (f"check {SMOLVLM} scans/", f"check {SMOLVLM} scans/ --floor 0.01 --max-new-tokens 8"),
        *((f"{x} {file} ", f"{x} {file} --max-new-tokens 8 ") for x in ("run", "tune") for file in INPUTS),
        (SMOLVLM, folder),
        (GRANITE, folder),
    ]


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()]


def test_every_page_that_has_code_is_run_by_a_test():
    tests = "".join(x.read_text() for x in (ROOT / "tests").rglob("test_*.py"))
    pages = [x.relative_to(ROOT).as_posix() for x in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"))]
    assert [x for x in pages if blocks(x) and not re.search(rf'(run_page|blocks)\(\s*"{x}"', tests)] == []


def test_the_readme(tiny):
    names = run_page("README.md", tiny)
    assert last_report(names["model"]).plan.startswith("fastv(k=3")
    assert len(lines_of("report.md.jsonl")) == 3 and Path("report.md").read_text()
    assert ["same" in x["audit"] for x in lines_of("totals.jsonl")] == [True] * 4
    assert Path("totals.html").exists()


@pytest.mark.slow
def test_the_quick_tour(tiny):
    names = run_page("docs/index.md", tiny)
    stock = names["model"].generate(**names["inputs"], max_new_tokens=30, pruning=False)
    assert names["output"].tolist() == stock.tolist()


def test_the_guide_for_contributors():
    assert run_page("CONTRIBUTING.md").keys() == {"__name__"}
    named = re.findall(
        r"`((?:tests|benchmarks|vlmprune|docs)/[\w./]*)`", (ROOT / "CONTRIBUTING.md").read_text()
    )
    assert named and [x for x in named if not (ROOT / x).exists()] == []


@pytest.mark.slow
def test_the_guide_to_documents(tmp_path):
    folder = save_spelling_checkpoint(tmp_path / "tiny")
    run_page("docs/guides/documents.md", [(x, f"{folder} --max-new-tokens 8") for x in (SMOLVLM, GRANITE)])
    with open("receipts.csv", encoding="utf-8-sig") as file:
        assert len(rows := list(csv.DictReader(file))) == 4 and {"shop", "total"} <= rows[0].keys()
    assert [len(lines_of(f"{x}.jsonl")) for x in ("scans.md", "answers", "totals", "dates")] == [4, 8, 4, 4]


@pytest.mark.slow
def test_the_guide_to_choosing_a_plan(tiny):
    run_page("docs/guides/choose-a-plan.md", tiny)
    assert Path("kept.png").exists() and list(Path("plots").glob("*.png"))
    assert "method: ink" in Path("smolvlm-auto/vlmprune.yaml").read_text()


@pytest.mark.slow
def test_the_guide_to_comparing_methods(tiny):
    Path("eval").symlink_to(ROOT / "eval")
    run_page(
        "docs/guides/compare.md",
        [*tiny, ("--limit 10", "--limit 2"), ("--layers 8", "--layers 4 --width 64")],
    )
    assert "snapkv" in Path("paper/table.tex").read_text() and Path("paper/plot.pdf").exists()
    assert "FastV" in Path("my-results/table.md").read_text()


@pytest.mark.slow
def test_the_guide_to_serving(tiny):
    response = run_page("docs/guides/serve.md", tiny)["response"]
    assert response.choices[0].message.content and response.usage.pruning["plan"].startswith("exact")


@pytest.mark.weights
def test_the_readme_on_real_weights(capsys):
    exec(programs("README.md")[0], names := {"__name__": "__main__"})
    report = last_report(names["model"])
    assert re.search("coffee|espresso", capsys.readouterr().out.lower())
    assert report.image_tokens_out < report.image_tokens_in


@pytest.mark.weights
def test_the_speed_guide_on_real_weights(capsys):
    smaller = (
        "AutoProcessor.from_pretrained(name",
        'AutoProcessor.from_pretrained(name, size={"longest_edge": 512}',
    )
    names = run_page("docs/guides/speed.md", [smaller])
    printed = capsys.readouterr().out.lower()
    assert printed.splitlines()[-1].count("receipt") == 2
    assert re.search("coffee|espresso", names["first"].lower())
    assert re.search("white|red|brown", names["second"].lower())
    assert names["cache"].layers[0].keys.shape[2] == names["cache"].get_seq_length() - 32


def test_the_speed_guide(tiny):
    names = run_page("docs/guides/speed.md", tiny)
    report = names["cache"].report
    assert report.plan.startswith("novel") and names["prefix"].report.image_tokens_out > 0
    assert len(last_report(names["model"]).rows) == 2


def test_the_guide_to_writing_a_method(tiny):
    names = run_page("docs/guides/write-a-method.md", tiny)
    assert plan_of(names["model"]).name == "fold+keynorm"
