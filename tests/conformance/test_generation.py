"""What people do with a model keeps working under a plan."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support.masking_oracle import MaskingOracle
from support.pairwise import pairwise
from support.tiny import (
    CACHE,
    TOKEN_TYPES,
    Prompt,
    assert_close,
    batch,
    decoder_of,
    forward,
    generate,
    held_positions,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)
from support.zoo import FAMILIES, VARIANTS
from transformers import DynamicCache, GenerationConfig

from vlmprune import VLMPruneError, VLMPruneWarning, last_report, prune, pruned, unprune

PLANS = {
    "fastv": {"method": "fastv", "k": 2, "keep": 0.25},
    "random": {"method": "random", "keep": 0.25},
    "h2o": {"method": "h2o", "budget": 14},
    "fastv+snapkv": {"method": "fastv+snapkv", "k": 2, "budget": 20},
}
BY_COLUMN = ("input_ids", "attention_mask", *TOKEN_TYPES)
each_plan = pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
every_variant = pytest.mark.parametrize("variant", VARIANTS)
each_family = pytest.mark.parametrize("variant", FAMILIES)


def request(variant="llava", seed=0):
    return prompt(variant, 3, "image", 2, "image", 4, seed=seed)


def replay(model, question, answer):
    """The log-probability of each answer token, fed one at a time with no help from generate."""
    output, chosen = model(**batch(question)), []
    for token in answer:
        chosen.append(output.logits[0, -1].log_softmax(-1)[token])
        output = forward(model, {"input_ids": torch.tensor([[token]])}, output[CACHE])
    return torch.stack(chosen)


@each_family
@each_plan
@pytest.mark.parametrize("search", [{"num_beams": 3, "length_penalty": 0.0}, {"do_sample": True, "top_k": 0}])
def test_beams_and_samples_score_as_their_own_solo_runs(variant, plan, search):
    model = prune(tiny_model(variant), **plan)
    questions = [request(variant), prompt(variant, 2, "image", 3, seed=1)]
    torch.manual_seed(0)
    output = generate(model, batch(*questions), 6, num_return_sequences=3, **search)
    assert last_report(model).image_tokens_in == 48
    logits = [step.log_softmax(-1) for step in output.logits]
    scores = model.compute_transition_scores(output.sequences, logits, output.get("beam_indices"))
    assert len({tuple(row) for row in output.sequences.tolist()}) == 6
    for row, sequence in enumerate(output.sequences.tolist()):
        assert_close(scores[row], replay(model, questions[row // 3], sequence[-6:]))


@pytest.mark.parametrize("variant", [*FAMILIES, "qwen3-vl", "gemma3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("query", ["last", "all", "text"])
def test_labels_end_the_prompt_and_no_answer_token_chooses(variant, query):
    model = prune(tiny_model(variant), "fastv", k=2, keep=0.25, query=query)
    questions = [request(variant), prompt(variant, 2, "image", 3, seed=1)]
    whole = [question + prompt(variant, 5 + row, seed=9) for row, question in enumerate(questions)]
    inputs = batch(*whole, side="right")
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    losses = []
    for row, (question, both) in enumerate(zip(questions, whole, strict=True)):
        labels[row, : len(question)] = -100
        oracle = MaskingOracle(variant, 2)
        oracle.fastv(question, 0.25, query)
        logits = oracle.logits(both)[len(question) - 1 : -1]
        losses += torch.nn.functional.cross_entropy(
            logits, torch.tensor(both.ids[len(question) :]), reduction="none"
        )
    assert_close(model(**inputs, labels=labels).loss, torch.stack(losses).mean())


def test_labels_on_the_prompt_leave_nothing_to_prune_and_say_so():
    model, inputs = tiny_model(), batch(request())
    stock = model(**inputs, labels=inputs["input_ids"]).loss
    with pytest.warns(VLMPruneWarning, match="-100"):
        assert prune(model, "fastv")(**inputs, labels=inputs["input_ids"]).loss == stock
    assert "first label" in last_report(model).reason


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradients_are_the_same_under_checkpointing(reentrant):
    inputs = batch(request() + prompt("llava", 3))
    labels = inputs["input_ids"].clone()
    labels[:, :-3] = -100
    gradients = []
    for checkpointing in (False, True):
        model = prune(tiny_model(), "fastv", k=2).train()
        if checkpointing:
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.enable_grad():
            model(**inputs, labels=labels).loss.backward()
        gradients.append(decoder_of(model).layers[0].self_attn.q_proj.weight.grad)
    assert gradients[0].abs().max() > 1e-3
    assert_close(*gradients)


@each_plan
def test_a_cache_continues_under_any_autograd_mode(plan):
    model, token = prune(tiny_model(), **plan), {"input_ids": torch.tensor([[20]])}

    def run(modes):
        cache = model(**batch(request()))[CACHE]
        for mode in modes:
            with mode():
                logits = forward(model, token, cache).logits
        return logits

    modes = [torch.inference_mode] * 2 + [torch.no_grad] * 2 + [torch.enable_grad] * 2 + [torch.no_grad]
    assert_close(run(modes), run([torch.no_grad] * len(modes)))


@pytest.mark.parametrize("variant", [*FAMILIES, "next-vicuna", "qwen3-vl", "gemma3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("plan", [PLANS["fastv"], PLANS["random"]])
def test_greedy_decoding_without_a_cache_gives_the_same_tokens(variant, plan):
    model, inputs = (
        prune(tiny_model(variant), **plan),
        batch(request(variant), prompt(variant, 2, "image", 3)),
    )
    with_cache, without = generate(model, inputs), generate(model, inputs, use_cache=False)
    assert_close(torch.stack(without.logits), torch.stack(with_cache.logits))


@pytest.mark.parametrize("plan", [PLANS["fastv"], {"method": "fastv+h2o", "budget": 20, "decode": "grow"}])
def test_drafted_tokens_do_not_choose_and_are_cropped_away(plan):
    model = prune(tiny_model(), **plan)
    inputs = batch(prompt("llava", 2, "image") + Prompt("llava", [30, 31, 32, 33, 34, 35, 30, 31], []))
    drafted = generate(model, inputs, 10, prompt_lookup_num_tokens=3)
    assert_close(step_logits(drafted), step_logits(generate(model, inputs, 10)))


@pytest.mark.parametrize("variant", ["next-vicuna", "qwen2-vl"])
@pytest.mark.parametrize("settings", [{}, {"use_cache": False}, {"num_beams": 2}], ids=str)
def test_padding_that_generate_infers_is_as_padding_that_is_given(variant, settings):
    model = prune(tiny_model(variant), "fastv")
    inputs = batch(prompt(variant, 9, "image", 4), prompt(variant, 2, "image", 3, seed=1))
    expected, report = generate(model, inputs, **settings), last_report(model)
    del inputs["attention_mask"]
    assert_close(torch.stack(generate(model, inputs, **settings).logits), torch.stack(expected.logits))
    assert last_report(model) == report


def test_guidance_runs_its_side_calls_without_taking_over_the_report():
    model = prune(tiny_model(), "fastv")
    generate(model, batch(request()), guidance_scale=2.0)
    assert (last_report(model).image_tokens_in, last_report(model).image_tokens_out) == (32, 16)


@pytest.mark.parametrize(
    ("variant", "plan", "backend", "dtype"),
    pairwise(FAMILIES, PLANS.values(), ["eager", "sdpa"], [torch.float16, torch.bfloat16]),
)
def test_half_precision(variant, plan, backend, dtype):
    inputs = batch(request(variant), prompt(variant, 2, "image", 3))
    exact = generate(prune(tiny_model(variant, backend), **plan), inputs)
    model = prune(tiny_model(variant, backend).to(dtype), **plan)
    output = generate(model, {**inputs, "pixel_values": inputs["pixel_values"].to(dtype)})
    assert torch.stack(output.logits).isfinite().all()
    assert output[CACHE].layers[-1].keys.dtype == dtype
    assert output[CACHE].layers[-1].keys.shape == exact[CACHE].layers[-1].keys.shape
    assert torch.cosine_similarity(output.logits[0], exact.logits[0]).min() > 0.8


@each_plan
def test_hidden_states_keep_the_length_of_the_input(plan):
    model, question = tiny_model(), request()
    stock = model(**batch(question), output_hidden_states=True).hidden_states
    states = prune(model, **plan)(**batch(question), output_hidden_states=True).hidden_states
    assert [x.shape for x in states] == [x.shape for x in stock]
    kept = {position for image in last_report(model).rows[0].images for position in image.kept_positions}
    assert (
        set((states[-1][0].norm(dim=1) == 0).nonzero()[:, 0].tolist()) == set(question.image_positions) - kept
    )


@every_variant
def test_every_way_of_calling_the_model_prunes(variant):
    model, inputs = prune(tiny_model(variant), "fastv"), batch(request(variant))
    expected = model(**inputs).logits
    assert not torch.equal(expected, model(**inputs, pruning=False).logits)
    ids = inputs.pop("input_ids")
    assert torch.equal(model.forward(ids, **inputs).logits, expected)
    assert torch.equal(model(ids, **inputs, return_dict=False)[0], expected)
    scale = getattr(decoder_of(model).config, "logits_scaling", 1)
    assert torch.equal(model.lm_head(model.model(ids, **inputs).last_hidden_state) / scale, expected)
    assert_close(generate(model, {"inputs": ids, **inputs}, 1).logits[0], expected[:, -1])


@each_plan
def test_a_cache_that_the_caller_brings_is_the_one_filled(plan):
    model, mine = prune(tiny_model(), **plan), DynamicCache()
    assert generate(model, batch(request()), 3, cache=mine)[CACHE] is mine
    assert mine.get_seq_length() == len(request()) + 2
    assert mine.report == last_report(model)
    mine.reset()
    assert generate(unprune(model), batch(request()), 1, cache=mine)[CACHE].layers[-1].keys.shape[2] == len(
        request()
    )


@every_variant
@pytest.mark.parametrize("new_image", [True, False])
def test_a_second_turn_may_bring_the_images_of_the_first_again(variant, new_image):
    model, firsts = prune(tiny_model(variant), "fastv"), [request(variant), prompt(variant, 2, "video", 3)]
    seconds = [prompt(variant, 4), prompt(variant, "image" if new_image else 2, 2, seed=3)]
    inputs = batch(*firsts)
    one = generate(model, inputs)
    only_new = next_turn(one, inputs, *seconds)
    whole = batch(*map(Prompt.__add__, firsts, seconds))
    everything = {**whole, **{k: v for k, v in only_new.items() if k in BY_COLUMN}}
    logits = [torch.stack(generate(model, x, cache=one[CACHE].fork()).logits) for x in (only_new, everything)]
    assert torch.equal(*logits)


@each_plan
def test_no_state_leaks_between_requests_failures_or_threads(plan):
    inputs = [batch(request(seed=seed) + [20] * seed) for seed in range(2)]
    fresh = [torch.stack(generate(prune(tiny_model(), **plan), x).logits) for x in inputs]
    model = prune(tiny_model(), **plan)

    def matches(i):
        logits = torch.stack(generate(model, inputs[i]).logits)
        return torch.equal(logits, fresh[i]) and last_report(model).tokens_per_layer[0] == tokens[i]

    tokens = []
    for x in inputs:
        model(**x)
        tokens.append(last_report(model).tokens_per_layer[0])
    assert all(map(matches, [0, 1, 0]))

    with (
        decoder_of(model).layers[2].register_forward_hook(lambda *_: 1 / 0),
        pytest.raises(ZeroDivisionError),
    ):
        generate(model, inputs[1])
    assert matches(0)

    in_step = threading.Barrier(2, timeout=60)  # both are inside the same layer at once, every time
    with decoder_of(model).layers[1].register_forward_hook(lambda *_: in_step.wait() * 0 or None):
        assert all(ThreadPoolExecutor(2).map(matches, [0, 1]))


def test_a_thread_that_made_no_request_sees_the_models_last():
    model = prune(tiny_model(), "fastv")
    with pytest.raises(VLMPruneError, match="no report yet"):
        last_report(model)
    ThreadPoolExecutor(1).submit(generate, model, batch(request())).result()
    assert last_report(model).image_tokens_in == 32
    model(**batch(prompt("llava", 5)))
    ThreadPoolExecutor(1).submit(generate, model, batch(request())).result()
    assert last_report(model).reason == "the prompt holds no image"


@each_plan
@pytest.mark.parametrize("change", [unprune, lambda model: prune(model, "window", budget=8)])
def test_a_request_keeps_the_plan_that_it_started_with(plan, change):
    model, inputs = prune(tiny_model(), **plan), batch(request())
    expected = step_logits(generate(model, inputs))
    disturbed = generate(model, inputs, logits_processor=[lambda ids, scores: change(model) and scores])
    assert torch.equal(step_logits(disturbed), expected)
    assert torch.equal(
        step_logits(generate(model, inputs)), step_logits(generate(change(tiny_model()), inputs))
    )
    assert ("forward" in vars(model)) == (change is not unprune)


@each_plan
def test_a_plan_for_one_call(plan):
    model, inputs = tiny_model(), batch(request())
    stock = step_logits(generate(model, inputs))
    with pruned(model, **plan):
        expected = step_logits(generate(model, inputs))
    prune(model, "grid", keep=2)
    assert torch.equal(step_logits(generate(model, inputs, pruning=plan)), expected)
    assert torch.equal(step_logits(generate(model, inputs, pruning=False)), stock)
    generate(model, inputs)
    assert last_report(model).image_tokens_out == 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_a_pruned_model_is_pruned_on_its_own(duplicate):
    model, inputs = prune(tiny_model(), "fastv"), batch(request())
    twin = duplicate(model)
    expected = model(**inputs).logits
    for parameter in unprune(model).parameters():
        parameter.zero_()
    assert torch.equal(twin(**inputs).logits, expected)
    assert torch.equal(unprune(twin)(**inputs).logits, tiny_model()(**inputs).logits)


def test_a_saved_model_is_stock(tmp_path):
    model, inputs = tiny_model(), batch(request())
    stock = model(**inputs).logits
    prune(model, "fastv").save_pretrained(tmp_path)
    assert "vlmprune" not in (tmp_path / "config.json").read_text()
    assert_close(type(model).from_pretrained(tmp_path)(**inputs).logits, stock)


@pytest.mark.parametrize("where", ["keyword", "argument", "model"])
def test_the_chunk_size_is_read_from_wherever_generate_takes_it(where):
    model, widths = prune(tiny_model(), "h2o", budget=12), []
    decoder_of(model).layers[0].register_forward_pre_hook(lambda layer, args: widths.append(args[0].shape[1]))
    settings = {"max_new_tokens": 2}
    if where == "model":
        model.generation_config.prefill_chunk_size = 16
    else:
        settings["prefill_chunk_size"] = 16
    model.generate(
        **batch(request()),
        **({"generation_config": GenerationConfig(**settings)} if where == "argument" else settings),
    )
    assert widths == [16, 16, 9, 1]
    assert last_report(model).image_tokens_in == 32


@pytest.mark.parametrize(
    "variant",
    ["next-vicuna", "onevision", "qwen2.5-vl", "qwen3-vl", "internvl", "gemma3", "qwen3.5", "gemma4"],
)
def test_beams_in_other_families(variant):
    model = prune(tiny_model(variant), "fastv+h2o", k=1, budget=14)
    questions = [prompt(variant, 3, "image", 4), prompt(variant, 2, "image", 2, seed=1)]
    output = generate(model, batch(*questions), 4, num_beams=2, num_return_sequences=2, length_penalty=0.0)
    logits = [step.log_softmax(-1) for step in output.logits]
    scores = model.compute_transition_scores(output.sequences, logits, output.beam_indices)
    for row, sequence in enumerate(output.sequences.tolist()):
        assert_close(scores[row], replay(model, questions[row // 2], sequence[-4:]))


@pytest.mark.parametrize("variant", ["qwen2-vl", "qwen3-vl"])
def test_mrope_offsets_travel_with_the_cache_past_other_requests_and_a_crop(variant):
    model, first = prune(tiny_model(variant), "fastv", keep=1.0), prompt(variant, 2, (1, 2), 3)
    second = prompt(variant, 2, "image", 2, seed=1)
    expected = tiny_model(variant)(**batch(first + second)).logits[:, len(first) :]
    cache = model(**batch(first + prompt(variant, "video", 2)))[CACHE]
    cache.crop(len(first) - cache.get_seq_length())
    generate(model, batch(prompt(variant, 1, (2, 2), "image", 1)), pruning=False)
    turn = {name: x for name, x in batch(second).items() if name != "attention_mask"}
    assert_close(forward(model, turn, cache).logits, expected)


@pytest.mark.parametrize(
    "plan", [{"method": "fastv+h2o", "budget": 14}, {"method": "snapkv", "budget": 14, "decode": "grow"}]
)
def test_looking_at_the_cache_between_steps_shows_it_as_it_is_and_changes_nothing(plan):
    model, caches, seen = prune(tiny_model(), **plan), [], []
    inputs = batch(prompt("llava", 3, "image", "image", 4), prompt("llava", 9))
    expected = [generate(model, inputs, tokens) for tokens in (4, 7, 10)]

    def state(cache):
        return [
            held_positions(layer, row) for layer in cache.layers for row in range(2)
        ], cache.report.cache_entries

    def look(ids, scores):
        if len(caches) in (4, 7, 10):
            seen.append(state(caches[-1]))
        return scores

    with model.register_forward_hook(lambda module, args, output: caches.append(output[CACHE])):
        watched = generate(model, inputs, 10, logits_processor=[look])
    assert seen == [state(output[CACHE]) for output in expected]
    assert_close(torch.stack(watched.logits), torch.stack(expected[-1].logits))
