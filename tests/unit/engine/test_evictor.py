"""A cache method is given the same things in prefill, in decoding and in compiled decoding."""

from dataclasses import dataclass

import pytest
import torch
from support.tiny import CACHE, assert_close, batch, forward, generate, held_positions, prompt, tiny_model
from transformers import CompileConfig

from vlmprune import prune
from vlmprune.methods import CacheMethod


@dataclass(frozen=True, kw_only=True)
class AcrossHeads(CacheMethod):
    """Uses all that a method is given. It would rank otherwise if axis 1 held more than one layer's heads."""

    needs = ("attention",)

    def observation_window(self, budget, is_prompt):
        return 1

    def query_weights(self, from_end):
        return 3.0 * from_end

    def rescore(self, entries, mass):
        assert mass.shape == entries.index.shape == entries.kinds.shape
        assert entries.tokens_seen.shape == (len(entries.budgets), 1, 1) == (len(mass), 1, 1)
        assert mass.shape[1] == 2 and isinstance(entries.shared, dict)
        return entries.scores + mass.mean(dim=1, keepdim=True)

    def score(self, entries):
        age = entries.tokens_seen - entries.index
        return (entries.scores - 0.01 * age).masked_fill(
            entries.newest(lambda budget: budget // 4), torch.inf
        )


@pytest.mark.parametrize("compiled", [False, True])
def test_decoding_evicts_as_prefill_does_token_by_token(compiled):
    torch.compiler.reset()
    model = prune(tiny_model(), AcrossHeads(budget=0.5))
    inputs = batch(prompt("llava", 40, "image", 20), prompt("llava", 30, "image", 20, seed=1))
    settings = {"compile_config": CompileConfig(True, backend="eager", mode=None)} if compiled else {}
    output = generate(model, inputs, 20, **settings)

    cache, mask = (
        forward(model, inputs, position_ids=inputs["attention_mask"].cumsum(1) - 1)[CACHE],
        inputs["attention_mask"],
    )
    for token, expected in zip(output.sequences[:, -20:-1].T, output.logits[1:], strict=True):
        mask = torch.nn.functional.pad(mask, (0, 1), value=1)
        step = {
            "input_ids": token[:, None],
            "attention_mask": mask,
            "position_ids": mask.sum(1, keepdim=True) - 1,
        }
        with torch.enable_grad():  # which sends even one token through prefill
            assert_close(forward(model, step, cache).logits[:, -1], expected)
    for layer, other in zip(cache.layers, output[CACHE].layers, strict=True):
        assert [held_positions(layer, row) for row in range(2)] == [
            held_positions(other, row) for row in range(2)
        ]
