"""What a pruned model returns can be used as stock's is."""

import copy

import pytest
import torch
from support.tiny import (
    CACHE,
    assert_close,
    batch,
    generate,
    held_positions,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)
from support.zoo import LAYERS

from vlmprune import VLMPruneError, prune

PLANS = [{"method": "fastv", "k": 2}, {"method": "fastv+h2o", "k": 2, "budget": 14}]


@pytest.mark.parametrize("variant", ["llava", "gemma3"])
@pytest.mark.parametrize("plan", [{"method": "fastv", "keep": 1.0}, {"method": "h2o", "budget": 99}])
def test_attention_weights_equal_stocks_where_nothing_is_removed(variant, plan):
    inputs = batch(prompt(variant, 3, "image", 9), prompt(variant, 12), extra_padding=2)
    stock, pruned = (
        generate(model, inputs, output_attentions=True).attentions
        for model in (tiny_model(variant, "eager"), prune(tiny_model(variant, "eager"), **plan))
    )
    torch.testing.assert_close(
        [[x[:, :, -1] for x in step] for step in pruned], [[x[:, :, -1] for x in step] for step in stock]
    )


@pytest.mark.parametrize("plan", PLANS)
def test_a_column_of_attention_weights_is_that_token_of_the_input(plan):
    requests = [prompt("llava", 3, "image", "image", 4), prompt("llava", 2, "image", 3, seed=1)]
    model, inputs = prune(tiny_model(backend="eager"), **plan), batch(*requests)
    steps, before = (
        generate(model, inputs, 4, output_attentions=True).attentions,
        generate(model, inputs, 3)[CACHE],
    )
    assert [[x.shape[2:] for x in step] for step in steps] == [
        [(39, 39)] * LAYERS,
        *([(1, n)] * LAYERS for n in (40, 41, 42)),
    ]
    for row, request in enumerate(requests):
        padding = 39 - len(request)
        for weights, layer in zip(steps[-1], before.layers, strict=True):
            for head, held in enumerate(held_positions(layer, row)):
                assert weights[row, 2 * head, 0].nonzero()[:, 0].tolist() == [padding + x for x in held] + [
                    41
                ]

    # At the cut, the survivors' hidden states are stock's, and so are their weights once renormalised.
    stock = tiny_model(backend="eager")(**batch(requests[1]), output_attentions=True).attentions[2][0]
    kept = torch.ones(21).index_fill_(0, torch.tensor(requests[1].image_positions), 0)
    kept[list(before.report.rows[1].images[0].kept_positions)] = 1
    assert_close(
        steps[0][2][1, :, 18:, 18:], stock * kept / (stock * kept).sum(dim=2, keepdim=True) * kept[:, None]
    )


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("moved", [slice(None), slice(1, 2)], ids=["all", "one"])
def test_a_cache_can_be_moved_and_offloaded(plan, moved):
    model, inputs = prune(tiny_model(), **plan), batch(prompt("llava", 3, "image", "image", 4))
    one = generate(model, inputs)
    cache, turn = one[CACHE], next_turn(one, inputs, prompt("llava"))
    expected = step_logits(generate(model, turn, cache=cache.fork()))
    for layer in cache.layers[moved]:
        layer.keys, layer.values = layer.keys.clone(), layer.values.clone()
        layer.offload()
        layer.prefetch()
    changed = cache.fork()
    changed.layers[1].values = torch.zeros_like(changed.layers[1].values)
    assert_close(step_logits(generate(model, turn, cache=cache)), expected)
    assert not torch.allclose(step_logits(generate(model, turn, cache=changed)), expected, atol=1e-2)


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: setattr(layer, "keys", layer.keys[:, :, :-1]),
        lambda layer: setattr(layer, "values", None),
        lambda layer: layer.crop(-1),
        lambda layer: layer.reset(),
        lambda layer: layer.reorder_cache(torch.tensor([0])),
    ],
)
def test_one_layer_cannot_lose_entries_alone(change):
    layer = generate(prune(tiny_model(), "fastv"), batch(prompt("llava", 3, "image", 4)))[CACHE].layers[1]
    keys = layer.keys.clone()
    with pytest.raises(VLMPruneError, match="the whole cache's crop"):
        change(layer)
    assert torch.equal(layer.keys, keys)


def test_layers_may_be_replaced_by_copies_but_not_by_another_caches():
    model, inputs = prune(tiny_model(), **PLANS[1]), batch(prompt("llava", 3, "image", 4))
    one = generate(model, inputs)
    cache, turn = one[CACHE], next_turn(one, inputs, prompt("llava"))
    later = generate(model, turn, cache=cache.fork())
    cache.layers = [copy.deepcopy(layer) for layer in cache.layers]
    mixed = cache.fork()
    assert_close(step_logits(generate(model, turn, cache=cache)), step_logits(later))
    mixed.layers[1] = later[CACHE].layers[1]
    with pytest.raises(VLMPruneError, match="holds other tokens"):
        generate(model, turn, cache=mixed)


def test_reading_a_cache_in_the_decode_loop_moves_nothing():
    model, checked = prune(tiny_model(), "h2o", budget=14), []

    def read(module, args, output):
        layer = output[CACHE].layers[0]
        if layer.state.unflushed == 6:
            before = layer.buffers[0].clone()
            checked.append((layer.keys.clone(), layer.positions))
            assert torch.equal(layer.buffers[0], before)

    inputs = batch(prompt("llava", 3, "image", 4))
    expected = generate(model, inputs, 7)[CACHE].layers[0]
    with model.register_forward_hook(read):
        generate(model, inputs, 9)
    torch.testing.assert_close(checked, [(expected.keys, expected.positions)], atol=0, rtol=0)
