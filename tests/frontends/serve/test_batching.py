"""Requests that join and leave a batch, or reuse earlier work, against `generate` on each alone."""

import random
import warnings

import pytest
import torch
from support.processors import tiny_processor
from support.scheduling import Stepped, content, picture, response, solo
from support.tiny import assert_close, tiny_model
from support.zoo import BUILDS, DECODERS, FIRST_WORD, VARIANTS

from vlmprune import VLMPruneWarning, last_report, prune
from vlmprune.errors import InputError
from vlmprune.serving.local import scheduler

PLANS = {
    "fastv": {"method": "fastv", "k": 2},
    "divprune": {"method": "divprune"},
    "h2o": {"method": "sparsevlm+h2o", "keep": 4, "budget": 14},
    "snapkv": {"method": "snapkv", "budget": 12, "window": 4},
    "lookm": {"method": "lookm", "budget": 0.5},
    "kivi": {"method": "kivi"},
    "auto": {"method": "auto"},
    "visionzip": {"method": "visionzip"},
    "random": {"method": "random", "k": 2},
    "compact": {"method": "divprune", "positions": "compact"},
}
CASES = [(variant, "exact") for variant in VARIANTS]
CASES += [(variant, name) for variant in BUILDS for name in ("fastv", "divprune", "h2o", "auto")]
CASES += [(variant, name) for variant in ("llava", "gemma3") for name in [*PLANS][3:] if name != "auto"]
matrix = pytest.mark.parametrize(("variant", "plan"), CASES)


def words(seed, count):
    return " ".join(f"w{x}" for x in random.Random(seed).choices(range(50), k=count))


def setting_up(variant, plan, **options):
    """The server, and an oracle that shares no model with it. Under `exact` the oracle is the stock model."""
    processor, oracle = tiny_processor(variant), tiny_model(variant)
    if plan != "exact":
        prune(oracle, **PLANS[plan], processor=processor)

    def alone(turns, tokens, **settings):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VLMPruneWarning)  # of prompts that a plan cannot shorten
            return solo(oracle, processor, turns, tokens, **settings)

    alone.model = oracle
    return Stepped(tiny_model(variant), processor, PLANS.get(plan, plan), **options), alone


def assert_equals_solo(job, expected):
    tokens, logits = expected
    response(job)
    assert job.choices[0].tokens == tokens
    found = [delta.logprobs[0][1] for delta in job.deltas if delta.logprobs]
    wanted = [row.log_softmax(dim=0)[token] for row, token in zip(logits, tokens, strict=True)]
    assert_close(torch.tensor(found), torch.stack(wanted)[: len(found)])


@pytest.mark.matrix
@matrix
def test_requests_join_and_leave_a_batch_and_each_equals_its_solo_run(variant, plan):
    server, alone = setting_up(variant, plan)
    requests = [
        ([[picture(0), words(0, 3)]], 30),
        ([[words(1, 9)]], 5),
        ([[words(2, 2), picture(1, (70, 150)), picture(2), words(3, 5)]], 12),
        ([[picture(3), words(4, 1)]], 70),  # past a flush of the sliding layers
    ]
    expected, jobs = [alone(*request) for request in requests], []
    for number, (turns, tokens) in enumerate(requests):
        edited = [x if i % 7 < 6 else 40 for i, x in enumerate(expected[number][0])]
        prediction = {"type": "content", "content": server.runner.processor.decode(edited)}
        drafts = {"prediction": prediction} if number % 3 == 0 else {}
        jobs.append(server.submit(turns, max_tokens=tokens, logprobs=True, **drafts))
        server.advance(number % 2 + 1)
    server.advance()
    for job, own in zip(jobs, expected, strict=True):
        assert_equals_solo(job, own)
    batches = server.scheduler.metrics.registry.get_sample_value
    assert batches("vlmprune_batch_size_sum") > batches("vlmprune_batch_size_count")
    if jobs[3].uses_prediction:
        assert jobs[3].report.drafts.accepted_tokens > 10
    else:
        assert "the prediction was not used" in response(jobs[3])["usage"]["pruning"]["notes"][-1]


