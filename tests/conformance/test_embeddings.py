"""An image is pruned however it arrives: as pixels, as features, or already within the embeddings."""

from inspect import signature

import pytest
import torch
from support.registry import fits
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    forward,
    generate,
    kept_positions,
    next_turn,
    prompt,
    tiny_model,
)
from support.zoo import VARIANTS, has_deepstack, has_mrope
from transformers import LlavaForConditionalGeneration

from vlmprune import VLMPruneError, image_prefix, last_report, prune

PLAN = {"method": "fastv+snapkv", "k": 2, "keep": 0.25, "budget": 24}
takes_features = pytest.mark.skipif(
    "mm_encoder_outputs" not in signature(LlavaForConditionalGeneration.forward).parameters,
    reason="this transformers takes no ready-made features",
)


def ragged(variant):
    return batch(prompt(variant, 3, (1, 2), 2, "image", 4), prompt(variant, 2, "image", 3, seed=1))


def without(inputs, *starts):
    return {name: value for name, value in inputs.items() if not name.startswith(starts)}


def decoder_inputs(variant, inputs, *names):
    """Those of these that the stock decoder gets."""
    stock, seen = tiny_model(variant), {}
    decoder_of(stock).register_forward_pre_hook(
        lambda module, args, kwargs: seen.update(kwargs), with_kwargs=True
    )
    stock(**inputs)
    return {name: seen[name] for name in names if seen.get(name) is not None}


def merged(variant, inputs):
    """The request with its features written into the embeddings, and no pixels."""
    return {
        **without(inputs, "pixel"),
        **decoder_inputs(variant, inputs, "inputs_embeds", "per_layer_inputs"),
    }


def embedded(model, inputs):
    return {
        **without(inputs, "input_ids"),
        "inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]),
    }


def generates_from_embeddings(model):
    return "inputs_embeds" in signature(model.prepare_inputs_for_generation).parameters


def logits(output):
    return torch.stack(output.logits)


# Deepstack features cannot travel in the embeddings.
@pytest.mark.parametrize("variant", [x for x in VARIANTS if not has_deepstack(x)])
def test_ids_with_embeddings_that_hold_the_image(variant):
    model, inputs = prune(tiny_model(variant), **PLAN), ragged(variant)
    expected, kept = logits(generate(model, inputs)), kept_positions(model)
    if generates_from_embeddings(model):
        assert_close(logits(generate(model, merged(variant, inputs))), expected)
    assert_close(model(**inputs).logits, model(**merged(variant, inputs)).logits)
    assert kept_positions(model) == kept


@pytest.mark.parametrize("variant", VARIANTS)
def test_embeddings_with_pixels_and_no_ids(variant):
    model, inputs = tiny_model(variant), ragged(variant)
    given = embedded(model, inputs) | decoder_inputs(variant, inputs, "per_layer_inputs")

    def run(inputs):
        return logits(generate(model, inputs)) if generates_from_embeddings(model) else model(**inputs).logits

    stock = run(given)
    prune(model, "fastv", keep=1.0)
    assert_close(run(given), stock)

    prune(model, f"{'mmtok' if fits(variant, 'mmtok') else 'fastv'}+snapkv", keep=0.25, budget=24)
    expected, report = run(inputs), last_report(model)
    actual = run(given)
    assert last_report(model) == report
    if not has_mrope(variant):  # without ids, the stock model too numbers image tokens as text
        assert_close(actual, expected)
    model(**given)
    assert last_report(model).rows == report.rows


def test_image_ids_whose_embeddings_are_their_own_are_text():
    model, inputs = prune(tiny_model(), "fastv"), without(batch(prompt("llava", 3, "image", 4)), "pixel")
    generate(model, {**inputs, **embedded(model, inputs)})
    assert last_report(model).reason == "the prompt holds no image"


def test_a_loop_of_the_users_own_may_feed_embeddings_but_not_begin_with_them_alone():
    model, inputs = prune(tiny_model(), **PLAN), batch(prompt("llava", 3, "image", "image", 4))
    token = {"input_ids": torch.tensor([[20]])}
    expected = forward(model, token, model(**inputs)[CACHE]).logits
    assert torch.equal(forward(model, embedded(model, token), model(**inputs)[CACHE]).logits, expected)
    with pytest.raises(VLMPruneError, match="pass input_ids with it"):
        generate(model, without(merged("llava", inputs), "input_ids"))
    with pytest.raises(VLMPruneError, match="pass the pixels"):
        generate(prune(model, "tome"), merged("llava", inputs))


def with_features(variant, inputs):
    encoder = tiny_model(variant).model.get_image_features
    given = {name: value for name, value in inputs.items() if name in signature(encoder).parameters}
    return {**without(inputs, "pixel"), "mm_encoder_outputs": {"image": encoder(**given, return_dict=True)}}


@pytest.mark.parametrize(
    "variant", ["llava", "idefics3", "next-vicuna", "qwen2-vl", "qwen3-vl", "internvl", "gemma3"]
)
@pytest.mark.parametrize("new", [[], ["image"], ["image", (1, 2)]], ids=len)
@takes_features
def test_features_of_images_that_the_cache_holds_are_skipped(variant, new):
    model, first = prune(tiny_model(variant), **PLAN), prompt(variant, 3, "image", 4)
    second = prompt(variant, 2, *new, 3, seed=1)
    one = generate(model, batch(first))
    whole = batch(first + one.sequences[0, len(first) :].tolist() + second)
    expected = logits(generate(model, whole, cache=one[CACHE].fork()))
    given = with_features(variant, whole)
    assert_close(logits(generate(model, given, cache=one[CACHE].fork())), expected)
    assert_close(logits(generate(model, given, cache=one[CACHE].fork())), expected)  # they were not changed
    if new:
        turn = next_turn(one, batch(first), second)
        assert_close(logits(generate(model, with_features(variant, turn), cache=one[CACHE])), expected)


@pytest.mark.parametrize("variant", ["llava", "idefics3", "qwen2-vl"])
@pytest.mark.parametrize("form", ["merged", "embedded", pytest.param("features", marks=takes_features)])
def test_an_image_prefix_from_any_form(variant, form):
    model, inputs = prune(tiny_model(variant), "divprune"), batch(prompt(variant, 3, "image", 4))
    given = {"merged": merged, "features": with_features, "embedded": lambda _, x: embedded(model, x)}[form](
        variant, inputs
    )
    # LLaVA's prefix ends in an image token, which is then kept. Qwen numbers its tokens anew without ids.
    same, cache = (inputs, image_prefix(model, **inputs)) if variant == "llava" else (given, None)
    expected = logits(generate(model, same, cache=cache))
    assert_close(logits(generate(model, given, cache=image_prefix(model, **given))), expected)
    assert last_report(model).reason == "this turn holds no new image"
