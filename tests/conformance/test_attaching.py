"""Other code changes, copies and captures models too. The plan then holds, or an error says why not."""

import copy
from functools import wraps
from unittest.mock import patch

import pytest
import torch
import transformers
from accelerate import cpu_offload
from accelerate.hooks import remove_hook_from_module
from support.tiny import batch, decoder_of, generate, prompt, step_logits, tiny_model

from vlmprune import Family, Tile, VLMPruneError, last_report, prune, pruned, register_family, unprune
from vlmprune.models import FAMILIES

INPUTS = batch(prompt("llava", 3, "image", 4))
PLAN = {"method": "tome+fastv+snapkv", "k": 2, "budget": 12}


def expected(**plan):
    return step_logits(generate(prune(tiny_model(), **plan) if plan else tiny_model(), INPUTS))


def marks(model):
    return [(sorted(vars(x)), len(x._forward_pre_hooks), id(vars(x).get("config"))) for x in model.modules()]


@pytest.fixture
def own_families(monkeypatch):
    monkeypatch.setattr("vlmprune.models.FAMILIES", dict(FAMILIES))


@pytest.mark.parametrize("prune_first", [False, True])
def test_a_plan_outlasts_the_removal_of_offload_hooks(prune_first):
    model = cpu_offload(prune(tiny_model(), **PLAN) if prune_first else tiny_model(), torch.device("cpu"))
    remove_hook_from_module(model if prune_first else prune(model, **PLAN), recurse=True)
    assert torch.equal(step_logits(generate(model, INPUTS)), expected(**PLAN))
    assert torch.equal(step_logits(generate(unprune(model), INPUTS)), expected())


@pytest.mark.parametrize("lost", ["model", "all"])
def test_a_forward_that_would_miss_the_plan_is_refused_until_prune_mends_it(lost):
    model = prune(tiny_model(), **PLAN)
    logits = model(**INPUTS).logits
    for module in [model] if lost == "model" else model.modules():
        module.forward = type(module).forward.__get__(module)
    with pytest.raises(VLMPruneError, match=r"call prune\(\) again"):
        model(**INPUTS)
    assert torch.equal(prune(model, **PLAN)(**INPUTS).logits, logits)


def test_a_replaced_forward_is_noticed_even_if_someone_still_holds_ours():
    model = prune(tiny_model(), **PLAN)
    decoder = decoder_of(model)
    ours, decoder.forward = decoder.forward, type(decoder).forward.__get__(decoder)
    with pytest.raises(VLMPruneError, match=r"call prune\(\) again"):
        generate(model, INPUTS)
    assert torch.equal(step_logits(generate(prune(model, **PLAN), INPUTS)), expected(**PLAN))
    assert ours is not decoder.forward


def test_wrappers_around_ours_go_on_working_through_prune_and_unprune():
    def counted(method):
        return wraps(method)(lambda *args, **kwargs: calls.append(1) or method(*args, **kwargs))

    model, calls = prune(tiny_model(), "grid+window", budget=9), []
    prune(model, "tome")
    for module in model.modules():
        module.forward = counted(module.forward) if "forward" in vars(module) else module.forward
    model.generate = counted(model.generate)
    for plan in (PLAN, {}, PLAN):
        calls.clear()
        assert torch.equal(
            step_logits(generate(prune(model, **plan) if plan else unprune(model), INPUTS)), expected(**plan)
        )
        assert calls


def test_positional_arguments_pass_through_a_wrapper_that_names_none():
    model = prune(tiny_model(), "grid")
    ours, given = model.forward, dict(INPUTS)
    model.forward = lambda *args, **kwargs: ours(*args, **kwargs)
    logits = prune(model, **PLAN)(given.pop("input_ids"), **given).logits
    assert torch.equal(logits, prune(tiny_model(), **PLAN)(**INPUTS).logits)


def test_the_plan_holds_once_a_patch_is_undone():
    model = prune(tiny_model(), **PLAN)
    logits = model(**INPUTS).logits
    with patch.object(model, "forward", wraps=model.forward), pruned(model, "grid"):
        assert not torch.equal(model(**INPUTS).logits, logits)
    assert torch.equal(model(**INPUTS).logits, logits)


@pytest.mark.parametrize(
    "part",
    [
        "",
        ".language_model",
        ".language_model.layers.2",
        ".language_model.layers.1.self_attn",
        ".vision_tower",
        ".multi_modal_projector",
    ],
)
@pytest.mark.parametrize("source", ["another model", "a deep copy"])
def test_the_plan_follows_a_part_that_is_replaced(part, source):
    plan, path = {**PLAN, "method": "tome+scope+snapkv"}, f"model{part}"
    model = prune(tiny_model(), **plan)
    new = (
        tiny_model().get_submodule(path)
        if source == "another model"
        else copy.deepcopy(model.get_submodule(path))
    )
    model.set_submodule(path, new)
    assert torch.equal(step_logits(generate(model, INPUTS)), expected(**plan))
    assert torch.equal(step_logits(generate(unprune(model), INPUTS)), expected())
    assert not any("forward" in vars(x) or x._forward_pre_hooks for x in model.modules())


