"""Where an accelerator takes another path than the CPU, it gives the same results."""

from types import SimpleNamespace

import pytest
import torch
from support.pretend import GPU, Pretend, put
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    generate,
    held_positions,
    next_turn,
    prompt,
    tiny_model,
)
from torch.utils._pytree import tree_map_only
from transformers.generation import utils as generation

from vlmprune import prune
from vlmprune.engine.attention import blocks
from vlmprune.engine.attention.scores import Attention
from vlmprune.engine.kv import sliding
from vlmprune.methods.cache import merging

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")


def ragged(variant):
    return batch(prompt(variant, 30, "image", "image", 4), prompt(variant, 40, "image", 9, seed=1))


def two_turns(model, variant, place=lambda inputs: inputs):
    inputs = place(ragged(variant))
    first = generate(model, inputs, 8)
    first.sequences = first.sequences.cpu()
    turn = next_turn(first, ragged(variant), prompt(variant, 5), prompt(variant, "image", 3))
    second = generate(model, place(turn), 4, cache=first[CACHE])
    held = [held_positions(layer, row) for layer in second[CACHE].layers for row in range(2)]
    return torch.stack([x.cpu() for x in (*first.logits, *second.logits)]), held


@pytest.mark.parametrize(
    ("variant", "backend", "plan"),
    [
        ("llava", "sdpa", {"method": "lookm", "budget": 0.7, "merge": "weighted", "recent": 0.1}),
        ("llava", "eager", {"method": "grid+focus", "k": 2, "budget": 0.5}),
        ("gemma3", "sdpa", {"method": "h2o", "budget": 0.5, "schedule": "pyramid", "pooling": "max"}),
        ("qwen2-vl", "sdpa", {"method": "snapkv", "budget": 0.6, "schedule": "middle"}),
    ],
)
def test_large_blocks_and_one_bank_of_layers(variant, backend, plan, monkeypatch):
    monkeypatch.setattr(blocks, "DEVICE_LOGITS", 4000)
    monkeypatch.setattr(merging, "CPU_BLOCK", 7)
    monkeypatch.setattr(merging, "DEVICE_COSINES", 1)
    expected, held = two_turns(prune(tiny_model(variant, backend), **plan), variant)
    model = put(prune(tiny_model(variant, backend), **plan))
    with Pretend():
        logits, found = two_turns(model, variant, put)
    assert_close(logits, expected)
    assert found == held


@pytest.mark.parametrize("plan", [{"method": "grid", "k": 1}, {"method": "lookm", "budget": 0.5}])
def test_eager_attention_on_two_devices_with_a_ragged_batch(plan):
    def move(device):
        return lambda module, args, kwargs: tree_map_only(
            torch.Tensor, lambda x: x.to(device), (args, kwargs)
        )

    expected, held = two_turns(prune(tiny_model(backend="eager"), **plan), "llava")
    model = put(prune(tiny_model(backend="eager"), **plan))
    for layer in decoder_of(model).layers[2:]:  # as accelerate's hooks do
        put(layer, torch.device("cuda", 1)).register_forward_pre_hook(move("cuda:1"), with_kwargs=True)
    decoder_of(model).norm.register_forward_pre_hook(move(GPU), with_kwargs=True)
    with Pretend():
        logits, found = two_turns(model, "llava", put)
    assert_close(logits, expected)
    assert found == held


def random_attention(dtype=torch.float32, size=1.0):
    generator = torch.Generator().manual_seed(0)
    queries, keys = ((size * torch.randn(2, n, 150, 8, generator=generator)).to(dtype) for n in (6, 3))
    index = (torch.arange(150) - torch.tensor([[0], [9]])).clamp(min=-1)[:, None]
    return Attention(queries, keys, index, True, 0.35), index[:, 0] >= 0


