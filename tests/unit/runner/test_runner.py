"""The runner gives the model's own results, and measures them."""

import pytest
import torch
from support.tiny import CACHE, batch, generate, prompt, tiny_model

from vlmprune import VLMPruneWarning, last_report, prune
from vlmprune.measure.encoder_cache import EncoderCache
from vlmprune.measure.runner import Runner
from vlmprune.models import family_of
from vlmprune.plan.plan import plan_for_call

INPUTS = batch(prompt("idefics3", 3, (1, 2), 4))


@pytest.mark.parametrize("method", [None, "auto", "tome+mmtok+snapkv"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_result_is_that_of_a_direct_call_and_the_model_is_left_stock(method, cached):
    direct, model = tiny_model("idefics3"), tiny_model("idefics3")
    expected = generate(prune(direct, method) if method else direct, INPUTS, 4)
    runner = Runner(model, encoder_cache=EncoderCache(family_of(model)(model)) if cached else None)
    result = runner.generate(INPUTS, method and plan_for_call(method), max_new_tokens=4, output_logits=True)
    assert torch.equal(torch.stack(result.output.logits), torch.stack(expected.logits))
    assert result.report == (method and last_report(direct))
    assert result.key_value_bytes == sum(2 * layer.keys.nbytes for layer in expected[CACHE].layers)
    assert result.timing.decode_steps == 3
    assert not any("forward" in vars(module) for module in model.modules())


def test_stocks_flops_are_those_that_a_report_compares_with():
    runner = Runner(tiny_model("idefics3"))
    assert runner.forward(INPUTS).flops == runner.forward(INPUTS, plan_for_call("fastv")).report.stock_flops


def test_plans_that_treat_the_encoder_alike_share_one_pass():
    model, passes = tiny_model("idefics3"), []
    model.model.vision_model.register_forward_hook(lambda *_: passes.append(1))
    runner = Runner(model, encoder_cache=EncoderCache(family_of(model)(model), [plan_for_call("scope")]))
    for method, total in [("fastv", 1), ("scope", 1), ("tome", 2), ("tome+h2o", 2), ("mmtok", 2)]:
        runner.forward(INPUTS, plan_for_call(method))
        assert len(passes) == total


def test_warnings_are_kept_with_the_result_until_they_are_shown():
    result = Runner(tiny_model("idefics3")).forward(INPUTS, plan_for_call("evs"))
    with pytest.warns(VLMPruneWarning, match="no frames to compare"):
        result.show_warnings()
