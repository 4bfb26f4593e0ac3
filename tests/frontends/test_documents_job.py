"""`run --each` on documents: drafts, Markdown, tables, schemas and several prompts; and `vlmprune save`."""

import csv
import json
from pathlib import Path

import jsonschema
import pytest
import torch
from PIL import Image, ImageDraw
from support.documents import drawing, write_pdf
from support.spelling import save_spelling_checkpoint
from support.tiny import save_checkpoint

from vlmprune.apps.batch import generation
from vlmprune.apps.batch.exports import Export
from vlmprune.apps.cli import main
from vlmprune.io.loading import Checkpoint
from vlmprune.io.markdown import as_markdown
from vlmprune.io.ocr import OCR
from vlmprune.io.schema import Constraint, Schema, schema_tokenizer
from vlmprune.models import family_of

RECEIPT = {
    "type": "object",
    "properties": {
        "company": {"type": "string", "maxLength": 6},
        "total": {"type": "integer", "minimum": 0, "maximum": 999},
        "paid": {"type": "object", "properties": {"by": {"enum": ["=card()", "@cash"]}}, "required": ["by"]},
    },
    "required": ["company", "total", "paid"],
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`run.work` has the tokens of each decoder pass, and `run.encoded` counts the encoder's."""
    monkeypatch.chdir(tmp_path)
    for number in (1, 2, 3):
        drawing(number).save(f"{number}.png")
    load = Checkpoint.load

    def watched(*arguments):
        model = load(*arguments)
        family = family_of(model)(model)
        family.decoder.layers[0].register_forward_hook(lambda _, x, y: run.work.append(x[0].shape[1]))
        family.tower("image").layers[0].register_forward_hook(lambda *_: run.encoded.append(1))
        return model

    def run(*words, out="out.jsonl", status=0):
        run.work, run.encoded = [], []
        assert main(["run", "--each", "--model", "model", "--out", out, *words]) == status
        store = Path(out if out.endswith(".jsonl") else f"{out}.jsonl")
        return [json.loads(line) for line in store.read_text().splitlines()] if store.exists() else None

    monkeypatch.setattr(Checkpoint, "load", watched)
    # Passes keep their expected costs, so that no count depends on the machine's timing.
    monkeypatch.setattr("vlmprune.engine.drafting.costs.PassCosts.record", lambda *_: None)
    run.work, run.encoded = [], []
    return run


def test_a_page_is_drafted_from_its_text_layer_by_default(run):
    save_checkpoint("model")
    page = "BT /F 12 Tf 3 Tr 10 70 Td ({}) Tj ET"  # invisible, so that the image does not depend on it
    flags = "--prompt", "w1", "--max-new-tokens", "14"
    [stock] = run(
        str(write_pdf(Path("a.pdf"), [page.format("x")])), *flags, "--method", "none", out="a.jsonl"
    )
    [drafted] = run(str(write_pdf(Path("b.pdf"), [page.format(stock["answer"])])), *flags)
    assert (drafted["answer"], drafted["settings"]["plan"]) == (stock["answer"], "exact")
    assert len(run.work) < 7


@pytest.mark.slow
def test_ocr_reads_a_scan_and_gives_its_text_as_the_prediction(run, monkeypatch):
    scan = Image.new("RGB", (600, 200), "white")
    ImageDraw.Draw(scan).multiline_text(
        (20, 20), "Harbour Stores\nTotal 12.50", "black", font_size=48, spacing=30
    )
    assert OCR().read(scan).replace(" ", "") == "HarbourStores\nTotal12.50"
    save_checkpoint("model")
    flags = "1.png", "--prompt", "w1", "--max-new-tokens", "14"
    [stock] = run(*flags, "--method", "none", out="a.jsonl")
    monkeypatch.setattr(OCR, "read", lambda self, image: stock["answer"])
    assert run(*flags, "--ocr")[0]["answer"] == stock["answer"]
    assert len(run.work) < 7


@pytest.mark.filterwarnings("ignore:the plan removed nothing")
@pytest.mark.parametrize(
    ("variant", "method", "prefills"),
    [
        ("llava", "exact", 1),
        ("qwen3-vl", "exact", 1),
        ("gemma3", "divprune", 1),
        ("internvl", "exact", 1),
        ("idefics3", "auto", 1),
        ("llava", "divprune", 3),  # a shared part that ended in the image would have to keep its last token
        ("idefics3", "fastv", 3),
        ("llava", "snapkv", 3),
        ("llava", "none", 3),
    ],
)
def test_several_prompts_share_the_page_and_keep_their_own_answers(run, variant, method, prefills):
    save_checkpoint("model", variant)
    prompts, flags = ["w1", "w2 w3", "w4"], ["1.png", "--method", method, "--max-new-tokens", "3"]
    alone = [run(*flags, "--prompt", x, out=f"{i}.jsonl")[0] for i, x in enumerate(prompts)]
    once = len(run.encoded)
    together = run(*flags, *(word for x in prompts for word in ("--prompt", x)))
    assert [x.pop("prompt") for x in together] == prompts
    assert together == alone
    assert (len(run.encoded), sum(tokens > 6 for tokens in run.work)) == (once, prefills), run.work


def test_a_prompt_can_be_added_to_a_run(run):
    save_checkpoint("model")
    first = run("1.png", "2.png", "--prompt", "w1", "--max-new-tokens", "2")
    both = run("1.png", "2.png", "--prompt", "w1", "--prompt", "w2", "--max-new-tokens", "2")
    assert both[:2] == first and [(x["file"], x["prompt"]) for x in both[2:]] == [
        ("1.png", "w2"),
        ("2.png", "w2"),
    ]


@pytest.mark.parametrize("method", ["exact", "none", "h2o"])
def test_answers_match_the_schema_and_become_a_table_that_resumes(run, method):
    save_spelling_checkpoint("model")
    Path("receipt.json").write_text(json.dumps(RECEIPT), "utf-8-sig")
    flags = "--prompt", "Read.", "--schema", "receipt.json", "--method", method
    run("2.png", *flags, out="t.csv")
    lines = {x["file"]: x for x in run("1.png", "2.png", "3.png", *flags, out="t.csv")}
    assert len(run.encoded) == 1
    assert (len(run.work) < 0.6 * lines["1.png"]["answer_tokens"]) == (method == "exact")  # forced tokens
    rows = list(csv.DictReader(Path("t.csv").read_text("utf-8-sig").splitlines()))
    assert list(rows[0]) == ["file", "page", "company", "total", "paid.by", "flags", "error"]
    assert [row["file"] for row in rows] == ["1.png", "2.png", "3.png"]
    for row in rows:
        jsonschema.validate(data := lines[row["file"]]["data"], RECEIPT)
        assert (row["total"], row["paid.by"]) == (str(data["total"]), "'" + data["paid"]["by"])


def test_a_number_is_ended_and_digits_in_a_string_are_not(tmp_path):
    tokenizer = Checkpoint.open(save_spelling_checkpoint(tmp_path)).processor.tokenizer
    fields = {"code": {"type": "string"}, "total": {"type": "number"}}
    schema, one = (
        Schema.of({"properties": fields, "required": list(fields)}),
        tokenizer.convert_tokens_to_ids("1"),
    )
    tokens = schema_tokenizer(tokenizer, len(tokenizer), [tokenizer.eos_token_id])

    def allows_a_digit(text):
        ids = torch.tensor([tokenizer.encode(text)])
        return bool(Constraint(schema, tokens, 1, 0)(ids, torch.zeros(1, len(tokenizer)))[0, one] == 0)

    assert allows_a_digit('{"code": "\\"' + "1" * 30) and allows_a_digit(
        '{"code": "a", "total": 1.' + "1" * 17
    )
    assert not allows_a_digit('{"code": "a", "total": 1.' + "1" * 18)


def test_a_row_that_is_stopped_early_does_not_fail_its_batch(run, monkeypatch):
    save_spelling_checkpoint("model")
    Path("receipt.json").write_text(json.dumps(RECEIPT))
    loops = iter([True])
    monkeypatch.setattr("vlmprune.io.stopping.is_looping", lambda *_: next(loops, False))
    first, second = run("1.png", "2.png", "--schema", "receipt.json")
    assert (first["flags"], "data" in second, len(run.encoded)) == (["loop"], True, 1)


def test_columns_follow_the_references_and_options_that_pydantic_writes(tmp_path):
    place = {
        "type": "object",
        "properties": {"town": {"type": "string"}, "within": {"$ref": "#/$defs/Place"}},
    }
    fields = {
        "unit": {"$ref": "#/$defs/Unit"},
        "shop": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]},
        "page": {},
    }
    schema = {"$defs": {"Unit": {"enum": ["kg"]}, "Place": place}, "properties": fields}
    Export(tmp_path / "t.csv", Schema.of(schema).definition).write([], [], [])
    assert (tmp_path / "t.csv").read_text("utf-8-sig") == "file,page,unit,shop.town,data.page,flags,error\n"
    assert Schema.of(schema | {"$ref": "#/$defs/Place", "required": ["unit"]}).grammar