def slow_mass(attention, weights):
    keys = attention.keys.double().repeat_interleave(2, dim=1)
    visible = torch.ones(150, 150, dtype=torch.bool).tril() & weights[:, None, None]
    logits = (attention.queries.double() @ keys.mT * attention.scale).masked_fill(~visible, -1e300)
    return (logits.softmax(dim=-1) * weights[:, None, :, None]).sum(dim=2).unflatten(1, (3, 2)).mean(
        dim=2
    ), logits


@pytest.mark.skipif(not blocks.HAS_WIDENING_PRODUCT, reason="this torch multiplies in float32 alone")
def test_sixteen_bit_keys_are_multiplied_as_they_are_and_do_not_overflow():
    attention, weights = random_attention(torch.float16, size=150)
    expected, logits = slow_mass(attention, weights)
    assert logits.max() > torch.finfo(torch.float16).max
    put([attention.queries, attention.keys, attention.index])
    with Pretend() as pretend:
        assert blocks.widens(attention.keys)
        mass = attention.mass(weights).cpu()
    torch.testing.assert_close(mass.double(), expected, atol=1e-2, rtol=0)
    assert pretend.counts["waits"] == 1
    # The real operator takes these arguments.
    half = torch.empty(2, 3, 3, dtype=torch.float16, device="meta")
    assert torch.bmm(half, half, out_dtype=torch.float32).dtype == torch.float32


def test_a_long_prompt_on_a_cpu_is_scored_a_few_heads_at_a_time(monkeypatch):
    monkeypatch.setattr(blocks, "CPU_LOGITS", 2 * 4 * 150 * 128)  # two of the three KV heads
    attention, weights = random_attention()
    expected, logits = slow_mass(attention, weights)
    values = torch.randn_like(attention.keys)
    output = attention.attend(values, weights)
    assert_close(attention.mass(weights), expected)
    slow = (logits.softmax(dim=-1) @ values.double().repeat_interleave(2, dim=1)).transpose(1, 2)
    assert_close(output[weights], slow[weights])


@pytest.mark.parametrize(("backend", "words"), [("sdpa", 20), ("eager", 1)])  # slid, and yet to slide
def test_sliding_layers_in_the_loop_equal_the_steps_taken_one_by_one(backend, words, monkeypatch):
    model = prune(tiny_model("gemma3", backend), "grid", k=1, keep=0.25)
    inputs = batch(prompt("gemma3", 2, "image", 2), prompt("gemma3", words, "image", 9))
    monkeypatch.setattr(sliding, "SLIDING_STEPS", 9)
    steps = 30
    looped = generate(model, inputs, steps)
    monkeypatch.setattr("vlmprune.engine.forward.can_decode", lambda *_: False)
    plain = generate(model, inputs, steps)
    assert_close(torch.stack(looped.logits), torch.stack(plain.logits))
    for a, b in zip(looped[CACHE].layers, plain[CACHE].layers, strict=True):
        assert [held_positions(a, row) for row in range(2)] == [held_positions(b, row) for row in range(2)]


@pytest.mark.skipif(not hasattr(generation, "DeferredStopCheck"), reason="this transformers stops at once")
def test_a_stop_that_is_seen_a_step_late_as_on_mps_is_undone_past_a_sliding_window(monkeypatch):
    model, inputs = prune(tiny_model("gemma3"), "fastv", k=2), batch(prompt("gemma3", 30, "image", 4))
    end = int(generate(model, inputs, 6).sequences[0, -1])
    expected = generate(model, inputs, 20, eos_token_id=end)
    monkeypatch.setattr(generation.DeferredStopCheck, "is_supported", lambda *_, **__: True)
    monkeypatch.setattr(torch, "Event", lambda **_: SimpleNamespace(record=list, synchronize=list))
    late = generate(model, inputs, 20, eos_token_id=end)
    assert torch.equal(late.sequences, expected.sequences)
    assert [held_positions(x) for x in late[CACHE].layers] == [
        held_positions(x) for x in expected[CACHE].layers
    ]
