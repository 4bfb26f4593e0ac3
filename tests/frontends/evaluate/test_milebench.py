"""MileBench's prompts, truncation and scoring, and the suites of LOOK-M's and FastV's papers."""

import json
import shutil
from pathlib import Path

import pytest
from PIL import Image
from support.paths import ROOT
from support.processors import tiny_processor
from support.tiny import tiny_model

from vlmprune import VLMPruneWarning
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.requests import Prompting, user_turn
from vlmprune.apps.evaluate.sweep.arms import list_arms
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.evaluate.tasks.milebench import COLUMNS, Sample, read_set, truncated
from vlmprune.apps.evaluate.tasks.milebench_scoring import chosen_letter, normalised, rouge_l, score_answer
from vlmprune.evaluate import evaluate_model
from vlmprune.io.chat import chat_inputs
from vlmprune.io.loading import Checkpoint
from vlmprune.io.loading.original_llava import OriginalProcessor
from vlmprune.measure.responder import ModelResponder

SUITE = ["eval", "--config", str(ROOT / "eval" / "milebench.yaml"), "--dtype", "float32", "--out", "out"]
OPEN_ENDED = (*COLUMNS["S-3"], *COLUMNS["S-4"], *COLUMNS["Needle"])
SYSTEM = (
    "[INST] <<SYS>>\nYou are a helpful language and vision assistant. You are able to understand the visual "
    "content that the user provides, and assist the user with a variety of tasks using natural language.\n"
    "<</SYS>>\n\n"
)


def write_set(folder, name, responses=("w1",), **instance):
    """Write a set in MileBench's format, with one sample for each response."""
    (folder / name / "images").mkdir(parents=True, exist_ok=True)
    for number in range(3):
        image = Image.effect_mandelbrot((40, 30), (-2 + number / 3, -1, 1, 1), 9 + len(name))
        image.convert("RGB").save(folder / name / "images" / f"{number}.png")
    is_open = name in OPEN_ENDED
    instance = {
        # A fifth of this is above the minimum cache size.
        "context": "w5 " * 120 + "{image#1} w6 {table#2} w7",
        "images_path": ["0.png", "1.png"],
        **({} if is_open else {"choice_list": ["w1", "w2"]}),
        **instance,
    }
    content = {
        "meta_data": {
            "task_instruction": ["Unused.", "Look."],
            "question_type": "open-ended" if is_open else "multi-choice",
        },
        "data": [
            {"sample_id": 70 + i, "task_instruction_id": 1, "task_instance": instance, "response": response}
            for i, response in enumerate(responses)
        ],
    }
    (folder / name / f"{name}.json").write_text(json.dumps(content))


@pytest.fixture
def data(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in (name for names in COLUMNS.values() for name in names):
        write_set(tmp_path / "sets", name)
    return tmp_path / "sets"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("B. The Red-Car!\n", "b the red car"),
        ("(A) two\tdogs", "a two dogs"),
        ("1,250.5 m.", "1250.5 m"),
        ("'It's'", "it's"),
    ],
)
def test_answers_lose_their_punctuation_and_capitals(text, expected):
    assert normalised(text) == expected


@pytest.mark.parametrize(
    ("answer", "letter"),
    [
        ("", "C"),
        ("c green or b blue sky", "C"),  # The earliest lettered option wins.
        ("not red but b blue sky", "B"),  # A lettered option wins over an earlier bare one.
        ("bluesky then red", "B"),  # The earliest bare option wins, whatever its spaces.
        ("b red", "A"),  # An option's text wins over a letter that does not go with it.
        ("b", "B"),
        ("option b", "B"),
        ("maybe", "AB"),
        ("no", ""),
    ],
)
def test_a_choice_is_read_by_the_first_rule_that_applies(answer, letter):
    assert chosen_letter(answer, ["red", "blue sky", "green"]) == letter


def test_options_beyond_z_have_two_letters():
    options = [f"#{number}#" for number in range(60)]
    assert [chosen_letter(x, options) for x in ("#25#", "#26#", "#53#", "ab")] == ["Z", "AA", "BB", "AB"]


