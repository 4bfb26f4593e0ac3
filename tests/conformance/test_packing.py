"""A packed cache against its slow oracle, and in batches, beams, later turns and crops."""

import pytest
import torch
from numba.core.event import install_recorder
from support.packing_oracle import PackingOracle
from support.pairwise import pairwise
from support.tiny import (
    CACHE,
    Prompt,
    assert_close,
    batch,
    forward,
    generate,
    held_positions,
    kept_positions,
    next_turn,
    prompt,
    step_logits,
    storage_bytes,
    tiny_model,
)
from support.zoo import VARIANTS
from transformers import CompileConfig

from vlmprune import VLMPruneError, image_prefix, last_report, prune
from vlmprune.measure.runner import Runner
from vlmprune.methods.cache import kivi, kivi_cpu
from vlmprune.plan.plan import make_plan

BUILDS = [x for x in ("llava", "idefics3", "qwen3-vl", "gemma3", "qwen3.5", "gemma4") if x in VARIANTS]


def with_images(variant, entries, words, seed=0):
    """A prompt with at least so many image tokens, and words between its images."""
    request = prompt(variant, words, seed=seed)
    while len(request.image_positions) < entries:
        request += prompt(variant, (2, 2), 1, seed=seed + len(request))
    return request + prompt(variant, 3, seed=seed + 1)


def assert_turn(oracle, request, output, row=0, chunks=None):
    answer = output.sequences[row, -len(output.logits) :].tolist()
    first = oracle.feed(request, chunks=chunks)[len(request) - 1]
    later = oracle.feed(Prompt(request.variant, answer[:-1], []), True, [1] * (len(answer) - 1))
    assert_close(step_logits(output, row), torch.stack([first, *later.values()]))
    return Prompt(request.variant, answer[-1:], [])


@pytest.mark.parametrize(
    ("variant", "bits", "read", "backend", "has_numba"),
    pairwise(BUILDS, [2, 3, 4, 8], [1.0, 0.4], ["sdpa", "eager"], [False, True]),
)
def test_two_turns_of_a_ragged_batch(variant, bits, read, backend, has_numba, monkeypatch):
    if not has_numba:
        monkeypatch.setattr(kivi, "_cpu_kernel", lambda: None)
    model = prune(tiny_model(variant, backend), "kivi", bits=bits, read=read)
    firsts = [with_images(variant, 100, 2), with_images(variant, 40, 90, seed=1)]
    seconds = [prompt(variant, 4, seed=2), with_images(variant, 40, 1, seed=3)]
    first = generate(model, inputs := batch(*firsts), 3)
    second = generate(model, next_turn(first, inputs, *seconds), 3, cache=first[CACHE].fork())
    for row in (0, 1):
        oracle = PackingOracle(variant, second[CACHE], row, bits, read)
        last = assert_turn(oracle, firsts[row], first, row)
        assert_turn(oracle, last + seconds[row], second, row)
        assert any(x.block is not None for layer in oracle.entries for head in layer for x in head)


@pytest.mark.parametrize(("variant", "k"), [x for x in [("llava", 2), ("gemma4", 0)] if x[0] in VARIANTS])
def test_after_a_token_method(variant, k):
    model = prune(tiny_model(variant), "grid+kivi", k=k, keep=0.6, read=0.5)
    output = generate(model, batch(request := with_images(variant, 128, 2)), 4)
    dropped = set(request.image_positions) - set(kept_positions(model))
    assert_turn(PackingOracle(variant, output[CACHE], read=0.5, cut=k, dropped=dropped), request, output)


def test_chunks_meet_the_entries_that_earlier_ones_packed():
    model, request = prune(tiny_model(), "kivi", bits=2), with_images("llava", 96, 2)
    output = generate(model, batch(request), 3, prefill_chunk_size=50)
    assert_turn(
        PackingOracle("llava", output[CACHE], bits=2), request, output, chunks=[50, 50, len(request) - 100]
    )


@pytest.mark.parametrize("read", [1.0, 0.3])
def test_a_users_own_loop_gives_what_generate_does(read):
    model, inputs = prune(tiny_model(), "kivi", bits=3, read=read), batch(with_images("llava", 128, 2))
    expected = generate(model, inputs, 5)
    with torch.no_grad():
        steps = [model(**inputs)]
        for token in expected.sequences[0, -5:-1]:
            steps.append(forward(model, {"input_ids": token.view(1, 1)}, steps[-1][CACHE]))
    assert_close(torch.stack([x.logits[0, -1] for x in steps]), step_logits(expected))


@pytest.mark.parametrize("read", [1.0, 0.3])
def test_a_step_unpacks_nothing_unless_it_needs_gradients_and_then_reads_all(read, monkeypatch):
    model, inputs = prune(tiny_model(), "kivi", read=read), batch(with_images("llava", 128, 2))
    with monkeypatch.context() as patch:
        patch.setattr(kivi, "unpack_bits", None)
        generate(model, inputs, 2)
    expected = generate(prune(tiny_model(), "kivi"), inputs, 2)
    cache, weight = model(**inputs)[CACHE], model.model.language_model.layers[-1].self_attn.q_proj.weight
    with torch.enable_grad():
        step = model(input_ids=expected.sequences[:, -2:-1], past_key_values=cache).logits[0, 0]
        assert torch.autograd.grad(step.sum(), weight)[0].any()
    assert_close(step.detach(), step_logits(expected)[1])


