"""Under a plan, a training step has the oracle's loss and gradients, and its answer never chooses."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support import baseline_oracle
from support.masking_oracle import MaskingOracle
from support.tiny import assert_close, batch, kept_positions, prompt, tiny_model
from support.zoo import IMAGE
from torch.nn.functional import cross_entropy
from transformers import Trainer, TrainingArguments

from vlmprune import VLMPruneError, VLMPruneWarning, last_report, prune

ANSWER = 4


@pytest.fixture(autouse=True)
def gradients(no_gradients):
    with torch.enable_grad():
        yield


def labelled(request, answer):
    inputs = batch(request + answer)
    labels = inputs["input_ids"].clone()
    labels[:, : len(request)] = -100
    return {**inputs, "labels": labels}


def with_lora(model):
    torch.manual_seed(0)
    targets = r".*(language_model.*(q_proj|v_proj)|projector.linear_1)"
    return get_peft_model(model, LoraConfig(r=2, target_modules=targets, init_lora_weights=False))


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("method", "checkpoints"), [("fastv", False), ("sparsevlm", False), ("sparsevlm", True)]
)
def test_lora_steps_with_trainer_follow_the_oracle(tmp_path, method, checkpoints):
    request, answer = prompt("llava", 2, "image", "image", 5), prompt("llava", ANSWER, seed=1)
    inputs, oracle = labelled(request, answer), MaskingOracle("llava", 2)
    model, twin = with_lora(tiny_model()), with_lora(oracle.model)
    prune(model, method, keep=5, **({"k": 2} if method == "fastv" else {"first": 12}))
    start, seen = copy.deepcopy(trained(model)), {name: [] for name in trained(model)}
    for name, parameter in trained(model).items():
        parameter.register_hook(lambda gradient, name=name: seen[name].append(gradient.clone()))
    settings = {"max_steps": 3, "learning_rate": 0.05, "lr_scheduler_type": "constant", "optim": "sgd"}
    settings |= {"max_grad_norm": 0, "use_cpu": True, "save_strategy": "no", "per_device_train_batch_size": 1}
    arguments = TrainingArguments(tmp_path, gradient_checkpointing=checkpoints, **settings)
    Trainer(model, arguments, lambda rows: inputs, [{"input_ids": [0]}]).train()

    optimizer = torch.optim.SGD(trained(twin).values(), lr=0.05)
    for step in range(3):
        oracle.dropped, oracle.later, oracle.rewrites = set(), {}, {}
        if method == "fastv":
            oracle.fastv(request, 5)
        else:
            question, cuts = list(range(len(request) - 5, len(request))), [(0, 1, 12), (1, 2, 5)]
            baseline_oracle.follow_sparsevlm(oracle, request, request.image_positions, question, cuts)
        optimizer.zero_grad()
        cross_entropy(oracle.logits(request + answer)[-ANSWER - 1 : -1], torch.tensor(answer.ids)).backward()
        for name, parameter in trained(twin).items():
            assert_close(seen[name][step], parameter.grad)
        optimizer.step()
    assert all(not torch.equal(x, start[name]) for name, x in trained(model).items())


@pytest.mark.parametrize("route", ["model", "backbone"])
def test_without_labels_an_answer_mask_says_where_the_prompt_ends(route):
    model, request = prune(tiny_model(), "fastv", k=2, keep=4).train(), prompt("llava", 2, "image", 5)
    model(**labelled(request, prompt("llava", ANSWER)))
    expected, call = kept_positions(model), model if route == "model" else model.base_model
    for seed in (1, 2):
        inputs = labelled(request, prompt("llava", ANSWER, seed=seed))
        mask = inputs.pop("labels") >= 0
        call(**inputs, answer_mask=mask)
        assert kept_positions(model) == expected
    with pytest.warns(VLMPruneWarning, match="no labels.*answer_mask"):
        call(**inputs)
    assert kept_positions(model) != expected
    with pytest.raises(VLMPruneError, match="answer_mask must be a tensor with the shape"):
        call(**inputs, answer_mask=mask[:, 1:])


@pytest.mark.parametrize("variant", ["llava", "idefics3", "qwen3-vl", "qwen3.5"])
def test_each_turn_of_a_dialogue_prunes_its_own_images_as_in_a_chat(variant):
    oracle, dialogue, answers, expected = MaskingOracle(variant, 2), prompt(variant), [], []
    for seed, parts in enumerate([(3,), (2, "image", 4), (1, (1, 2), "image", 3)]):
        start, dialogue = len(dialogue), dialogue + prompt(variant, *parts, seed=seed)
        expected += oracle.fastv(dialogue, 5, start=start)
        answers += range(len(dialogue), len(dialogue) + ANSWER)
        dialogue += prompt(variant, ANSWER, seed=9 + seed)
    inputs, model = batch(dialogue), prune(tiny_model(variant), "fastv", k=2, keep=5)
    labels = torch.full_like(inputs["input_ids"], -100)
    labels[:, answers] = inputs["input_ids"][:, answers]
    loss = model(**inputs, labels=labels).loss
    assert kept_positions(model) == expected and len(expected) == 10
    assert_close(loss, cross_entropy(oracle.logits(dialogue)[[i - 1 for i in answers]], labels[0, answers]))


@pytest.mark.parametrize("variant", ["llava", "idefics3"])
@pytest.mark.parametrize("labels_on_images", [False, True])
def test_under_labels_on_everything_only_a_method_that_ignores_the_question_prunes(variant, labels_on_images):
    request, model = prompt(variant, 3, (1, 2), 6), prune(tiny_model(variant), "divprune", keep=5)
    inputs = batch(request)
    model(**inputs)
    expected, ids = kept_positions(model), inputs["input_ids"]
    labels = ids.clone() if labels_on_images else ids.masked_fill(ids == IMAGE, -100)
    given, loss = labels.clone(), model(**inputs, labels=labels).loss
    kept, last = kept_positions(model), request.image_positions[-1]
    assert len(kept) == 5 and set(kept) - set(expected) <= {last} and torch.equal(labels, given)
    oracle = MaskingOracle(variant, 0)
    oracle.drop(set(request.image_positions) - set(kept))
    present = [i for i in range(len(request) - 1) if i not in oracle.dropped]
    assert_close(loss, cross_entropy(oracle.logits(request)[present], labels[0, 1:][present]))

    with pytest.warns(VLMPruneWarning, match="labels begin before the first image"):
        prune(model, "fastv", k=2)(**inputs, labels=labels)
    assert last_report(model).image_tokens_out == len(request.image_positions)


@pytest.mark.parametrize(
    ("variant", "method"), [("idefics3", "auto"), ("llava", "tome"), ("qwen3-vl", "pixelprune")]
)
@pytest.mark.parametrize("frozen", [True, False])
def test_a_vision_method_under_gradient_checkpointing(variant, method, frozen, recwarn):
    inputs, found = labelled(prompt(variant, 2, (1, 2), 3), prompt(variant, ANSWER, seed=1)), []
    if variant == "qwen3-vl":
        inputs["pixel_values"][:16] = 0
    for checkpoints in (False, True):
        model = prune(tiny_model(variant), method).train()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(not (frozen and "vis" in name))
        if checkpoints:
            model.gradient_checkpointing_enable()
        model(**inputs, use_cache=False).loss.backward()
        encoder = last_report(model).encoder
        assert encoder.patches_layer_average < encoder.patches_in
        found.append(torch.cat([x.grad.flatten() for x in model.parameters() if x.grad is not None]))
    assert_close(*found)
    assert any("not checkpointed" in str(x.message) for x in recwarn) != frozen
    assert all(
        x.gradient_checkpointing
        for x in model.modules()
        if type(x).__name__.endswith(("EncoderLayer", "Block"))
    )
