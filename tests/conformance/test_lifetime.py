"""Nothing outlives its last reference, even with the cycle collector off."""

import copy
import gc
import pickle
import weakref
from contextlib import suppress

import pytest
import torch
from support.registry import fits, removing
from support.tiny import (
    CACHE,
    batch,
    decoder_of,
    forward,
    generate,
    next_turn,
    prompt,
    step_logits,
    tiny_model,
)
from support.zoo import VARIANTS

from vlmprune import image_prefix, inspect, last_report, prune, unprune
from vlmprune.methods import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict", "ignore:evs found no frames")


@pytest.fixture(autouse=True)
def no_collector():
    gc.disable()
    yield
    gc.enable()


def new_tensor_bytes():
    """Of the tensors made since the last collection. With the collector off, they are all in generation 0."""
    tensors = [x for x in gc.get_objects(generation=0) if type(x) is torch.Tensor]
    return sum({x.untyped_storage().data_ptr(): x.untyped_storage().nbytes() for x in tensors}.values())


class Abort(Exception):
    pass


def abort_at(call):
    calls = iter(range(1, 10**6))

    def hook(*arguments):
        if next(calls) == call:
            raise Abort

    return hook


def requests(model, inputs):
    """Ten requests, half of them aborted: in the encoder, in prefill, in a step, and between steps."""
    yield generate(model, inputs, 4)
    yield generate(model, inputs, 3, num_beams=2)
    yield forward(model, {"input_ids": torch.tensor([[20]])}, model(**inputs)[CACHE])
    one = generate(model, inputs, 1)
    yield generate(model, next_turn(one, inputs, prompt("idefics3", 3)), 2, cache=copy.deepcopy(one[CACHE]))
    layer, encoder_layer = decoder_of(model).layers[2], model.model.vision_model.encoder.layers[1]
    for module, call in [(encoder_layer.mlp, 1), (layer.mlp, 1), (layer, 2), (layer, 4), (model.lm_head, 4)]:
        with module.register_forward_hook(abort_at(call)), suppress(Abort):
            generate(model, inputs, 6)
            pytest.fail("it was not aborted")
        yield None
    with torch.enable_grad():
        yield model(**inputs)


def held_after(rounds, model):
    inputs = batch(prompt("idefics3", 3, (1, 2), 4))
    generate(model, inputs, 1)
    gc.collect(1)
    assert sum(1 for _ in range(rounds) for _ in requests(model, inputs)) == 10 * rounds
    return new_tensor_bytes()


@pytest.mark.parametrize("method", [*METHODS, "tome+novel+h2o"])
def test_no_request_leaves_a_tensor_behind(method):
    assert held_after(1, prune(tiny_model("idefics3"), **removing(method))) == 0


@pytest.mark.newest_only
def test_a_hundred_requests_hold_no_more_than_stocks():
    pruned = prune(tiny_model("idefics3"), **removing("ink+fastv+lookm"))
    assert held_after(10, pruned) <= held_after(1, tiny_model("idefics3"))


def test_the_measure_sees_a_cache_that_is_held():
    model, held = prune(tiny_model("idefics3"), "fastv"), []
    model.register_forward_hook(lambda module, args, output: held.append(output[CACHE]))
    assert held_after(1, model) > 10_000


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_dropped_model_is_freed_though_its_cache_and_report_are_kept(variant):
    method = next(x for x in ("tome+mmtok+h2o", "pixelprune+mmtok+h2o", "fastv+h2o") if fits(variant, x))
    model, inputs = prune(tiny_model(variant), **removing(method)), batch(prompt(variant, 3, "image", 4))
    output, report, prefix = generate(model, inputs), last_report(model), image_prefix(model, **inputs)
    inspect(model, max_new_tokens=2, **inputs)
    parts = [weakref.ref(x) for x in (*model.modules(), *model.parameters())]
    del model
    assert not [type(ref()) for ref in parts if ref() is not None]
    assert output[CACHE].report == report != prefix.report


@pytest.mark.parametrize("change", [unprune, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_so_is_one_that_was_unpruned_or_copied(change):
    model = change(prune(tiny_model(), "tome+fastv"))
    model(**batch(prompt("llava", 3, "image", 4)))
    parts = [weakref.ref(x) for x in model.modules()]
    del model
    assert not any(ref() is not None for ref in parts)


def test_a_method_keeps_its_model_working_as_a_bound_method_would():
    inputs, model = batch(prompt("llava", 3, "image", 4)), prune(tiny_model(), "tome+fastv")
    expected, logits = step_logits(generate(model, inputs)), model(**inputs).logits
    settings = {"max_new_tokens": 5, "return_dict_in_generate": True, "output_logits": True}
    assert torch.equal(
        step_logits(prune(tiny_model(), "tome+fastv").generate(**inputs, **settings)), expected
    )

    generating, forwarding, weight = model.generate, model.forward, weakref.ref(model.lm_head.weight)
    del model
    for _ in range(2):
        assert torch.equal(step_logits(generating(**inputs, **settings)), expected)
        assert torch.equal(forwarding(**inputs).logits, logits)
    del generating, forwarding
    assert weight() is None


@pytest.mark.parametrize("variant", ["llava", "qwen2-vl"])
def test_a_backbone_stays_pruned_when_the_rest_is_dropped(variant):
    model, inputs = prune(tiny_model(variant), "scope"), batch(prompt(variant, 3, "image", 4))
    backbone, expected = model.model, model.model(**inputs).last_hidden_state
    del model
    assert torch.equal(backbone(**inputs).last_hidden_state, expected)
