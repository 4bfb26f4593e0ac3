"""Measuring where a model reads, against the attention that the stock model returns."""

import pytest
import torch
from support.tiny import assert_close, batch, generate, prompt, tiny_model
from support.zoo import VARIANTS

from vlmprune import Focus, VLMPruneError, last_report, prune
from vlmprune.measure.calibration import Reading, calibrated, measures, observed
from vlmprune.measure.runner import Runner


def test_what_is_observed_is_the_stock_attention():
    request, model = prompt("llava", 3, "image", 2, "image", 4), tiny_model(backend="eager")
    steps = generate(model, batch(request), 17, output_attentions=True).attentions
    reading, images = observed(Focus(), Runner(model), batch(request)), request.image_positions
    for layer in range(4):
        of_prompt, *of_answer = (x[layer][0].unflatten(0, (2, 2)).mean(dim=1)[..., images] for x in steps)
        assert_close(reading.asked[layer], of_prompt[:, -32:].sum(dim=1) + 32 * of_prompt[:, -1])
        assert_close(reading.read[layer], torch.stack([x[:, 0] for x in of_answer]))


def test_a_sink_counts_for_nothing_and_a_head_that_looks_ahead_for_most():
    places = torch.eye(10)
    stares, reads = places[[0] * 5, None].repeat(1, 2, 1), places[[3, 4, 5, 6, 7], None].repeat(1, 2, 1)
    asked = torch.stack([places[0], places[3:8].sum(dim=0)])
    shares, heads = measures(Reading([asked, asked.flip(0)], [stares, reads]))
    assert shares.tolist() == [0, 1]
    assert_close(torch.stack(heads), torch.tensor([[0.0, 1], [1, 0]]))


@pytest.mark.parametrize("variant", [x for x in ("idefics3", "qwen3.5", "gemma4") if x in VARIANTS])
def test_the_result_fits_recurrent_layers_and_shared_keys(variant):
    model, inputs = tiny_model(variant), batch(prompt(variant, 3, "image", "image", 4))
    method = calibrated(Focus(budget=20), Runner(model), [inputs])
    generate(prune(model, method), inputs)
    report = last_report(model)
    assert report.cache_bytes < report.stock_cache_bytes and "layer_shares=" in report.plan


def test_answers_that_show_nothing_are_refused():
    model, inputs = tiny_model(), batch(prompt("llava", 3, "image", 4))
    with pytest.raises(VLMPruneError, match="ask for something longer"):
        calibrated(Focus(), Runner(model), [batch(prompt("llava", 6))])
    model.generation_config.eos_token_id = int(generate(model, inputs, 1).sequences[0, -1])
    with pytest.raises(VLMPruneError, match="ask for something longer"):
        calibrated(Focus(), Runner(model), [inputs])
