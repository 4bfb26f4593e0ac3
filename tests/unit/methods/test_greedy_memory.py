"""What `auto` allocates on a long video at true width, counted on tensors that hold no data."""

import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from support.tiny import batch, prompt, tiny_model
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vlmprune import DivPrune, prune
from vlmprune.methods import METHODS, Auto
from vlmprune.methods.selection import image_tokens, merge_rows, select
from vlmprune.methods.tokens.lazy import States
from vlmprune.methods.tokens.loops import launcher
from vlmprune.spans import ImageSpan, Tile

FRAME, WIDTH, MB = 576, 4096, 10**6


class Meter(TorchDispatchMode):
    """The most bytes that are alive at once, of those allocated within it."""

    def __init__(self):
        super().__init__()
        self.alive, self.peak = {}, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if op is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.zeros(args[0].shape, dtype=args[0].dtype)  # there is nothing to read
        result = op(*args, **kwargs)
        given = {id(x.untyped_storage()) for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        for storage in (x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor)):
            if id(storage) not in given and id(storage) not in self.alive:
                self.alive[id(storage)] = storage.nbytes()
                self.peak = max(self.peak, sum(self.alive.values()))
                weakref.finalize(storage, self.alive.pop, id(storage))
        return result


def peak(method, frames, count):
    tokens = frames * FRAME
    images = [ImageSpan((Tile(24, 24, start=i * FRAME),), (i + 1) * FRAME, i) for i in range(frames)]
    embeds = torch.empty(tokens + 40, WIDTH, dtype=torch.bfloat16, device="meta")
    with Meter() as meter:
        states = States(embeds, torch.arange(tokens, device="meta"))
        select(method, image_tokens(images, torch.arange(tokens), states, count, embeds[-40:]))
    return meter.peak


@pytest.mark.parametrize("has_triton", [False, True])
def test_auto_is_small_and_linear(has_triton, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it refuses the meta device
    monkeypatch.setattr(launcher, "uses_triton", lambda _: has_triton)
    monkeypatch.setattr(launcher, "launch", lambda *_, **__: None)  # a kernel allocates nothing
    auto = Auto().choice_for(is_measured=False).for_print(None)
    assert 64 * FRAME * auto.group * 4 < peak(auto, 64, auto.survivors(64 * FRAME)) <= 600 * MB
    peaks = {frames: peak(auto, frames, 16) for frames in (8, 64, 80)}  # few steps, for the test's speed
    # Each further frame adds at most its own pairs, twice over while they are joined into one batch.
    for fewer, more in [(8, 64), (64, 80)]:
        assert peaks[more] - peaks[fewer] <= (more - fewer) * 2.1 * FRAME**2 * 4
    if has_triton:
        assert peak(DivPrune(), 32, 16) > 1300 * MB


@pytest.mark.parametrize("name", ["sparsevlm", "visionzip", "dart", "vispruner", "vidcom2"])
def test_the_baselines_fit_in_as_much_as_auto_may(name, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())
    method, count = METHODS[name](), 64 * FRAME
    images = [ImageSpan((Tile(24, 24, start=i * FRAME),), (i + 1) * FRAME, i) for i in range(64)]
    embeds, empty = (
        torch.empty(count + 40, WIDTH, dtype=torch.bfloat16, device="meta"),
        partial(torch.empty, device="meta"),
    )
    states = States(embeds, torch.arange(count, device="meta"))
    readers = {
        "encoder_attention": lambda: empty(count),
        "encoder_features": lambda: empty(count, 1024),
        "encoder_keys": lambda: empty(count, 64),
        "class_features": lambda: empty(64, 1024),
        "project": lambda features: empty(len(features), WIDTH),
        "keys": lambda: empty(count, 32, 128, dtype=embeds.dtype),
        "question_keys": lambda: empty(40, 32, 128),
        "question_hidden": lambda: empty(40, WIDTH),
        "question_attention": lambda queries: empty(32, len(range(40)[queries]), count),
        "image_embeddings": lambda: states,
        "final_norm": torch.clone,
    }
    given = images, torch.arange(count), states, count // 2, embeds[-40:], empty(count)
    with Meter() as meter:
        select(method, tokens := image_tokens(*given, readers=readers))
        if method.merges:
            merge_rows(method, [(tokens, torch.arange(count // 2))])
    assert 50 * MB < meter.peak <= 600 * MB


def test_the_engine_hands_over_the_states_uncopied():
    sources = []

    class Watched(DivPrune):
        def compare(self, tokens):
            sources.append(tokens.states.source)
            return super().compare(tokens)

    inputs = batch(prompt("llava", 2, "image", "image", 3))
    prune(tiny_model().bfloat16(), Watched(group=16))(**inputs)
    assert [(len(x), x.dtype) for x in sources] == [(inputs["input_ids"].shape[1], torch.bfloat16)]