@pytest.mark.parametrize(
    ("answer", "reference", "expected"),
    [
        ("red car left", "a red car has left", 2 * 3 / (3 + 5)),
        ("left car red", "red car left", 2 * 1 / (3 + 3)),
        ("go go go", "go home", 2 * 1 / (1 + 2)),  # A repeated word counts once.
        ("5 x 2", "2.5 x", 2 * 3 / (3 + 3)),  # The sentences "2" and "5 x" are matched separately.
        ("up", "down", 0),
        ("", "down", 0),
    ],
)
def test_rouge_l_counts_distinct_words(answer, reference, expected):
    assert rouge_l(answer, reference) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "answer", "reference", "options", "expected"),
    [
        ("TextNeedleInAHaystack", "It is 4821.", "4821", [], 1),
        ("ImageNeedleInAHaystack", "It is 48210.", "4821", [], 0),
        ("MMCoQA", "A New Yorker.", "new york", [], 1),
        ("MMCoQA", "York", "New York", [], 0),
        ("ALFRED", "York", "New York", [], 2 / 3),
        ("TQA", "B. Blue.", "blue", ["Red.", "Blue."], 1),
        ("TQA", "A", "blue", ["Red.", "Blue."], 0),
    ],
)
def test_each_set_has_its_own_rule(name, answer, reference, options, expected):
    assert score_answer(name, answer, reference, options) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("TQA", "\nChoice list: \nA. w1\nB. w2\nYour answer is: "),
        ("GPR1200", "\nChoice list: \nw1\nw2\nYour answer is: "),
        ("ALFRED", ""),
    ],
)
def test_a_prompt_has_the_instruction_the_context_and_the_choices(name, ending, tmp_path):
    context = "See {table#3} and <image>{image#1}{image#2}Which?"
    write_set(tmp_path, name, context=context, images_path=["0.png", "1.png", "2.png"])
    prompt, images = truncated(read_set(tmp_path, name)[0], tiny_processor().tokenizer)
    assert prompt == f"Look.\nSee <image> and <image>\n<image>\nWhich?{ending}"
    assert images == [str(tmp_path / name / "images" / f"{number}.png") for number in (2, 0, 1)]


def words(count, word="w1"):
    return " ".join([word] * count)


# The instruction takes 6 of the 4,096 tokens, which leaves 4,090. A word is one token, and an image is 576.
@pytest.mark.parametrize(
    ("texts", "kept", "images"),
    [
        (["w2", "w3", words(2936)], ["w2", "w3", words(2936)], "ab"),  # 2,936 + 2 * 577 fills it exactly.
        (["w2", "w3", words(2937)], ["", "w3", words(2937)], "ab"),
        (["w2", "w3", words(2938)], ["w3", words(2938)], "b"),
        (["w2", words(3514), "w4"], ["", "w4"], "b"),  # Nothing is taken from before a text that is too long.
        (["w2", "w3", words(3515)], [words(3515)], ""),
        (["w2", "w3", f"w4 w5 {words(4089)}"], [f"w5 {words(4089)}"], ""),
    ],
    ids=["all", "first text", "first image", "middle text", "last image", "last text"],
)
def test_truncation_keeps_whole_pieces_from_the_end(texts, kept, images):
    sample = Sample("TQA", "", words(6, "w0"), texts, ["a", "b"], "w1", [])
    expected = f"{words(6, 'w0')}\n{'<image>'.join(kept)}", list(images)
    assert truncated(sample, tiny_processor().tokenizer) == expected


@pytest.mark.parametrize("is_original", [False, True])
def test_the_llama_2_template_leaves_images_in_place(is_original, monkeypatch):
    config, own = tiny_model().config, tiny_processor()
    own = OriginalProcessor(config, own.tokenizer, own.image_processor) if is_original else own
    prompting, template = Prompting.of(1, "llava_llama_2", False), own.chat_template
    chat = prompting.introduced((user_turn("w1<image>w2", [Image.new("RGB", (9, 9))], 1),))
    texts, call = [], type(own).__call__
    monkeypatch.setattr(
        type(own), "__call__", lambda self, text, **rest: texts.extend(text) or call(self, text=text, **rest)
    )
    inputs = chat_inputs(prompting.templated(own), config, [chat])
    assert texts == [f"{SYSTEM}w1<image>w2 [/INST]"]
    assert int((inputs["input_ids"] == config.image_token_id).sum()) == 16
    assert own.chat_template == template != prompting.templated(own).chat_template


@pytest.mark.parametrize(("name", "rows"), [("milebench", 4), ("fastv", 2)])
def test_every_published_score_of_the_two_papers_has_its_row_and_column(name, rows):
    suite = Sweep.build(ROOT / "eval" / f"{name}.yaml", {}, "model")
    arms = {arm.name for arm in list_arms(suite)}
    columns = set(COLUMNS) if name == "milebench" else {task.name for task in suite.tasks}
    assert len(suite.published) == rows
    assert all(row["arm"] in arms and set(row["scores"]) == columns for row in suite.published)


