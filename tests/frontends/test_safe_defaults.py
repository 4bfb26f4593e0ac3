"""With default settings, no command prunes, cuts or mixes an answer, and each line says how it ended."""

import json
import random
from pathlib import Path

import pytest
import torch
from support.documents import drawing
from support.processors import tiny_processor
from support.tiny import save_checkpoint, tiny_model

from vlmprune.apps.cli import main
from vlmprune.io.loading import Checkpoint
from vlmprune.io.stopping import CHECK_INTERVAL, LOOP_REPEATS, LOOP_TOKENS, TABLE_ROWS, is_looping

CONTEXT = 700


@pytest.fixture
def each(tmp_path, monkeypatch):
    """Returns the lines of a run. With a `script`, each of its words makes the model write the next."""
    monkeypatch.chdir(tmp_path)
    drawing(1).save("a.png")
    drawing(2, (40, 190)).save("b.png")
    load = Checkpoint.load

    def each(*flags, variant="llava", script=None, edit=None, files=("a.png",), status=0):
        model, processor = tiny_model(variant), tiny_processor(variant)
        model.config.text_config.max_position_embeddings = CONTEXT
        if script:
            model.generation_config.suppress_tokens = None
        if edit:
            edit(model, processor)
        model.save_pretrained("model"), processor.save_pretrained("model")
        ids = processor.tokenizer.convert_tokens_to_ids(f"assistant {script}".split())
        following = torch.zeros(model.config.text_config.vocab_size, dtype=torch.long)
        following[ids[:-1]] = torch.tensor(ids[1:])

        def follow(module, args, inputs, output):
            last = inputs["input_ids"][:, -output.logits.shape[1] :]
            output.logits = torch.nn.functional.one_hot(following[last], len(following)).float()

        def scripted(*arguments):
            (loaded := load(*arguments)).register_forward_hook(follow, with_kwargs=True)
            return loaded

        monkeypatch.setattr(Checkpoint, "load", scripted if script else load)
        command = ["run", *files, "--each", "--model", "model", "--prompt", "w1", "--out", "out.jsonl"]
        assert main([*command, *flags]) == status
        return status or [json.loads(line) for line in Path("out.jsonl").read_text().splitlines()]

    return each


def ending_with(word):
    def edit(model, processor):
        model.generation_config.eos_token_id = processor.tokenizer.convert_tokens_to_ids(word)

    return edit


@pytest.mark.parametrize("variant", ["llava", "idefics3", "qwen3-vl", "gemma3", "internvl"])
def test_nothing_is_pruned_until_a_budget_asks_for_it(each, variant):
    [default] = each("--max-new-tokens", "6", variant=variant)
    Path("out.jsonl").unlink()
    [stock] = each("--max-new-tokens", "6", "--method", "none", variant=variant)
    Path("out.jsonl").unlink()
    [pruned] = each("--max-new-tokens", "6", "--keep", "0.25", variant=variant)
    assert default["answer"] == stock["answer"]
    tokens = [x[f"image_tokens_{side}"] for x in (default, stock) for side in ("in", "out")]
    assert tokens == [pruned["image_tokens_in"]] * 4
    assert pruned["image_tokens_out"] < pruned["image_tokens_in"]


def test_one_request_is_unpruned_unless_it_is_compared(tmp_path, capsys):
    command = ["run", "--model", save_checkpoint(tmp_path), "--max-new-tokens", "4", "--json"]
    assert main(command) == main([*command, "--compare"]) == 0
    default, compared = map(json.loads, capsys.readouterr().out.splitlines())
    assert default["answer"] == compared["stock"]["answer"]
    assert compared["report"]["plan"].startswith("fastv")


def test_each_row_of_a_batch_may_fill_the_rest_of_its_own_context(each, capsys):
    found = each("--allow-loops", variant="qwen3-vl", script="w1 w2 w1", files=("a.png", "b.png"))
    prompts = [x["image_tokens_in"] + 5 for x in found]  # two markers, two roles and one word
    assert prompts[0] != prompts[1]
    assert [x["answer_tokens"] for x in found] == [CONTEXT - n for n in prompts]
    assert [(x["flags"], x["truncated"]) for x in found] == [(["truncated"], True)] * 2
    assert '2 flagged "truncated"' in capsys.readouterr().err


def test_a_loop_is_stopped_and_counted(each, capsys):
    [line] = each("--json", script="w1 w2 w3 w4 w2")
    assert line["flags"] == ["loop"]
    assert LOOP_TOKENS <= line["answer_tokens"] <= LOOP_TOKENS + CHECK_INTERVAL
    assert json.loads(capsys.readouterr().out)["flags"] == {"loop": 1}