@pytest.mark.parametrize("decoder", DECODERS)
def test_every_decoder_can_be_batched(decoder):
    variant, processor = f"llava+{decoder}", tiny_processor()
    server, requests = (
        Stepped(tiny_model(variant), processor),
        [[[picture(x), words(x, x + 1)]] for x in range(3)],
    )
    jobs = [server.submit(turns, max_tokens=9, logprobs=True) for turns in requests]
    server.advance()
    for job, turns in zip(jobs, requests, strict=True):
        assert_equals_solo(job, solo(tiny_model(variant), processor, turns, 9))


@pytest.mark.matrix
@matrix
def test_reuse_changes_no_answer_and_encodes_no_image_twice(variant, plan):
    server, alone = setting_up(variant, plan)
    first = [[picture(0), words(0, 12)]]
    markers = dict.fromkeys(range(FIRST_WORD, FIRST_WORD + 16), -100)  # they would be left out of the text
    said = content(server.answer(first, max_tokens=6, logit_bias=markers))
    reusing = [
        [*first, [said], [words(1, 3)]],  # a later turn
        [*first, [words(2, 4)], [words(1, 3)]],  # with an answer that the client has edited
        [[picture(0), words(3, 2)]],
        first,
        [[words(4, 3), picture(0)]],  # the question comes first
    ]
    calls, family = [], server.runner.family
    part = family.tower("image").layers[0] if family.has_encoder else family.model.model.embed_vision
    hook = part.register_forward_hook(lambda *_: calls.append(1))
    jobs = [server.answer(turns, max_tokens=6, logprobs=True) for turns in reusing]
    hook.remove()
    assert not calls
    others = [[*first, [said], [picture(1), words(5, 2)]], [[picture(1), picture(0), words(0, 12)]]]
    jobs += [server.answer(turns, max_tokens=6, logprobs=True) for turns in others]
    for job, turns in zip(jobs, reusing + others, strict=True):
        assert_equals_solo(job, alone(turns, 6))
        is_retiled = variant == "onevision" and turns in others  # its processor tiles only a lone image
        assert is_retiled or 0 < job.cached_tokens < job.prompt_tokens
        if plan != "exact":
            found, report = response(job)["usage"]["pruning"], last_report(alone.model)
            for name in ("image_tokens_in", "image_tokens_out", "image_tokens_layer_average", "flop_ratio"):
                assert found[name] == pytest.approx(getattr(report, name)), name
    if plan in ("exact", "divprune"):
        assert jobs[0].prompt_tokens - jobs[0].cached_tokens <= 8


def test_other_pixels_another_key_and_a_guessed_word_reuse_nothing():
    server, _ = setting_up("llava", "exact")
    server.answer([[picture(0), "w1"]], max_tokens=2)
    changed = picture(0).copy()
    changed.paste("red", (140, 90, 160, 110))
    assert server.answer([[changed, "w1"]], max_tokens=2).cached_tokens == 0
    assert server.answer([[picture(0), "w1"]], max_tokens=2, api_key="other").cached_tokens == 0
    assert server.answer([[picture(0), "w1"]], max_tokens=2, cache_salt="other").cached_tokens == 0
    server.answer([[secret := words(0, 60)]], max_tokens=2)
    guesses = [" ".join(secret.split()[:count]) + " w60 w60" for count in (5, 20, 35, 50)]
    assert [server.answer([[x]], max_tokens=2).cached_tokens for x in guesses] == [0, 0, 32, 32]


@pytest.mark.parametrize("limit", [0, 40_000])
def test_the_store_keeps_to_its_size_and_forgets_the_oldest(limit):
    server, _ = setting_up("llava", "exact", reuse=limit)
    for number in range(8):
        server.answer([[picture(number), "w1"]], max_tokens=2)
        assert server.runner.reuse.nbytes <= limit
    cached = [server.answer([[picture(x), "w2"]], max_tokens=2).cached_tokens for x in (7, 0)]
    assert cached == [17 if limit else 0, 0]


