"""Decoding compiles to one graph, on memory that later requests use again."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    decoder_of,
    generate,
    held_positions,
    keyed_layers,
    next_turn,
    prompt,
    tiny_model,
)
from support.zoo import LAYERS
from transformers import CompileConfig

from vlmprune import VLMPruneError, VLMPruneWarning, prune, unprune
from vlmprune.engine.kv.workspace import _WORKSPACES

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")
newest = partial(pytest.param, marks=pytest.mark.newest_only)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("variant", "plan", "rows"),
    [
        ("llava", {"method": "lookm", "budget": 20, "recent": 0.3}, 1),
        newest("idefics3", {"method": "fastv+snapkv", "k": 2, "budget": 0.6, "window": 3}, 2),
        newest("qwen3-vl", {"method": "h2o", "budget": 0.6, "pooling": "avg"}, 2),
        newest("llava", {"method": "window", "budget": 12, "schedule": "pyramid"}, 1),
        ("gemma3", {"method": "grid+h2o", "budget": 24}, 2),
        ("qwen2-vl", {"method": "fastv", "k": 2}, 2),
        ("qwen3.5", {"method": "fastv", "k": 2}, 2),
        newest("qwen3.5", {"method": "h2o", "budget": 24}, 1),
        newest("gemma4", {"method": "grid+h2o", "budget": 24}, 2),
        newest("llava", {"method": "snapkv", "decode": "grow", "budget": 20, "schedule": "pyramid"}, 1),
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
        for plain, compiled in zip(*(keyed_layers(x[CACHE]).values() for x in outputs), strict=True):
            assert held_positions(plain, rows - 1) == held_positions(compiled, rows - 1)
        reports = [output[CACHE].report for output in outputs]
        assert reports[1].cache_bytes <= reports[0].cache_bytes  # it keeps no capacity for later steps
        assert replace(reports[1], cache_bytes=reports[0].cache_bytes) == reports[0]
        later = [generate(model, next_turn(x, inputs, *turns), 2, cache=x[CACHE]).logits for x in outputs]
        assert_close(*map(torch.stack, later))
    assert (len(graphs), len(runs)) == (1, 2 * 11)


@pytest.mark.parametrize(
    ("variant", "plan", "needed"),
    [
        ("llava", {"method": "window", "positions": "compact"}, "original positions"),
        ("gemma3", {"method": "fastv"}, "has a sliding window"),
    ],
)
def test_steps_whose_shape_changes_are_refused(variant, plan, needed):
    with pytest.raises(VLMPruneError, match=needed):
        generate(
            prune(tiny_model(variant), **plan), batch(prompt(variant, 5)), compile_config=CompileConfig()
        )


@pytest.mark.newest_only
@pytest.mark.parametrize(
    "plan", [{"method": "lookm", "budget": 0.3, "schedule": "pyramid"}, {"method": "grid"}]
)
def test_prompts_of_any_length_need_few_recordings(plan):
    """A CUDA graph is recorded for each set of shapes and addresses of its static inputs."""
    graphs, recordings = [], set()

    def backend(graph, inputs):
        def run(*tensors):
            static = [x for x in tensors if hasattr(x, "_dynamo_static_input_type")]
            assert len(static) > 2 * LAYERS
            recordings.add(tuple((x.shape, x.data_ptr()) for x in static))
            return graph(*tensors)

        graphs.append(graph)
        return run

    model, config, kept = prune(tiny_model(), **plan), CompileConfig(True, backend=backend, mode=None), []
    for words in (420, *range(250, 420, 9)):
        inputs = batch(prompt("llava", 3, "image", words))
        outputs = [generate(model, inputs, 4, **settings) for settings in ({}, {"compile_config": config})]
        assert_close(*(torch.stack(output.logits) for output in outputs))
        kept.append([output[CACHE].layers[-1].keys for output in outputs])
    assert len(graphs) <= 2 and len(recordings) <= 5
    for plain, compiled in kept:  # no later request has written over an earlier one's cache
        assert_close(compiled, plain)
    unprune(model)
    assert decoder_of(model) not in _WORKSPACES


@pytest.mark.newest_only
def test_an_answer_outgrows_its_workspace_and_dynamic_rope_rescales_outside_the_graph():
    model = tiny_model(layers=1)
    config = decoder_of(model).config
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 4.0}
    config.max_position_embeddings = 40
    decoder_of(model).rotary_emb = type(decoder_of(model).rotary_emb)(config)
    inputs, compiled = batch(prompt("llava", 3, "image", 4)), CompileConfig(True, backend="eager", mode=None)
    outputs = [generate(prune(model, "grid"), inputs, 90, **x) for x in ({}, {"compile_config": compiled})]
    assert_close(*(torch.stack(output.logits) for output in outputs))


def test_a_cache_that_never_fills_is_not_compiled_and_says_so():
    model, inputs = prune(tiny_model(), "h2o", budget=99), batch(prompt("llava", 3, "image", 4))
    with pytest.warns(VLMPruneWarning, match="never reached its budget"):
        generate(model, inputs, compile_config=CompileConfig())


def test_compiling_the_whole_forward_runs_it_plainly_and_says_so():
    model, inputs = prune(tiny_model(), "h2o", budget=12), batch(prompt("llava", 3, "image", 4))
    expected = torch.stack(generate(model, inputs).logits)
    model.forward = torch.compile(model.forward, backend="eager")
    with pytest.warns(VLMPruneWarning, match="compile_config"):
        assert torch.equal(torch.stack(generate(model, inputs).logits), expected)