def test_an_answer_that_is_cut_short_has_no_data(run):
    save_spelling_checkpoint("model")
    Path("receipt.json").write_text(json.dumps(RECEIPT))
    [line] = run("1.png", "--schema", "receipt.json", "--max-new-tokens", "9", out="t.csv")
    assert line["flags"] == ["truncated"] and "data" not in line
    assert Path("t.csv").read_text().splitlines()[1] == "1.png,1,,,,truncated,"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"type": "array", "uniqueItems": true}', "cannot be enforced"),
        ('{"type": "integer", "minimum": 2, "maximum": 1}', "cannot be enforced"),
        ('{"$ref": "other.json"}', "cannot be enforced"),
        ('{"type": "array", "uniqueItems": true, "x-guidance": {"lenient": true}}', "cannot be enforced"),
        ('{"type": ', "is not JSON"),
        ("[1]", "must be a JSON object"),
        (" " * 1_000_001, "too large"),
    ],
    ids=range(7),
)
def test_a_bad_schema_is_refused_before_any_model_is_looked_for(run, capsys, content, message):
    Path("s.json").write_text(content)
    assert run("1.png", "--schema", "s.json", status=2) is None
    assert message in capsys.readouterr().err


def test_markdown_is_in_page_order_resumes_and_never_replaces_an_edit(run, capsys):
    save_checkpoint("model")
    flags = "--prompt", "w1", "--max-new-tokens", "2"
    run("2.png", *flags, out="r.md")
    answers = {x["file"]: x["answer"] for x in run("1.png", "2.png", *flags, out="r.md")}
    sections = Path("r.md").read_text().split("<!-- ")[1:]
    assert [x.split("\n\n")[:2] for x in sections] == [
        [f"{x}, page 1 -->", answers[x]] for x in sorted(answers)
    ]
    assert "was cut" in sections[0]
    Path("r.md").write_text("my notes")
    run("1.png", *flags, out="r.md", status=2)
    assert "has been edited" in capsys.readouterr().err and Path("r.md").read_text() == "my notes"


