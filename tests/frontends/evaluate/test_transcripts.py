"""Scoring a transcription against its page's own text."""

import csv

import matplotlib
import pytest
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure
from support.documents import drawing, write_pages

from vlmprune import VLMPruneError
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.tasks.pages import page_rows
from vlmprune.apps.evaluate.tasks.transcript import transcript_score

PAGE = "The quick brown fox jumps."


def typeset(path, *texts):
    with matplotlib.rc_context({"pdf.fonttype": 42}), PdfPages(path) as pages:
        for text in texts:
            figure = Figure((4, 1))
            figure.text(0.02, 0.5, text)
            pages.savefig(figure)
    return str(path)


@pytest.mark.parametrize(
    ("answer", "page", "score"),
    [
        ("<text><loc_1>the QUICK, brown</text>\n<text>fox jumps</text>", PAGE, 1),
        ("The quick brown", PAGE, 2 * 2 / (2 + 4)),
        ("The quick brown dog sleeps", PAGE, 2 * 2 / (4 + 4)),
        ("the quick " * 50, PAGE, 2 * 1 / (2 + 4)),
        ("", PAGE, 0),
        ("\ufb01ne", "Fine", 1),
        ("日本語", "日本人", 0.5),
    ],
)
def test_the_score_is_the_f1_of_word_pairs(answer, page, score):
    assert transcript_score(answer, [page]) == pytest.approx(score)


def test_each_page_has_its_own_text_and_one_without_is_named(tmp_path):
    rows = page_rows([typeset(tmp_path / "a.pdf", PAGE, "Second page")], "Read.", None, "transcript")
    assert [row.answers for row in rows] == [[PAGE], ["Second page"]]
    scan = str(write_pages(tmp_path / "scan.pdf", [drawing(1), drawing(2)]))
    with pytest.raises(VLMPruneError, match="page 1 has no text layer"):
        page_rows([scan], "Read.", None, "transcript")


def test_a_sweep_scores_answers_against_the_text_layer(tmp_path, monkeypatch, checkpoints):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vlmprune.measure.responder.ModelResponder.decode", lambda *_: "The quick brown")
    flags = ["--prompt", "w1", "--metric", "transcript", "--max-new-tokens", "2", "--controls", "none"]
    pages = typeset("a.pdf", PAGE, "the quick brown")
    command = ["eval", "--tasks", pages, "--model", checkpoints("llava"), "--methods", "grid", *flags]
    assert main([*command, "--out", "out"]) == 0
    with open("out/samples.csv", encoding="utf-8-sig") as file:
        scores = [float(x["score"]) for x in csv.DictReader(file) if x["arm"] == "unpruned"]
    assert scores == pytest.approx([2 / 3, 1])
