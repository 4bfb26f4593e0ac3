"""Within `generate`, a forward on other inputs equals its own run, and leaves the request's as it was."""

import pytest
import torch
from support.pairwise import pairwise
from support.tiny import CACHE, assert_close, batch, forward, generate, prompt, tiny_model

from vlmprune import last_report, prune

PLANS = [{"method": "fastv", "k": 2, "keep": 0.25}, {"method": "scope+h2o", "keep": 0.25, "budget": 14}]


def contrasts(variant, request):
    inputs = batch(request)
    hidden = inputs["attention_mask"].clone()
    hidden[:, :2] = 0
    return {
        "text of the same length": batch(prompt(variant, len(request), seed=2)),
        "another layout": batch(prompt(variant, 9, "image", 2, seed=3)),
        "other pixels": {**inputs, "pixel_values": inputs["pixel_values"].flip(-1)},
        "no pixels": {name: inputs[name] for name in ("input_ids", "attention_mask")},
        "a longer question": batch(request + prompt(variant, 3, seed=4)),
        "a masked start": {**inputs, "attention_mask": hidden},
        "two rows": batch(request, request),
        "the prompt itself": inputs,
    }


KINDS = list(contrasts("llava", prompt("llava", 3, "image", 4)))


def two_steps(model, inputs):
    output = model(**inputs, use_cache=True)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)
    step = {"input_ids": torch.full((len(mask), 1), 20), "attention_mask": mask}
    return torch.cat([output.logits[:, -1:], forward(model, step, output[CACHE]).logits], dim=1)


@pytest.mark.parametrize(
    ("variant", "kind", "plan", "when"),
    pairwise(["llava", "idefics3", "qwen2-vl", "gemma3"], KINDS, PLANS, ["first", "between"]),
)
def test_a_contrast_pass(variant, kind, plan, when):
    model, request, seen = prune(tiny_model(variant), **plan), prompt(variant, 3, "image", 4), []
    contrast = contrasts(variant, request)[kind]
    alone, expected = two_steps(model, contrast), generate(model, batch(request))
    report = last_report(model)

    def between(ids, scores):
        seen.append(two_steps(model, contrast))
        return scores

    def first(model, input_ids, logits_processor, stopping_criteria, generation_config, **rest):
        between(None, None)
        return model._sample(input_ids, logits_processor, stopping_criteria, generation_config, **rest)

    settings = {"custom_generate": first} if when == "first" else {"logits_processor": [between]}
    output = generate(model, batch(request), **settings)
    assert_close(torch.stack(seen), alone.expand(len(seen), -1, -1, -1))
    assert_close(torch.stack(output.logits), torch.stack(expected.logits))
    assert output[CACHE].report == report
    assert last_report(model) == report


def test_a_loop_that_never_runs_the_prompt_still_leaves_a_report():
    model, other = prune(tiny_model(), "fastv"), batch(prompt("llava", 2, "image", "image", 2))
    generate(
        model, batch(prompt("llava", 3, "image", 4)), custom_generate=lambda model, *_, **__: model(**other)
    )
    assert (last_report(model).image_tokens_in, last_report(model).image_tokens_out) == (32, 16)


def test_in_a_loop_without_a_cache_the_answer_does_not_choose():
    model, inputs = prune(tiny_model(), **PLANS[0]), batch(prompt("llava", 3, "image", 4))

    def greedy(model, input_ids, **_):
        for _ in range(5):
            logits = model(input_ids=input_ids, pixel_values=inputs["pixel_values"], use_cache=False).logits
            input_ids = torch.cat([input_ids, 10 + logits[:, -1:, 10:].argmax(dim=2)], dim=1)
        return logits[:, -1]

    assert_close(generate(model, inputs, custom_generate=greedy), generate(model, inputs).logits[-1])