def test_the_suite_prints_our_scores_beside_the_papers(data, checkpoints, monkeypatch, capsys):
    """The model runs, but its answers are replaced by "w1", so that the scores are known."""
    write_set(data, "EgocentricNavigation", ["w1", "w2", "w2"])
    write_set(data, "ALFRED", ["w1 w2 w3"])
    asked, templates, inputs = [], set(), ModelResponder.inputs
    monkeypatch.setattr(ModelResponder, "decode", lambda self, _, settings: asked.append(settings) or "w1")
    monkeypatch.setattr(
        ModelResponder,
        "inputs",
        lambda self, chats: templates.add(self.processor.chat_template) or inputs(self, chats),
    )
    assert main([*SUITE, "--model", checkpoints("llava"), "--data", "sets", "--max-new-tokens", "2"]) == 0
    results, printed = json.loads(Path("out/results.json").read_text()), capsys.readouterr().out
    assert templates == {"llava_llama_2"}
    assert (asked[0]["min_new_tokens"], asked[0]["do_sample"]) == (1, False)
    assert sum(task["items"] for task in results["tasks"]) == 29 + 2
    unpruned, *methods = (arm for arm in results["arms"] if arm["role"] != "control")
    scores = {name: score["value"] for name, score in unpruned["scores"].items()}
    # T-3 is the mean of its sets' 1/3 and 1, and not of its four samples.
    assert scores == pytest.approx(dict.fromkeys(COLUMNS, 1) | {"T-3": 2 / 3, "S-4": (1 + 0.5) / 2})
    assert len(methods) == 3 and all(arm["cache_bytes"] < 0.3 * unpruned["cache_bytes"] for arm in methods)
    assert all(figure in printed for figure in ("66.7", "75.0", "32.2", "31.8", "31.5", "32.5", "Table 1"))

    asked.clear()
    assert main(["eval", "--config", "out/config.yaml", "--out", "out"]) == 0
    assert not asked, "the saved config finds the data again, and every answer is reused"


def test_a_limit_takes_samples_from_each_set_in_lmms_eval_too(data):
    write_set(data, "MMCoQA", ["w10", "w11", "w12"])
    write_set(data, "ALFRED", ["w20", "w21"])
    task = {"task": "milebench_s4", "data": "sets", "max_new_tokens": 2}
    results = evaluate_model(tiny_model(), tiny_processor(), [task], limit=3)
    assert [sample["target"] for sample in results["samples"]["S-4"]] == ["w10", "w20", "w11"]


def edited(old, new):
    def edit(folder):
        (folder / "TQA.json").write_text((folder / "TQA.json").read_text().replace(old, new))

    return edit


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (shutil.rmtree, "lacks 1 of the 29 sets of task milebench: TQA. Each needs a file such as TQA/TQA"),
        (lambda folder: shutil.rmtree(folder.parent), "sets is not a folder"),
        (lambda folder: (folder / "images/1.png").unlink(), "TQA.json, sample 70: cannot open"),
        (lambda folder: (folder / "images/1.png").write_text("?"), "TQA.json, sample 70: "),
        (edited("}]}", ""), "TQA.json is not valid JSON"),
        (edited("meta_data", "about"), "TQA.json: there is no meta_data"),
        (edited("multi-choice", "essay"), "question_type must be multi-choice or open-ended, not 'essay'"),
        (edited('"data": [', '"data": [], "other": ['), "TQA.json holds no samples"),
        (edited('"data": [', '"data": [3, '), "TQA.json, sample 0: there is no task_instance"),
        (edited("choice_list", "choices"), "sample 70: there is no choice_list"),
        (edited('["0.png", "1.png"]', '"0.png"'), "images_path must be of type list, not str"),
        (edited('_id": 1', '_id": 2'), "task_instruction_id is 2, and the set has 2 instructions"),
        (edited('"response": "w1"', '"response": "w3"'), "the response 'w3' is not in choice_list"),
        (edited("table#2", "table#3"), "the context shows image 3, and images_path lists 2"),
    ],
)
def test_a_bad_file_is_named_before_the_model_loads(damage, message, data, checkpoints, monkeypatch, capsys):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the model was loaded"))
    damage(data / "TQA")
    assert main([*SUITE, "--model", checkpoints("llava"), "--data", "sets"]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("variant", "flags", "message"),
    [
        ("llava", [], "name the folder of its sets with --data"),
        ("llava", ["--data", "sets", "--tasks", "milebench_nedle"], "did you mean 'milebench_needle'"),
        ("llava", ["--data", "sets", "--tasks", "milebench:anls"], "metric does not apply"),
        ("llava", ["--data", "sets", "--tasks", "needle"], "--data applies to none of these tasks"),
        ("idefics3", ["--data", "sets", "--tasks", "milebench_s5"], '--system-prompt ""'),
    ],
)
def test_a_bad_command_says_what_to_give(variant, flags, message, data, checkpoints, monkeypatch, capsys):
    monkeypatch.setattr(Checkpoint, "load", lambda *_: pytest.fail("the model was loaded"))
    assert main([*SUITE, "--model", checkpoints(variant), *flags]) != 0
    assert message in capsys.readouterr().err


def test_an_image_that_the_context_never_shows_gets_a_warning(tmp_path):
    write_set(tmp_path, "TQA", context="w5 {image#2}")
    with pytest.warns(VLMPruneWarning, match="never shows, as in .*sample 70"):
        (sample,) = read_set(tmp_path, "TQA")
    assert [Path(image).name for image in sample.images] == ["1.png"]
