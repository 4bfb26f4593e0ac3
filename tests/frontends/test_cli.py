"""The command, on tiny checkpoints."""

import io
import json
import subprocess
import sys

import pytest
from PIL import Image
from support.documents import drawing, write_pages
from support.tiny import save_checkpoint
from support.zoo import FAMILIES

from vlmprune.apps.cli import COMMANDS, main
from vlmprune.apps.cli.arguments import OPTION_NAMES
from vlmprune.apps.cli.output import printable
from vlmprune.methods import METHODS


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    return {variant: save_checkpoint(tmp_path_factory.mktemp(variant), variant) for variant in FAMILIES}


@pytest.fixture
def run(checkpoints, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Image.new("RGB", (60, 40), "red").save("red.png")

    def run(*arguments, variant="llava"):
        capsys.readouterr()
        status = main(["run", "--model", checkpoints[variant], "--max-new-tokens", "3", *arguments])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("variant", FAMILIES)
def test_json_with_a_comparison_and_an_overlay(run, variant):
    status, out, _ = run(
        "red.png", "--keep", "25%", "--k=2", "--json", "--compare", "--overlay", "o.png", variant=variant
    )
    result = json.loads(out)
    assert status == 0
    assert result["report"]["image_tokens_out"] * 4 == result["report"]["image_tokens_in"]
    assert result["report"]["version"] == 1
    for side in (result, result["stock"]):
        assert isinstance(side["answer"], str)
        assert min(side["seconds"][stage] for stage in ("encoder", "prefill", "decode")) > 0
    assert Image.open("o.png").size == (60, 40)
    assert len(Image.open("o.png").getcolors()) > 1


def test_auto_is_reported_and_drawn(run):
    status, out, _ = run("red.png", "--method", "auto", "--overlay", "o.png", variant="idefics3")
    assert status == 0 and "ink(" in out and "1 of 7 tiles" in out
    assert Image.open("o.png").tobytes() != Image.open("red.png").convert("RGB").tobytes()


def test_text_output_with_two_methods_and_images_around_a_flag(run):
    flags = ["--method", "fastv+window", "--window.positions", "compact", "--budget", "12", "--compare"]
    status, out, _ = run("red.png", *flags, "red.png")
    assert status == 0
    for expected in (
        "32 in, 16 out",
        "12 in every layer",
        "sinks=4, positions=compact",
        "encoder",
        "speed-up",
    ):
        assert expected in out


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("size", [(1, 1), (3, 3), (400, 20), (20, 400)])
def test_odd_shapes(run, variant, size):
    Image.new("RGB", size, "blue").save("odd.png")
    assert run("odd.png", "--method", "fastv", "--overlay", "o.png", variant=variant)[0] == 0
    assert Image.open("o.png").size == size


def test_longest_edge_sets_the_tiles(run):
    for edge, tiles in (("32", 1), ("64", 5)):
        flags = "--method", "fastv", "--longest-edge", edge, "--json"
        report = json.loads(run("red.png", *flags, variant="idefics3")[1])["report"]
        assert report["image_tokens_in"] == 16 * tiles


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.png"], "absent.png: No such file"),
        (["."], "directory"),
        (["--kep", "0.5"], "did you mean '--keep'"),
        (["--kee=0.5"], "did you mean '--keep'"),
        (["--keep", "1"], "ambiguous"),
        (["--method", "fastw"], "did you mean 'fastv'"),
        (["--k", "4"], "from 0 to 3"),
        (["--k", "-1"], "k must be"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--config", "red.png"], "red.png"),
        (["--model", "./absent"], "cannot load model './absent'"),
        (["--model", "."], "cannot load model '.'"),
        (["--longest-edge", "512"], "choose their own size"),
        (["--max-new-tokens", "0"], "1 or more"),
        (["--device", "abacus"], "abacus"),
        (["--dtype", "int4"], "int4"),
        (["--prompt", " "], "empty"),
        (["--prompt", "what is <image>"], "remove <image>"),
        (["--prompt", "w1 " * 3000], "limit is 2,048"),
        (["--out", "a.jsonl"], "is for --each"),
        (["red.png", "--dpi", "100"], "for PDF files"),
        (["--method", "none", "--keep", "0.5"], "name the method"),
        (["--overlay", "absent/o.png"], "absent is missing"),
        (["red.png", "--overlay", "red.png"], "overwrite"),
    ],
)
def test_bad_input_gets_one_line(run, arguments, message):
    status, out, err = run(*arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_another_family_is_refused_before_its_weights_load(run, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}')
    assert "GPT2LMHeadModel is not supported" in run("--model", ".")[2]


def test_methods_lists_each_with_its_options(capsys):
    assert main(["methods", "--json"]) == 0
    listing = json.loads(capsys.readouterr().out)
    assert [method["name"] for method in listing] == list(METHODS)
    by_name = {method["name"]: method for method in listing}
    assert by_name["fastv"]["options"]["k"]["default"] == 3
    assert [by_name[name]["reads_question"] for name in ("fastv", "divprune")] == [True, False]
    assert None not in [method["reads_question"] for method in listing]
    assert main(["methods"]) == 0
    assert "sinks=4" in capsys.readouterr().out


def test_help(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["run", "--help"])
    assert "--budget" in capsys.readouterr().out


def test_help_names_every_option_of_a_method():
    assert OPTION_NAMES.split() == sorted(
        {name for method in METHODS.values() for name in method().options()}
    )


def test_help_and_the_version_import_no_slow_library():
    script = f"""
import contextlib, sys
from vlmprune.apps.cli import main
for words in [["--version"], ["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    with contextlib.suppress(SystemExit):
        main(words)
print([x for x in ("torch", "transformers", "numpy", "scipy", "huggingface_hub") if x in sys.modules])
"""
    printed = subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, text=True
    ).stdout
    assert printed.count("usage: vlmprune") == len(COMMANDS) + 1 and printed.endswith("\n[]\n")


def test_the_pages_of_a_document_are_the_images_of_one_request(run):
    write_pages("a.pdf", [drawing(n) for n in range(3)])
    for flags, pages in (
        (["a.pdf"], 3),
        (["a.pdf", "--pages", "2-", "--dpi", "50"], 2),
        (["a.pdf#page=3"], 1),
    ):
        report = json.loads(run(*flags, "--method", "fastv", "--json")[1])["report"]
        assert report["image_tokens_in"] == 16 * pages


def test_two_plans_beside_stock_and_why_they_differ(run):
    _, out, _ = run("red.png", "--compare", "--also", "auto", variant="idefics3")
    assert [line.split()[0] for line in out.splitlines()[:3]] == ["fastv:", "auto:", "stock:"]
    assert "[cut at --max-new-tokens]" in out and "fastv acts after the encoder; auto skips" in out


def test_output_cannot_drive_the_terminal():
    assert printable("a\x1b[2J\rb\né") == "a\\x1b[2J\\x0db\né"


def test_output_survives_an_ascii_terminal(monkeypatch):
    terminal = io.TextIOWrapper(io.BytesIO(), "ascii")
    monkeypatch.setattr("sys.stdout", terminal)
    monkeypatch.setattr("vlmprune.methods.Grid.__doc__", "café")
    assert main(["methods"]) == 0
    assert b"caf\\xe9" in terminal.buffer.getvalue()
