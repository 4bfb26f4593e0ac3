"""Decoding on a bounded cache compiles to one graph."""

import pytest
import torch
from support.tiny import CACHE, assert_close, batch, generate, held_positions, next_turn, prompt, tiny_model
from transformers import CompileConfig

from vlmprune import VLMPruneError, VLMPruneWarning, prune

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("variant", "plan", "rows"),
    [
        ("llava", {"method": "lookm", "budget": 20, "recent": 0.3}, 1),
        ("idefics3", {"method": "fastv+snapkv", "k": 2, "budget": 0.6, "window": 3}, 2),
        ("qwen3-vl", {"method": "h2o", "budget": 0.6, "pooling": "avg"}, 2),
        ("llava", {"method": "window", "budget": 12, "schedule": "pyramid"}, 1),
    ],
)
def test_one_graph_serves_every_step_and_request_and_changes_nothing(variant, plan, rows):
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        return lambda *tensors: runs.append(1) or graph(*tensors)

    model, config = prune(tiny_model(variant), **plan), CompileConfig(True, backend=backend, mode=None)
    for seed in range(2):
        requests = [prompt(variant, 30, "image", "image", 4, seed=seed), prompt(variant, 20, "image", 9)]
        inputs, turns = batch(*requests[:rows]), [prompt(variant, 5)] * rows
        outputs = [generate(model, inputs, 12, **settings) for settings in ({}, {"compile_config": config})]
        assert_close(*(torch.stack(output.logits) for output in outputs))
        for plain, compiled in zip(*(output[CACHE].layers for output in outputs), strict=True):
            assert held_positions(plain, rows - 1) == held_positions(compiled, rows - 1)
        assert outputs[0][CACHE].report == outputs[1][CACHE].report
        later = [generate(model, next_turn(x, inputs, *turns), 2, cache=x[CACHE]).logits for x in outputs]
        assert_close(*map(torch.stack, later))
    assert (len(graphs), len(runs)) == (1, 2 * 10)


@pytest.mark.parametrize(
    ("variant", "plan", "needed"),
    [
        ("llava", {"method": "fastv"}, "a cache method"),
        ("llava", {"method": "h2o", "decode": "grow"}, "a cache method"),
        ("llava", {"method": "window", "positions": "compact"}, "original positions"),
        ("gemma3", {"method": "h2o"}, "no sliding window"),
    ],
)
def test_steps_whose_shape_changes_are_refused(variant, plan, needed):
    with pytest.raises(VLMPruneError, match=needed):
        generate(
            prune(tiny_model(variant), **plan), batch(prompt(variant, 5)), compile_config=CompileConfig()
        )


def test_compiling_the_whole_forward_runs_it_plainly_and_says_so():
    model, inputs = prune(tiny_model(), "h2o", budget=12), batch(prompt("llava", 3, "image", 4))
    expected = torch.stack(generate(model, inputs).logits)
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.warns(VLMPruneWarning, match="compile_config"):
        assert torch.equal(torch.stack(generate(model, inputs).logits), expected)