@pytest.mark.parametrize("part", ["", "model", "model.language_model", "model.vision_tower"])
def test_data_parallel_is_refused_with_what_to_use(part):
    model = prune(tiny_model(), **PLAN)
    with pytest.raises(VLMPruneError, match="DistributedDataParallel"):
        model.get_submodule(part)._replicate_for_data_parallel()
    assert unprune(model).get_submodule(part)._replicate_for_data_parallel()._is_replica


@pytest.mark.parametrize(
    "use",
    [
        lambda model: copy.copy(model)(**INPUTS),
        lambda model: copy.copy(model).forward(**INPUTS),
        lambda model: copy.copy(model.model)(**INPUTS),
        lambda model: generate(copy.copy(model), INPUTS),
        lambda model: prune(copy.copy(model), "grid"),
        lambda model: unprune(copy.copy(model)),
    ],
)
def test_a_shallow_copy_is_refused_and_the_original_goes_on(use):
    model = prune(tiny_model(), **PLAN)
    with pytest.raises(VLMPruneError, match=r"shallow copy.*deepcopy"):
        use(model)
    assert torch.equal(step_logits(generate(model, INPUTS)), expected(**PLAN))


@pytest.mark.parametrize(
    ("decoder", "missing"),
    [
        ("gpt_neox", "GPTNeoXLayer has no self_attn"),
        ("deepseek_v2", "has no k_proj"),
        ("stablelm", "does not pass its ..kwargs on"),
        ("diffllama", "attends more than once"),
        ("doge", "builds a mask of its own"),
        ("gemma2", "soft-capped attention logits"),
        ("gpt_oss", "learned attention sinks"),
    ],
)
def test_a_decoder_of_another_build_is_refused_and_left_as_it_was(decoder, missing):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    text = {"model_type": decoder, "num_hidden_layers": 4, "vocab_size": 96, **sizes}
    config = transformers.LlavaConfig(text_config=text, vision_config=tiny_model().config.vision_config)
    with torch.device("meta"):
        model = transformers.LlavaForConditionalGeneration(config)
    before = marks(model)
    with pytest.raises(VLMPruneError, match=f"cannot be pruned.*{missing}"):
        prune(model, "fastv")
    assert marks(model) == before


def test_any_failure_while_attaching_leaves_the_model_as_it_was(monkeypatch):
    model = tiny_model()
    before = marks(model)
    with monkeypatch.context() as patched, pytest.raises(ZeroDivisionError):
        patched.setattr(
            type(model.model.multi_modal_projector), "register_forward_pre_hook", lambda *_, **__: 1 / 0
        )
        prune(model, **PLAN)
    assert marks(model) == before


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("tool", ["export", "strict export", "trace"])
def test_graph_capture_says_to_unprune(tool):
    model, inputs = prune(tiny_model(), "fastv"), {x: INPUTS[x] for x in ("input_ids", "pixel_values")}
    with pytest.raises(
        Exception if tool == "strict export" else VLMPruneError, match=r"unprune\(\) it first"
    ):
        if tool == "trace":
            torch.jit.trace(model, example_kwarg_inputs=inputs, strict=False)
        else:
            torch.export.export(model, (), inputs, strict=tool == "strict export")
    assert torch.equal(step_logits(generate(model, INPUTS)), expected(method="fastv"))


def test_continuous_batching_is_refused_by_its_name():
    with pytest.raises(VLMPruneError, match="generate_batch"):
        prune(tiny_model(), "fastv").generate_batch([[20, 21, 22]])


@pytest.mark.parametrize(
    ("side", "counts"), [(5, "run of 16 .* tile of 25"), (3, "16 in one row.* expects 9")]
)
def test_a_wrong_tile_names_the_family_and_both_counts(own_families, side, counts):
    @register_family
    class Mine(Family):
        model_classes = ("LlavaForConditionalGeneration",)

        def pictures(self, inputs):
            return [[Tile(side, side)] for _ in inputs["pixel_values"]]

    with pytest.raises(VLMPruneError, match=counts) as raised:
        generate(prune(tiny_model(), "fastv"), INPUTS)
    assert "the mine family" in str(raised.value)


@pytest.mark.parametrize("variant", ["llava", "idefics3", "qwen2-vl"])
def test_an_image_token_id_that_changes_after_prune_is_followed(variant):
    model, inputs = prune(tiny_model(variant), "fastv"), batch(prompt(variant, 3, "image", 4))
    logits = step_logits(generate(model, inputs))
    inputs["input_ids"][inputs["input_ids"] == model.config.image_token_id] = 6
    model.config.image_token_id = model.model.image_token_id = 6
    assert torch.equal(step_logits(generate(model, inputs)), logits)
    assert last_report(model).image_tokens_out == last_report(model).image_tokens_in // 2 > 0