def test_a_timed_request_compiles_nothing():
    model, inputs = tiny_model(), batch(with_images("llava", 128, 2))
    kivi_cpu._attender.cache_clear()
    with install_recorder("numba:compile") as compiled:
        counts = []
        model.lm_head.register_forward_hook(lambda *_: counts.append(len(compiled.buffer)))
        Runner(model).generate(
            inputs, make_plan("kivi", None, {"read": 0.5}), max_new_tokens=3, min_new_tokens=3
        )
    assert 0 < counts[0] == counts[2]


def test_a_labelled_answer_meets_the_packed_entries():
    model, request = prune(tiny_model(), "kivi", bits=2), with_images("llava", 64, 2)
    expected = generate(model, batch(request), 4)
    inputs = batch(request + expected.sequences[0, -4:].tolist())
    labels = inputs["input_ids"].masked_fill(torch.arange(len(request) + 4) < len(request), -100)
    assert_close(model(**inputs, labels=labels).logits[0, -5:-1], step_logits(expected))


def test_each_beam_scores_as_its_tokens_do_alone():
    model = prune(tiny_model(), "kivi", bits=2, read=0.5)
    requests = [with_images("llava", 128, 2), with_images("llava", 64, 80, seed=1)]
    settings = {"num_beams": 3, "length_penalty": 0.0, "output_scores": True, "eos_token_id": None}
    beams = generate(model, batch(*requests), 4, **settings)
    for request, ids, score in zip(requests, beams.sequences[:, -4:], beams.sequences_scores, strict=True):
        alone = generate(
            model,
            batch(request),
            4,
            prefix_allowed_tokens_fn=lambda _, x, a=ids, r=request: [a[len(x) - len(r)]],
        )
        assert_close(step_logits(alone).log_softmax(dim=1).gather(1, ids[:, None]).sum(), score)


def test_a_prefix_serves_several_questions_and_a_crop_frees_its_blocks():
    model, start = prune(tiny_model(), "kivi", bits=2), prompt("llava", 2, *["image"] * 4)
    inputs = batch(start + prompt("llava", 5, seed=1))
    prefix = image_prefix(model, **inputs)
    expected = generate(model, inputs, 3, cache=prefix.fork())
    other = generate(model, batch(start + prompt("llava", 1, *["image"] * 5, 2)), 3, cache=prefix.fork())[
        CACHE
    ]
    other.crop(len(start) - other.get_seq_length())
    assert other.nbytes() == prefix.nbytes()
    assert_close(step_logits(generate(model, inputs, 3, cache=other)), step_logits(expected))
    other.crop(2 + 48 - other.get_seq_length())  # in the middle of a block
    assert held_positions(other.layers[0]) == [list(range(50))] * 2


def test_dropping_the_fullest_row_frees_its_blocks():
    model, short = prune(tiny_model(), "kivi"), with_images("llava", 32, 2)
    cache = generate(model, batch(with_images("llava", 128, 2), short), 1)[CACHE]
    cache.batch_select_indices(torch.tensor([1]))
    assert cache.nbytes() == generate(model, batch(short), 1)[CACHE].nbytes()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_the_entries_are_really_packed(bits):
    model = prune(tiny_model(width=128).bfloat16(), "kivi", bits=bits)
    inputs = batch(prompt("llava", 2, *["image"] * 9, 3))
    cache = generate(model, inputs | {"pixel_values": inputs["pixel_values"].bfloat16()}, 1)[CACHE]
    report, entry = last_report(model), 4 * 2 * 2 * 32  # numbers: in 4 layers, keys and values of 2 heads
    whole, slots = 16 + 5, 5 * 149
    assert report.cache_bytes == storage_bytes(cache) == entry * (128 * (bits + 1) // 8 + whole * 2) + slots
    assert (report.stock_cache_bytes, report.cache_entries, report.reason) == (
        entry * 149 * 2,
        (149,) * 4,
        None,
    )


@pytest.mark.parametrize(
    ("variant", "parts", "said"),
    [
        ("llava", [3, "image", 3], "fill no block of 32"),
        ("llava", [40], "holds no image"),
        ("next-mistral", [1, (2, 2), 1], "every layer has a sliding window"),
    ],
)
def test_what_packs_nothing_is_stock_and_says_why(variant, parts, said):
    model, inputs = tiny_model(variant), batch(prompt(variant, *parts))
    stock = step_logits(generate(model, inputs))
    assert torch.equal(step_logits(generate(prune(model, "kivi", read=0.5), inputs)), stock)
    assert said in last_report(model).reason


@pytest.mark.parametrize(
    ("options", "settings", "message"),
    [
        *(({"bits": x}, {}, "bits must be 2, 3, 4 or 8") for x in (1, 5, 4.0, "4", True, 0.25)),
        ({"read": 0}, {}, "read must be a fraction"),
        ({}, {"use_cache": False}, "kivi acts on the cache"),
        ({}, {"compile_config": CompileConfig()}, "not packed"),
        ({"read": 0.5}, {"output_attentions": True}, "read=1.0"),
    ],
)
def test_refusals(options, settings, message):
    with pytest.raises(VLMPruneError, match=message):
        generate(
            prune(tiny_model(backend="eager"), "kivi", **options),
            batch(with_images("llava", 32, 2)),
            **settings,
        )
