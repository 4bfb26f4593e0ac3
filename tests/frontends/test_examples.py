"""The programs of the README and of the library's guides run as they stand."""

import re
import shutil
import sys

import pytest
from support.documents import write_pages
from support.pages import programs, run_page
from support.plugins import EXAMPLES
from support.processors import tiny_processor
from support.tiny import save_checkpoint
from transformers import GenerationConfig

from vlmprune import last_report
from vlmprune.api import plan_of
from vlmprune.apps.evaluate.tasks.generated import dense_text
from vlmprune.io.images import SAMPLE_IMAGE

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


@pytest.fixture(autouse=True)
def input_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    pages = [dense_text(0, n).draw()[0].crop((0, 0, 512, 300)) for n in range(3)]
    write_pages("report.pdf", pages, resolution=200)
    shutil.copy(SAMPLE_IMAGE, "photo.jpg")
    yield
    for name in EXAMPLES:
        sys.modules.pop(name, None)


@pytest.fixture
def tiny(tmp_path):
    folder = save_checkpoint(tmp_path / "tiny", "idefics3")
    # An answer with special tokens would be tokenised differently when a chat quotes it in the next turn.
    special = list(tiny_processor("idefics3").tokenizer.added_tokens_decoder)
    GenerationConfig.from_pretrained(folder, suppress_tokens=special).save_pretrained(folder)
    return [(SMOLVLM, folder)]


@pytest.mark.weights
def test_the_readme(capsys):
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
