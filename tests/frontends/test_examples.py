"""The README's first program and those of docs/examples.md run as they stand, on real weights."""

import re
import shutil

import pytest
from support.documents import write_pages
from support.plugins import programs

from vlmprune import last_report
from vlmprune.apps.evaluate.tasks.generated import dense_text
from vlmprune.io.images import SAMPLE_IMAGE

pytestmark = pytest.mark.weights


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(program):
        exec(program, names := {"__name__": "__main__"})
        return names, capsys.readouterr().out.lower()

    return run


def test_the_readme(run):
    names, printed = run(programs("README.md")[0])
    report = last_report(names["model"])
    assert re.search("coffee|espresso", printed) and report.image_tokens_out < report.image_tokens_in


def test_the_examples(run):
    batch, chat, adapter = programs("docs/examples.md")
    write_pages(
        "report.pdf", [dense_text(0, n).draw()[0].crop((0, 0, 512, 300)) for n in range(3)], resolution=200
    )
    shutil.copy(SAMPLE_IMAGE, "photo.jpg")
    assert run(batch)[1].count("receipt") == 2

    names, printed = run(chat)
    assert re.search("(coffee|espresso).*\n.*(white|red|brown)", printed)
    assert names["cache"].layers[0].keys.shape[2] == names["cache"].get_seq_length() - 32

    model, inputs = run(adapter)[0]["model"], names["inputs"]
    model.generate(**inputs, max_new_tokens=1)
    assert last_report(model).image_tokens_out == 32