def test_an_interrupted_run_leaves_the_pages_that_it_finished(run, monkeypatch):
    save_checkpoint("model")
    answer = generation.Generator.answer_pages

    def interrupted(self, pages, inputs):
        if pages[0].page.file == "2.png":
            raise KeyboardInterrupt
        answer(self, pages, inputs)

    monkeypatch.setattr(generation.Generator, "answer_pages", interrupted)
    run("1.png", "2.png", "--batch-size", "1", "--max-new-tokens", "2", out="r.md", status=130)
    assert Path("r.md").read_text().count("<!--") == 1


def test_a_name_or_an_error_stays_text_in_markdown(tmp_path):
    line = {"file": "a --> <script>[x](y).png", "path": "a", "page": 1, "error": "<b>\n# bad"}
    Export(tmp_path / "r.md", None).write([line], ["a"], [])
    text = (tmp_path / "r.md").read_text()
    assert text.count("-->") == 1 and not any(x in text for x in ("<script", "<b>", "\n#", "[x]"))


def test_doctags_become_headings_and_tables_even_when_cut_short():
    box = "<loc_1><loc_2><loc_30><loc_40>"
    table = f"<otsl>{box}<ched>Tide<ched>Height<nl><fcel>Spring<fcel>4.5<nl></otsl>"
    heading = f"<section_header_level_1>{box}Tides</section_header_level_1>"
    lines = as_markdown(f"<doctag>{heading}\n{table}\n<text>{box}It rose until").splitlines()
    cells = [[cell.strip() for cell in line.strip("|").split("|")] for line in lines if line.startswith("|")]
    assert (lines[0], lines[-1]) == ("## Tides", "It rose until")
    assert (cells[0], cells[2]) == (["Tide", "Height"], ["Spring", "4.5"])
    text = as_markdown(
        f"<doctag><text>{box}a <b> c < d</text><code>{box}<_XML_><mime x='1'/></code></doctag>"
    )
    assert "a &lt;b&gt; c &lt; d" in text and "\n<mime x='1'/>\n" in text
    assert as_markdown(f"<text>{box}Use the <table> tag</text>") == "Use the &lt;table&gt; tag"
    assert "print(1)" in as_markdown(f"{box}<_Python_>print(1)")
    assert all("| a" in as_markdown(f"{x}<fcel>a<fcel>b<nl></otsl>") for x in (box, "<otsl>", ""))
    fields = f"<key_0>{box}Total<link_1></key_0><value_1>{box}4.50</value_1>"
    assert as_markdown(f"<doctag><key_value_region>{box}{fields}</key_value_region></doctag>") == "Total 4.50"
    assert as_markdown("# Plain\n\n1 < 2") == "# Plain\n\n1 < 2"