@pytest.mark.parametrize("first", ["w3", "w5"])
def test_the_end_tokens_of_the_tokenizer_and_of_the_generation_config_both_count(each, first):
    def edit(model, processor):
        ending_with("w3")(model, processor)
        processor.tokenizer.eos_token = "w5"

    [line] = each(script=f"w1 w2 {first} w6 w7 w6", edit=edit)
    assert (line["answer"], line["flags"], line["answer_tokens"]) == ("w1 w2", [], 3)
    assert Checkpoint.open("model").load(
        torch.device("cpu"), torch.float32
    ).generation_config.eos_token_id == (tiny_processor().tokenizer.convert_tokens_to_ids(["w3", "w5"]))


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    ("opened", "script", "limit", "expected"),
    [
        ("", "<think> w1 w2 </think> w3 w4", 9, ("w1 w2", "w3", [])),
        (" <think>", "<think> w1 w2 </think> w3 w4", 9, ("w1 w2", "w3", [])),
        (" <think>", "<think> w1 w2 </think> w3 w4", 2, ("w1 w2", "", ["truncated"])),
        (" <think> </think>", "</think> w3 w4", 9, (None, "w3", [])),
        ("", "w3 </think> w2 w4", 9, (None, "w3 </think> w2", [])),
    ],
)
def test_reasoning_is_kept_apart(each, special, opened, script, limit, expected):
    def edit(model, processor):
        ending_with("w4")(model, processor)
        processor.tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
        model.resize_token_embeddings(len(processor.tokenizer), mean_resizing=False)
        processor.chat_template = processor.chat_template.replace("%}assistant", f"%}}assistant{opened}")

    [line] = each("--max-new-tokens", str(limit), script=script, edit=edit)
    assert (line.get("reasoning"), line["answer"], line["flags"]) == expected
    assert line["settings"]["tags"] is False


def test_a_line_has_the_notes_and_its_own_rows_encoder_work(each):
    flags, files = ("--method", "auto", "--max-new-tokens", "2"), ("a.png", "b.png")
    together = each(*flags, variant="idefics3", files=files)
    Path("out.jsonl").unlink()
    alone = each(*flags, "--batch-size", "1", variant="idefics3", files=files)
    assert [x["encoder"] for x in together] == [x["encoder"] for x in alone]
    assert together[0]["encoder"] != together[1]["encoder"]
    assert all(0 < x["encoder"]["patches_layer_average"] < x["encoder"]["patches_in"] for x in together)
    assert all("measured" in x["notes"][0] for x in together)


@pytest.mark.parametrize("name", ["a.txt", "a.json", "a.XLSX"])
def test_a_name_that_promises_another_format_is_refused(each, capsys, name):
    each("--out", name, status=2)
    assert "JSON Lines" in capsys.readouterr().err
    assert not Path(name).exists()


def test_a_file_of_the_old_defaults_resumes_only_under_them(each, capsys):
    old = ("--method", "fastv", "--max-new-tokens", "64")
    [line] = each(*old)
    assert (line["settings"]["plan"], line["settings"]["max_new_tokens"]) == ("fastv", 64)
    del line["flags"]  # version 0.1.0 did not write it
    Path("out.jsonl").write_text(json.dumps(line) + "\n")
    each(files=("a.png", "b.png"), status=2)
    assert 'another plan ("fastv", and not' in capsys.readouterr().err
    assert each(*old, files=("a.png", "b.png"))[:-1] == [line]


def stopped_at(text):
    """Each word is a token."""
    words = text.split(" ")
    ids = {word: i for i, word in enumerate(dict.fromkeys(words))}
    tokens, names = [ids[word] for word in words], list(ids)
    lengths = range(CHECK_INTERVAL, len(tokens) + 1, CHECK_INTERVAL)
    return next((n for n in lengths if is_looping(tokens[:n], lambda x: " ".join(names[i] for i in x))), None)


@pytest.mark.parametrize("period", [1, 2, 3, 7, 20, 64, 150, 400])
def test_a_loop_of_any_period_is_stopped_soon_after_it_is_certain(period):
    chance = random.Random(period)
    start, passage = (
        [f"{kind}{chance.randrange(500)} " for _ in range(n)] for kind, n in (("a", 90), ("b", period))
    )
    certain = 90 + max(LOOP_TOKENS, LOOP_REPEATS * period)
    assert certain <= stopped_at("".join(start + passage * (2500 // period))) < certain + CHECK_INTERVAL


@pytest.mark.parametrize(
    "row",
    [
        "<fcel> 0 " * 12 + "<nl> ",
        "<ecel> " * 30 + "<nl> ",
        "| 0 . 00 " * 8 + "|\n ",
        "| not yet known | see the note | 1 2 3 |\n ",
        "<tr> <td> a </td> <td> b c d e </td> <td> f g </td> </tr> ",
        "0 , " * 9 + "0 \n ",
        "x " * 10 + "\n ",
        '{" item ": " Tea ", " price ": 2 . 50 }, ',
        '[ " not yet known " , 1 , 2 ], ',
    ],
)
def test_a_table_of_equal_cells_is_a_loop_only_when_no_page_could_hold_it(row):
    assert stopped_at(f"Table 1 {row * 70}The end") is None
    assert stopped_at(row * (TABLE_ROWS + 20)) is not None


def test_a_list_whose_items_differ_in_one_token_is_no_loop():
    assert stopped_at("".join(f"Item {n} is the same as before . " for n in range(400))) is None
