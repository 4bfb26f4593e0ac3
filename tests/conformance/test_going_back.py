"""Cropping a cache, for an edited turn or a rejected draft."""

import pytest
import torch
from support.pairwise import pairwise
from support.tiny import (
    CACHE,
    Prompt,
    assert_close,
    batch,
    forward,
    generate,
    held_positions,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)

from vlmprune import VLMPruneError, VLMPruneWarning, last_report, prune

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")


@pytest.mark.parametrize(
    ("variant", "method"),
    pairwise(["llava", "idefics3", "qwen3-vl"], ["divprune", "fastv", "pyramiddrop", "auto"]),
)
def test_a_turn_with_images_can_be_undone_whole(variant, method):
    model, inputs = (
        prune(tiny_model(variant), method),
        batch(prompt(variant, 3, (1, 2), 4), prompt(variant, 5)),
    )
    one = generate(model, inputs)
    cache, seen = one[CACHE], one[CACHE].get_seq_length()
    other = next_turn(one, inputs, prompt(variant, 6, seed=1), prompt(variant, 1, "image", 2, seed=2))
    expected = generate(model, other, cache=cache.fork())
    undone = next_turn(
        one, inputs, prompt(variant, 2, (1, 2), 3, seed=3), prompt(variant, "image", 9, seed=4)
    )
    generate(model, undone, cache=cache)
    cache.crop(seen - cache.get_seq_length())
    assert_close(torch.stack(generate(model, other, cache=cache).logits), torch.stack(expected.logits))
    for layer, same in zip(cache.layers, expected[CACHE].layers, strict=True):
        assert [held_positions(layer, row) for row in range(2)] == [
            held_positions(same, row) for row in range(2)
        ]


def cache_of(**plan):
    """Three words, two images, and a question of six."""
    return prune(tiny_model(), **plan)(**batch(prompt("llava", 3, "image", "image", 6)))[CACHE]


@pytest.mark.parametrize(
    ("plan", "tokens", "warning"),
    [
        ({"method": "fastv"}, 1, "helped fastv choose"),
        ({"method": "cdpruner"}, 6, "helped cdpruner choose"),
        ({"method": "divprune"}, 22, "helped divprune choose"),
        ({"method": "h2o", "budget": 99}, 6, "added their attention"),
        ({"method": "lookm", "budget": 99, "decode": "grow"}, 6, "added their attention"),
    ],
)
def test_cropping_tokens_that_have_had_a_say_warns(plan, tokens, warning):
    cache = cache_of(**plan)
    with pytest.warns(VLMPruneWarning, match=f"{warning}.*image_prefix"):
        cache.crop(-tokens)
    assert cache.get_seq_length() == 41 - tokens


@pytest.mark.parametrize(
    "plan", [{"method": "divprune"}, {"method": "fastv", "keep": 1.0}, {"method": "window", "budget": 99}]
)
def test_a_question_that_had_no_say_can_be_edited(plan):
    edited, cache = batch(prompt("llava", 3, "image", "image") + prompt("llava", 2, seed=1)), cache_of(**plan)
    cache.crop(-6)
    model = prune(tiny_model(), **plan)
    assert_close(step_logits(generate(model, edited, cache=cache)), step_logits(generate(model, edited)))


def test_a_pruned_image_cannot_be_split():
    cache = cache_of(method="divprune")
    with pytest.raises(VLMPruneError, match="inside a pruned image"):
        cache.crop(-16)
    assert cache.get_seq_length() == 41


GROWING = [{"method": "fastv", "k": 2}, {"method": "grid+h2o", "budget": 30, "decode": "grow"}]


def repetitive(variant):
    return batch(prompt(variant, 20, "image", "image") + Prompt(variant, [*range(10, 96), 30, 31], []))


@pytest.mark.parametrize("variant", ["gemma3", "next-mistral"])
@pytest.mark.parametrize("plan", GROWING)
# On transformers 5.17, a stock assistant fails past its own window.
@pytest.mark.parametrize("drafter", ["lookup", pytest.param("assistant", marks=pytest.mark.newest_only)])
def test_drafts_past_a_sliding_window(variant, plan, drafter):
    model, inputs = prune(tiny_model(variant), **plan), repetitive(variant)
    drafts = (
        {"prompt_lookup_num_tokens": 3} if drafter == "lookup" else {"assistant_model": tiny_model(variant)}
    )
    plain, drafted = generate(model, inputs, 25), generate(model, inputs, 25, **drafts)
    assert_close(step_logits(drafted), step_logits(plain))
    turn = next_turn(plain, inputs, prompt(variant, 4))
    later = [generate(model, turn, cache=x[CACHE]) for x in (plain, drafted)]
    assert_close(*map(step_logits, later))
    assert later[0][CACHE].report.cache_entries == later[1][CACHE].report.cache_entries


@pytest.mark.parametrize("plan", GROWING)
def test_a_loop_of_the_users_own_can_record_the_past(plan):
    model, token = prune(tiny_model("gemma3"), **plan), {"input_ids": torch.tensor([[20]])}
    cache = model(**repetitive("gemma3"))[CACHE]
    expected = forward(model, token, cache.fork()).logits
    cache.activate_past_recording()
    for _ in range(3):
        forward(model, {"input_ids": torch.tensor([[40]])}, cache)
    cache.crop(-3)
    assert_close(forward(model, token, cache).logits, expected)


@pytest.mark.parametrize("variant", ["llava", "gemma3"])
def test_a_pruned_assistant_changes_no_answer(variant):
    model, inputs = prune(tiny_model(variant), "fastv"), repetitive(variant)
    assistant = prune(tiny_model(variant), "divprune")
    assisted = generate(model, inputs, 12, assistant_model=assistant)
    assert_close(step_logits(assisted), step_logits(generate(model, inputs, 12)))
    assert last_report(assistant).plan.startswith("divprune")


def test_an_assistant_whose_plan_cannot_run_is_named():
    with pytest.raises(VLMPruneError, match=r"assistant_model is pruned, and h2o.*unprune"):
        generate(tiny_model(), repetitive("llava"), assistant_model=prune(tiny_model(), "h2o"))