@pytest.mark.parametrize(("variant", "prompt"), [("paddleocr", "OCR:"), ("lighton-ocr", "")])
def test_a_page_reader_gets_its_own_prompt(run, variant, prompt):
    save_checkpoint("model", variant)
    assert run("1.png", "--max-new-tokens", "2")[0]["settings"]["prompt"] == prompt


def test_save_gives_a_model_the_plan_that_commands_then_use(run, capsys):
    save_checkpoint("base")
    assert main(["save", "base", "--method", "divprune", "--keep", "4", "--out", "model"]) == 0
    assert not Path("base/vlmprune.yaml").exists()
    assert run("1.png", "--max-new-tokens", "2")[0]["image_tokens_out"] == 4
    for words, message in (
        (["base", "--method", "grid", "--out", "model"], "not an empty folder"),
        (["model", "--method", "grid"], "--force"),
        (["base", "--method", "fastv", "--k", "99"], "out of range"),
        (["base"], "--method or --config"),
    ):
        assert main(["save", *words]) == 2 and message in capsys.readouterr().err
    assert main(["save", "model", "--method", "exact", "--force"]) == 0
    assert run("1.png", "--max-new-tokens", "2", out="b.jsonl")[0]["settings"]["plan"] == "exact"


def test_bench_sets_drafted_answers_beside_stock(run, capsys):
    flags = ["--drafts", "--max-new-tokens", "40", "--json"]
    assert main(["bench", "1.png", "2.png", "--model", save_checkpoint("model"), *flags]) == 0
    shape = ["--shape", "llava-1.5-cpu", "--layers", "1", "--width", "64", "--rounds", "2", "--batch", "2"]
    assert main(["bench", *shape, *flags]) == 0
    for results in map(json.loads, capsys.readouterr().out.splitlines()):
        assert {name: x["same"] for name, x in results["drafts"].items()} == {
            "edited": 2,
            "useless": 2,
            "none": 2,
        }
        assert results["drafts"]["edited"]["tokens_per_pass"] > 2
