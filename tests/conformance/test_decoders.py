"""A decoder inside LLaVA is judged by its structure, and then pruned exactly."""

import pytest
import torch
from support.cache_oracle import CacheOracle
from support.masking_oracle import MaskingOracle, assert_turn_matches
from support.tiny import (
    Prompt,
    assert_close,
    batch,
    generate,
    kept_positions,
    prompt,
    step_logits,
    tiny_model,
)
from support.zoo import DECODERS

from vlmprune import prune

each_decoder = pytest.mark.parametrize("variant", [f"llava+{decoder}" for decoder in DECODERS])


def requests_for(variant):
    return [prompt(variant, 3, "image", "image", 4), prompt(variant, 2, "image", 3, seed=1)]


@each_decoder
@pytest.mark.parametrize("positions", ["original", "compact"])
def test_fastv_in_a_padded_batch(variant, positions):
    model, requests = prune(tiny_model(variant), "fastv", k=2, positions=positions), requests_for(variant)
    output = generate(model, batch(*requests), 4)
    for row, request in enumerate(requests):
        oracle = MaskingOracle(variant, 2, compact=positions == "compact")
        assert kept_positions(model, row) == oracle.fastv(request, 0.5)
        assert_turn_matches(oracle, request, output, row)


@each_decoder
def test_h2o_through_decoding(variant):
    request = requests_for(variant)[0]
    output = generate(prune(tiny_model(variant), "h2o", budget=14), batch(request), 4)
    oracle, answer = CacheOracle(variant, "h2o", 14), output.sequences[0, -4:-1].tolist()
    expected = [oracle.feed(request)[len(request) - 1]]
    expected += oracle.feed(Prompt(variant, answer, []), answer=True, chunks=[1] * 3).values()
    assert_close(step_logits(output), torch.stack(expected))


@each_decoder
def test_keys_that_are_turned_afresh_are_turned_as_the_layer_would(variant):
    """Within its budget, a cache that renumbers gives every token the position that it had."""
    model, inputs = tiny_model(variant), batch(requests_for(variant)[0])
    stock = step_logits(generate(model, inputs, 3))
    prune(model, "window", budget=99, positions="compact")
    assert_close(step_logits(generate(model, inputs, 3)), stock)


@each_decoder
def test_attention_without_rope(variant):
    request, oracle = requests_for(variant)[1], MaskingOracle(variant, 2)
    model, positions = tiny_model(variant, layers=3), request.image_positions
    oracle.model = tiny_model(variant, "eager", layers=3)
    prune(model, "feather", k=2, keep=5)(**batch(request))
    best = oracle.last_attention_without_rope(request, 1, positions).topk(5).indices
    assert kept_positions(model) == sorted(positions[i] for i in best)