def test_the_memory_budget_holds_requests_back_and_only_the_oldest_outgrows_it(monkeypatch):
    monkeypatch.setattr(scheduler, "RESERVED_TOKENS", 64)
    server, alone = setting_up("llava", "fastv", memory=(budget := 100_000))
    jobs = [server.submit([[picture(x), "w1"]], max_tokens=230, ignore_eos=True) for x in range(4)]
    most_running = 0
    while not all(job.is_done for job in jobs):
        server.advance(1)
        running = server.scheduler.running
        most_running = max(most_running, len(running))
        assert sum(job.reserved_bytes for job in running[1:]) <= budget
        assert sum(x.cache.nbytes() for job in running[1:] for x in job.continuations) <= budget
    assert most_running == 2
    for number, job in enumerate(jobs):
        assert job.choices[0].tokens == alone([[picture(number), "w1"]], 230)[0]
    with pytest.raises(InputError, match="lower n"):
        server.submit([["w1"]], n=8)


def test_a_cancelled_request_stops_at_once_even_within_its_prompt():
    server, alone = setting_up("llava", "exact")
    kept, dropped = (server.submit([[picture(x), "w1"]], max_tokens=40) for x in range(2))
    server.advance(3)
    dropped.is_cancelled, written = True, len(dropped.deltas)
    early, layers, ran = server.submit([[picture(2), "w1"]]), server.runner.family.tower("image").layers, []
    layers[0].register_forward_hook(lambda *_: setattr(early, "is_cancelled", True))
    layers[1].register_forward_hook(lambda *_: ran.append(1))
    server.advance()
    assert dropped.is_done and len(dropped.deltas) == written and early.is_done and not ran
    assert kept.choices[0].tokens == alone([[picture(0), "w1"]], 40)[0]


def test_one_request_that_cannot_go_on_leaves_the_batch_alone():
    server, alone = setting_up("llava", "exact")
    good, bad = (server.submit([[words(x, 3)]], max_tokens=20) for x in range(2))
    server.advance(2)
    bad.choices[0].sampler.processors.append(lambda ids, scores: scores - torch.inf)
    server.advance()
    assert "no token can follow" in str(bad.error)
    assert good.choices[0].tokens == alone([[words(0, 3)]], 20)[0]


def test_a_request_interrupts_an_audit_which_then_starts_again():
    server, _ = setting_up("llava", "h2o", audit=1)
    turns, auditor, starts = [[picture(0), "w1"]], server.scheduler.auditor, []
    served = server.answer(turns, max_tokens=8).choices[0].tokens
    assert served != solo(tiny_model(), tiny_processor(), turns, 8)[0]

    def on_encoder(*_):
        starts.append(1)
        if len(starts) == 1:
            server.submit([["w1"]], temperature=1, max_tokens=2)

    server.runner.model.model.vision_tower.register_forward_pre_hook(on_encoder)
    for audited in (0, 1):
        server.scheduler._arrival.clear()
        server.scheduler._audit()
        assert (auditor.tally.audited, auditor.tally.changed, len(starts)) == (audited, audited, audited + 1)
        server.advance()
    assert not auditor.waiting


@pytest.mark.parametrize("variant", ["llava", "qwen3.5"])
def test_an_audit_keeps_the_requests_settings(variant):
    server, _ = setting_up(variant, "fastv", audit=1)
    server.answer(
        [[words(0, 4)]], max_tokens=30, frequency_penalty=2, logit_bias={"40": 3}
    )  # nothing to prune
    server.scheduler._arrival.clear()
    server.scheduler._audit()
    assert vars(server.scheduler.auditor.tally) == {"audited": 1, "changed": 0, "numbers_changed": 0}


def test_one_requests_answers_keep_to_the_largest_batch():
    narrow, wide = (setting_up("llava", "exact", answers=x)[0] for x in (2, 16))
    jobs = [x.answer([["w1"]], n=5, max_tokens=9, temperature=1, seed=0) for x in (narrow, wide)]
    assert response(jobs[0])["choices"] == response(jobs[1])["choices"]
    batches = narrow.scheduler.metrics.registry.get_sample_value
    assert batches("vlmprune_batch_size_bucket", {"le": "2.0"}) == batches("vlmprune_batch_size_count")
