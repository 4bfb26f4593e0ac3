"""The lmms-eval model, from Python and from lmms-eval's own command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lmms_eval.api.instance import Instance
from lmms_eval.models import get_model
from PIL import Image
from support.masking_oracle import MaskingOracle
from support.processors import tiny_processor
from support.tiny import Prompt, assert_close, decoder_of, tiny_model
from support.zoo import FAMILIES

from vlmprune import VLMPruneError, last_report, open_picture, prune
from vlmprune.apps.cli.arguments import DEFAULT_MODEL
from vlmprune.apps.evaluate.plugin import VLMPrune
from vlmprune.evaluate import evaluate_model
from vlmprune.io.images import SAMPLE_IMAGE
from vlmprune.measure.responder import ModelResponder, generate_arguments

TASK = "task: mine\nclass: !function vlmprune.evaluate.LocalTask\nsource: {source}\nmax_new_tokens: 8\n"


def answers(results):
    (samples,) = results["samples"].values()
    return [sample["filtered_resps"][0] for sample in sorted(samples, key=lambda sample: sample["doc_id"])]


def request(kind, *arguments):
    return Instance(kind, (*arguments, 0, "t", "test"), 0, {"task": "t", "doc_id": 0, "repeats": 1})


def plugin(variant="llava", **settings):
    lm = VLMPrune(prune(tiny_model(variant), "fastv", k=2), processor=tiny_processor(variant), **settings)
    lm.task_dict = {"t": {"test": [{"image": Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 9)}]}}
    return lm


@pytest.mark.parametrize("variant", FAMILIES)
@pytest.mark.parametrize("plan", [{"method": "fastv", "k": 1, "keep": 3}, {"method": "snapkv", "budget": 12}])
def test_a_loaded_model_is_evaluated_under_its_plan_in_real_batches(questions, variant, plan):
    model, processor, rows = tiny_model(variant), tiny_processor(variant), []
    task = [{"task": questions, "max_new_tokens": 5}]
    stock = answers(evaluate_model(model, processor, task))
    solo = answers(evaluate_model(prune(model, **plan), processor, task))
    decoder_of(model).register_forward_hook(lambda module, args, output: rows.append(len(output[0])))
    state = torch.get_rng_state()
    assert answers(evaluate_model(model, processor, task, batch_size=4)) == solo != stock
    assert set(rows) == {4, 3}
    assert torch.equal(torch.get_rng_state(), state)
    assert last_report(model).plan.startswith(plan["method"])


def test_a_likelihood_is_the_answers_mean_loss_with_only_the_prompt_choosing():
    lm, continuations = plugin(batch_size=3), [" w5", "w6 w7 w8", lambda doc: "w9 w1"]
    visuals = lambda doc: [doc["image"]]  # noqa: E731
    results = lm.loglikelihood([request("loglikelihood", "w1 w2", text, visuals) for text in continuations])
    processor = lm.responder.processor
    inputs = processor(
        text="user <image> w1 w2 assistant", images=visuals(lm.task_dict["t"]["test"][0]), return_tensors="pt"
    )
    question = Prompt("llava", inputs["input_ids"][0].tolist(), list(inputs["pixel_values"]))
    oracle = MaskingOracle("llava", 2)
    oracle.fastv(question, 0.5)
    for (loss, greedy), text in zip(results, ["w5", "w6 w7 w8", "w9 w1"], strict=True):
        tail = processor.tokenizer.encode(text)
        logits = oracle.logits(question + tail)[len(question) - 1 : -1]
        assert_close(torch.tensor(loss), torch.nn.functional.cross_entropy(logits, torch.tensor(tail)))
        assert greedy == (logits.argmax(dim=1).tolist() == tail)


def test_a_multiple_choice_task_is_scored_through_lmms_eval(questions, tmp_path):
    model, processor = prune(tiny_model(), "fastv"), tiny_processor()
    choices = ["w3", "w4", "w5"]
    lm = VLMPrune(model, processor=processor)
    lm.task_dict = {"t": {"test": [{}]}}
    image = [open_picture("0.png")]
    losses = lm.loglikelihood([request("loglikelihood", "w1", x, lambda doc: image) for x in choices])
    best = losses.index(min(losses))
    rows = [{"image": "0.png", "q": "w1", "gold": gold} for gold in (best, best, best, (best + 1) % 3)]
    Path("rows.json").write_text(json.dumps(rows))
    Path("choice.yaml").write_text(
        "task: choice\ndataset_path: json\ndataset_kwargs: {data_files: {test: rows.json}}\n"
        "test_split: test\n"
        f"output_type: multiple_choice\ndoc_to_visual: image\ndoc_to_text: q\ndoc_to_choice: {choices}\n"
        "doc_to_target: gold\nmetric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]\n"
    )
    results = evaluate_model(model, processor, "choice", include_path=str(tmp_path))
    assert results["results"]["choice"]["acc,none"] == 0.75


@pytest.mark.parametrize("form", ["simple", "chat"])
def test_each_round_is_given_the_answers_before_it(form):
    lm, settings = plugin(), {"max_new_tokens": 3}
    visuals = lambda doc: [doc["image"]]  # noqa: E731

    def text(doc, round_idx, previous_output, previous_round_info):
        return visuals(doc), previous_output[-1], round_idx == 3, previous_output, None

    def messages(doc, round_idx=None, previous_output=("w1",), previous_round_info=None):
        content = [{"type": "image", "url": doc["image"]}, {"type": "text", "text": previous_output[-1]}]
        turn = [{"role": "user", "content": content}]
        return turn if round_idx is None else (turn, round_idx == 3, previous_output, None)

    arguments = ("w1", settings, visuals, text) if form == "simple" else ("", messages, settings)
    (rounds,) = lm.generate_until_multi_round([request("generate_until_multi_round", *arguments)])
    singles = [request("generate_until", asked, settings, visuals) for asked in ["w1", *rounds[:2]]]
    assert rounds == lm.generate_until(singles)
    assert len(set(rounds)) > 1


def test_an_error_is_never_an_empty_answer():
    with pytest.raises(VLMPruneError, match=r"clip\.mp4"):
        plugin().generate_until([request("generate_until", "w1", {}, lambda doc: ["clip.mp4"])])
    with pytest.raises(VLMPruneError, match="did you mean 'keep'"):
        get_model("vlmprune").create_from_arg_string("pretrained=x,method=fastv,kep=0.5")


def test_a_tasks_generation_settings():
    greedy = {"until": ["x"], "temperature": 0, "top_p": 1.0, "do_sample": True, "max_new_tokens": 4}
    assert generate_arguments(greedy) == {"do_sample": False, "max_new_tokens": 4}
    assert generate_arguments({"temperature": 0.7})["do_sample"]
    processor = tiny_processor()
    tokens = torch.tensor(processor.tokenizer.encode("w1 w2 w3"))
    assert ModelResponder(None, processor).decode(tokens, {"until": ["w2"]}) == "w1"


def lmms_eval(model_args, out, launcher=(), extra=()):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "lmms_eval",
        "--model",
        "vlmprune",
        "--model_args",
        model_args,
    ]
    command += ["--tasks", "mine", "--include_path", ".", "--log_samples", "--output_path", out, *extra]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    logged = [json.loads(line) for path in Path(out).rglob("*samples*.jsonl") for line in path.open()]
    return done, [row["filtered_resps"] for row in sorted(logged, key=lambda row: row["doc_id"])]


def flat(logged):
    return [row if isinstance(row, str) else row[0] for row in logged]


@pytest.mark.slow
def test_lmms_evals_command_fails_on_a_bad_option(questions, checkpoints):
    Path("mine.yaml").write_text(TASK.format(source=questions))
    done, _ = lmms_eval(f"pretrained={checkpoints('llava')},method=fastv,kep=0.5", "out")
    assert done.returncode != 0
    assert "did you mean 'keep'" in done.stderr


@pytest.mark.slow
def test_lmms_evals_command_in_two_processes_gives_the_answers_of_one(questions, checkpoints):
    Path("mine.yaml").write_text(TASK.format(source=questions))
    arguments = (
        f"pretrained={checkpoints('llava')},method=fastv+window,k=1,budget=14,window.positions=compact"
    )
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done, logged = lmms_eval(arguments, "out", launcher)
    assert done.returncode == 0, done.stderr
    model = prune(tiny_model(), "fastv+window", k=1, budget=14, **{"window.positions": "compact"})
    assert flat(logged) == answers(
        evaluate_model(model, tiny_processor(), [{"task": questions, "max_new_tokens": 8}])
    )


@pytest.mark.weights
def test_lmms_evals_command_on_real_weights_keeping_everything_gives_the_unpruned_answers(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    asked = [("Is there a spoon?", "yes"), ("Is there a dog?", "no")]
    rows = [{"image": str(SAMPLE_IMAGE), "question": q, "answer": a, "metric": "yes_no"} for q, a in asked]
    Path("rows.json").write_text(json.dumps(rows))
    Path("mine.yaml").write_text(TASK.format(source="rows.json"))
    arguments = f"pretrained={DEFAULT_MODEL},longest_edge=512,method="
    done, logged = lmms_eval(arguments + "fastv,k=3,keep=1.0", "out", extra=["--batch_size", "2"])
    assert done.returncode == 0, done.stderr
    (results,) = Path("out").rglob("*results.json")
    assert json.loads(results.read_text())["results"]["mine"]["yes_no,none"] == 1
    stock = get_model("vlmprune").create_from_arg_string(arguments + "none").responder
    task = [{"task": "rows.json", "max_new_tokens": 8}]
    assert flat(logged) == answers(evaluate_model(stock.model, stock.processor, task))
