"""A cache continues only the conversation that it was built from."""

import pytest
import torch
from support.tiny import CACHE, assert_close, batch, forward, generate, next_turn, prompt, tiny_model
from support.zoo import FIRST_WORD, IMAGE, VARIANTS

from vlmprune import VLMPruneError, VLMPruneWarning, image_prefix, prune

pytestmark = pytest.mark.filterwarnings("error::vlmprune.VLMPruneWarning")
OTHER = "not the start of this prompt"


def assert_runs_afresh(model, inputs, cache, cause, **settings):
    with pytest.warns(VLMPruneWarning, match=f"{OTHER}.*{cause}"):
        output = generate(model, inputs, 2, cache=cache, **settings)
    assert_close(torch.stack(output.logits), torch.stack(generate(model, inputs, 2, **settings).logits))


def changed(inputs, column):
    ids = inputs["input_ids"].clone()
    ids[-1, column] = FIRST_WORD + int(ids[-1, column] == FIRST_WORD)
    return inputs | {"input_ids": ids}


def second_turn(method="divprune", **settings):
    model, inputs = prune(tiny_model(), method), batch(prompt("llava", 3, "image", 4))
    first = generate(model, inputs, suppress_tokens=[IMAGE], **settings)
    return model, first[CACHE], inputs | next_turn(first, inputs, prompt("llava", 5, seed=1))


@pytest.mark.parametrize("method", ["divprune", "fastv", "snapkv", "kivi"])
@pytest.mark.parametrize("column", [0, 20, 23, 26])  # the first turn, and both ends of the cached answer
@pytest.mark.filterwarnings("ignore:(?!the cache was built)")
def test_a_rewritten_conversation_runs_afresh(method, column):
    model, cache, turn = second_turn(method)
    generate(model, turn, cache=cache.fork())
    assert_runs_afresh(model, changed(turn, column), cache, f"token {column} of row 0")


def test_it_is_refused_if_the_call_lacks_the_images_and_the_cache_stays_usable():
    model, cache, turn = second_turn()
    del turn["pixel_values"]
    with pytest.raises(VLMPruneError, match=f"{OTHER}.*all of its images"):
        generate(model, changed(turn, 24), cache=cache)
    with pytest.raises(VLMPruneError, match="pass the whole conversation"):
        generate(model, batch(prompt("llava", 4)), cache=cache)
    assert generate(model, turn, cache=cache)[CACHE].get_seq_length() == 37


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_prefix_knows_its_image(variant):
    model, start = prune(tiny_model(variant), "divprune"), prompt(variant, 3, (1, 2))
    prefix = image_prefix(model, **batch(start + prompt(variant, 4)))
    generate(model, batch(start + prompt(variant, 2, (2, 2), 3, seed=1)), 1, cache=prefix.fork())
    inputs = batch(start + prompt(variant, 5, seed=2))
    name = next(x for x in inputs if x.startswith("pixel_values"))
    inputs[name] = inputs[name].clone()
    inputs[name].view(-1)[7] += 0.01
    assert_runs_afresh(model, inputs, prefix.fork(), "an image differs")


def test_rows_are_followed_when_they_are_reordered():
    model, rows = prune(tiny_model(), "divprune"), [prompt("llava", 3, "image", 4, seed=x) for x in (0, 1)]
    rows[1] = type(rows[1])("llava", rows[0].ids, rows[1].tiles)
    cache = forward(model, batch(*rows))[CACHE]
    swapped = batch(*(x + prompt("llava", 2) for x in rows[::-1]))
    assert_runs_afresh(model, swapped, cache.fork(), "an image differs")
    cache.batch_select_indices(torch.tensor([1, 0]))
    generate(model, swapped, cache=cache)


def test_padding_that_has_moved_is_noticed():
    model, row = prune(tiny_model(), "divprune"), prompt("llava", 3, "image", 4)
    cache = forward(model, batch(row, extra_padding=2))[CACHE]
    inputs = batch(row + prompt("llava", 3), extra_padding=2)
    inputs["attention_mask"][0, [1, 2]] = torch.tensor([1, 0])
    assert_runs_afresh(model, inputs, cache, "padding")


def test_a_cropped_cache_forgets_only_what_was_cropped():
    model, cache, turn = second_turn()
    cache.crop(-3)
    edited = changed(turn, 24)
    generate(model, edited, 1, cache=cache)
    cache.crop(-2)
    generate(model, edited, 1, cache=cache.fork())
    assert_runs_afresh(model, turn, cache, "token 24")


def test_the_other_beams_do_not_continue_the_best_answer():
    model, cache, turn = second_turn(num_beams=3)
    assert_runs_afresh(model, turn, cache, "differs", num_beams=3)


@pytest.mark.parametrize("merged", [False, True])
def test_embeddings_are_compared_with_ids_and_features_with_pixels(merged):
    model, cache, turn = second_turn()

    def embedded(inputs):
        ids, embeds = inputs["input_ids"], model.get_input_embeddings()(inputs["input_ids"]).detach()
        if not merged:
            return {**inputs, "input_ids": None, "inputs_embeds": embeds}
        features = model.get_image_features(inputs["pixel_values"]).pooler_output
        embeds[ids == IMAGE] = torch.cat(list(features)).detach()
        return {"input_ids": ids, "attention_mask": inputs["attention_mask"], "inputs_embeds": embeds}

    generate(model, embedded(turn), cache=cache.fork())
    assert_runs_afresh(model, embedded(changed(turn, 24)), cache.fork(), "token 24")
    other = turn | {"pixel_values": turn["pixel_values"].flip(-1)}
    assert_runs_afresh(model, embedded(other), cache, "an image differs")


def test_a_cache_may_be_reset_before_generate_returns():
    def loop(model, input_ids, **inputs):
        cache = model(input_ids=input_ids, pixel_values=first["pixel_values"])[CACHE]
        cache.reset()
        return input_ids

    first = batch(prompt("llava", 3, "image", 4))
    output = prune(tiny_model(), "divprune").generate(**first, custom_generate=loop, max_new_tokens=2)
    assert torch.equal(output, first["input_ids"])


@pytest.mark.newest_only
def test_ready_made_features_are_compared_too():
    model, cache, turn = second_turn()

    def encoded(pixels):
        text = {name: turn[name] for name in ("input_ids", "attention_mask")}
        with torch.no_grad():
            return text | {"mm_encoder_outputs": {"image": model.get_image_features(pixels)}}

    generate(model, encoded(turn["pixel_values"]), cache=cache.fork())
    assert_runs_afresh(model, encoded(turn["pixel_values"].flip(-1)), cache, "an image differs")
