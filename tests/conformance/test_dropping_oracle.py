"""Dropping blocks before the encoder equals masking their patches there, and removing their tokens after."""

import copy

import numpy as np
import pytest
import torch
from support.dropping_oracle import (
    BLOCK,
    by_pixel,
    dropping_oracle,
    frames_in_a_token,
    patchwork,
    repeats,
    shown,
)
from support.encoder_oracle import stacks_of
from support.masking_oracle import assert_turn_matches
from support.registry import PACKED, fits
from support.scenes import squares_of
from support.tiny import CACHE, assert_close, batch, generate, kept_positions, next_turn, prompt, tiny_model
from support.zoo import VARIANTS, has_frames_with_image_ids, has_video_tokens
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from vlmprune import VLMPruneError, VLMPruneWarning, image_prefix, last_report, prune
from vlmprune.measure.encoder_cache import DiskEncoderCache, EncoderCache
from vlmprune.measure.runner import Runner
from vlmprune.models import family_of
from vlmprune.plan.plan import make_plan


def among(*variants):
    return [x for x in variants if x in VARIANTS]


# One for each way in which an encoder lays its patches out.
LAYOUTS = among("qwen2.5-vl", "qwen3-vl", "glm-ocr", "paddleocr", "rice", "mistral3", "gemma4")
IMAGES = patchwork(5, 6, 0), patchwork(3, 7, 1), patchwork(6, 2, 2)


def repainted(pixels, gone):
    return np.where(by_pixel(gone)[..., None], 255 - pixels, pixels)


def assert_drops(model, request, other, gone):
    """`other` is the request with blocks repainted, and `gone` has an entry for each image token."""
    given, attention = (
        [],
        next(x for x in stacks_of(model)[0][-1].children() if "Attention" in type(x).__name__),
    )
    with attention.register_forward_pre_hook(
        lambda _, args, named: given.append((args or [named["hidden_states"]])[0][..., 0].numel()),
        with_kwargs=True,
    ):
        output = generate(model, batch(request), 2)
    oracle, report = dropping_oracle(request, other), last_report(model)
    assert oracle.dropped == set(np.array(request.image_positions)[gone]) != set()
    assert kept_positions(model) == sorted(set(request.image_positions) - oracle.dropped)
    assert_turn_matches(oracle, request, output)
    assert (report.encoder.patches_in, report.encoder.patches_layer_average) == (
        4 * len(gone),
        4 * sum(~gone),
    )
    class_tokens = len(report.rows[0].images) * (request.variant == "rice")
    assert sum(given) == 4 * sum(~gone) + class_tokens
    assert report.tokens_per_layer[0] == len(request) - sum(gone)


@pytest.mark.parametrize(
    ("variant", "backend"),
    [*((x, "sdpa") for x in PACKED), *((x, "eager") for x in among("mistral3", "gemma4"))],
)
def test_pixelprune_before_a_packed_encoder(variant, backend):
    first, second = IMAGES[:2]
    request = shown(variant, 3, first, 2, second, 3)
    other = shown(variant, 3, repainted(first, repeats(first)), 2, repainted(second, repeats(second)), 3)
    gone = np.concatenate([repeats(x).ravel() for x in (first, second)])
    assert_drops(prune(tiny_model(variant, backend), "pixelprune"), request, other, gone)


@pytest.mark.parametrize(
    "variant", [x for x in LAYOUTS if has_video_tokens(x) or has_frames_with_image_ids(x)]
)
def test_a_block_of_a_video_goes_if_it_repeats_in_all_of_its_frames(variant):
    video, step = np.stack([patchwork(3, 4, seed) for seed in range(4)]), frames_in_a_token(variant)
    gone = np.stack([repeats(np.concatenate(video[i : i + step], axis=2)) for i in range(0, 4, step)])
    request, other = (shown(variant, 3, x, 3) for x in (video, repainted(video, gone.repeat(step, axis=0))))
    assert_drops(prune(tiny_model(variant), "pixelprune"), request, other, gone.ravel())


@pytest.mark.parametrize("variant", among("qwen2.5-vl", "qwen3.5", "lighton-ocr"))
def test_ink_keeps_a_mark_on_noisy_paper_with_the_blocks_around_it(variant):
    page = np.random.default_rng(0).normal(220, 3, (6 * BLOCK, 6 * BLOCK, 3)).astype(np.uint8)
    page[12:16, 36:40] = 20
    gone = np.ones((6, 6), dtype=bool)
    gone[0:3, 3:6] = False
    request, other = (shown(variant, 3, x, 3) for x in (page, repainted(page, gone)))
    assert_drops(prune(tiny_model(variant), "ink", blank=0.1), request, other, gone.ravel())


@pytest.mark.parametrize(
    "variant",
    among("llava", "smolvlm", "next-vicuna", "video-llava", "internvl", "gemma3", "granite-docling"),
)
def test_pixelprune_in_tiles(variant):
    request = prompt(variant, 3, (1, 2), 3)
    other, kept = copy.deepcopy(request), 0
    for seed, (square, twin) in enumerate(zip(squares_of(request), squares_of(other), strict=True)):
        pixels = patchwork(4, 4, seed)
        kept += (~repeats(pixels)).mean()
        for own, values in ((square, pixels), (twin, repainted(pixels, repeats(pixels)))):
            own.copy_(torch.from_numpy(values).permute(2, 0, 1) / 127.5 - 1)
    model, oracle = prune(tiny_model(variant), "pixelprune"), dropping_oracle(request, other)
    output, encoder = generate(model, batch(request), 2), last_report(model).encoder
    assert set(request.image_positions) - set(kept_positions(model)) == oracle.dropped != set()
    assert_turn_matches(oracle, request, output)
    assert encoder.patches_layer_average / encoder.patches_in == pytest.approx(kept / (seed + 1), abs=0.04)


@pytest.mark.parametrize("variant", among("qwen2.5-vl", "qwen3.5", "rice", "mistral3", "gemma4"))
def test_each_row_of_a_batch_gets_its_solo_answer_over_two_turns(variant):
    model = prune(tiny_model(variant), "pixelprune+scope+snapkv", keep=6, budget=16)
    firsts = [shown(variant, 3, IMAGES[0], 1, IMAGES[2], 4), shown(variant, 7), shown(variant, IMAGES[1], 2)]
    seconds = [shown(variant, 3), shown(variant, 1, IMAGES[1], 2), shown(variant, IMAGES[0], 2)]

    def run(rows):
        inputs = batch(*(firsts[i] for i in rows))
        one = generate(model, inputs, 2)
        two = generate(model, next_turn(one, inputs, *(seconds[i] for i in rows)), 2, cache=one[CACHE])
        return torch.stack(one.logits + two.logits, dim=1)

    assert_close(run(range(3)), torch.cat([run([row]) for row in range(3)]))


@pytest.mark.parametrize("variant", LAYOUTS)
def test_beams_chunks_a_prefix_and_stored_features_agree(variant, tmp_path):
    model, inputs = tiny_model(variant), batch(shown(variant, 3, IMAGES[1], 1, IMAGES[2], 4))
    plan, stored = make_plan("pixelprune", None, {}), []
    for _ in range(2):  # the second reads what the first wrote
        runner = Runner(model, encoder_cache=DiskEncoderCache(family_of(model)(model), [], tmp_path, "tiny"))
        stored.append(runner.forward(inputs, plan))
    expected = prune(model, "pixelprune")(**inputs).logits[:, -1]
    for result in stored:
        assert_close(result.output.logits[:, -1], expected)
        assert result.report.to_dict() == last_report(model).to_dict()
    rows = batch(shown(variant, 2, IMAGES[1], 3), shown(variant, IMAGES[2], 4))
    greedy, beams = (generate(model, rows, 1, num_beams=n).logits[0] for n in (1, 2))
    assert_close(beams, greedy.repeat_interleave(2, dim=0))
    assert_close(generate(model, inputs, 1, prefill_chunk_size=19).logits[0], expected)
    assert_close(generate(model, inputs, 1, cache=image_prefix(model, **inputs)).logits[0], expected)


@pytest.mark.parametrize("variant", among("granite-docling", "gemma4-unified"))
def test_stored_features_serve_a_model_with_an_output_class_of_its_own(variant):
    model, inputs = tiny_model(variant), batch(prompt(variant, 3, (1, 2), 3))
    runner = Runner(model, encoder_cache=EncoderCache(family_of(model)(model)))
    assert_close(runner.forward(inputs).output.logits, model(**inputs).logits)


def varlen_attention(module, query, key, value, attention_mask, scaling, **named):
    """FlashAttention's calling convention on a CPU: one row, cut where `cu_seq_lens_q` says."""
    bounds = named.get("cu_seq_lens_q", torch.tensor([0, query.shape[2]]))
    assert attention_mask is None and bounds.diff().max() == named.get("max_length_q", query.shape[2])
    runs = zip(*(x.split(bounds.diff().tolist(), dim=2) for x in (query, key, value)), strict=True)
    return torch.cat([scaled_dot_product_attention(*x, scale=scaling) for x in runs], 2).transpose(1, 2), None


@pytest.mark.parametrize("variant", among("qwen2.5-vl", "rice", "mistral3"))
@pytest.mark.newest_only
def test_flash_attention_gets_the_survivors_bounds(variant, monkeypatch):
    model, inputs = tiny_model(variant), batch(shown(variant, 2, IMAGES[0], IMAGES[1], 2))
    expected = prune(model, "pixelprune+scope", keep=5)(**inputs).logits
    monkeypatch.setitem(AttentionInterface._global_mapping, "flash_attention_2", varlen_attention)
    model.config.vision_config._attn_implementation = "flash_attention_2"
    assert_close(model(**inputs).logits, expected)


@pytest.mark.parametrize("variant", ["qwen3-vl", "mistral3"])
def test_gradients_reach_the_encoder_and_no_dropped_pixel(variant):
    model, inputs = prune(tiny_model(variant), "pixelprune"), batch(shown(variant, 2, IMAGES[0], 2))
    with torch.enable_grad():
        pixels = inputs["pixel_values"].requires_grad_()
        model(**inputs).logits[:, -1].square().sum().backward()
    assert pixels.grad.ne(0).float().mean() == pytest.approx((~repeats(IMAGES[0])).mean())
    expected, pixels.grad = pixels.grad, None
    model.train().gradient_checkpointing_enable()
    with torch.enable_grad(), pytest.warns(VLMPruneWarning, match="layers are not checkpointed"):
        model(**inputs).logits[:, -1].square().sum().backward()
    assert_close(pixels.grad, expected)


@pytest.mark.parametrize("variant", ["llava", "qwen2-vl"])
def test_an_image_that_ends_the_prompt_keeps_its_last_token(variant):
    request = prompt(variant, 3, "image") if variant == "llava" else shown(variant, 3, patchwork(4, 4, 0))
    request.ids = request.ids[: request.image_positions[-1] + 1]
    for tile in request.tiles:
        (tile if variant == "llava" else tile["pixel_values"]).fill_(1)
    model = prune(tiny_model(variant), "pixelprune")
    expected = model(**batch(request)).logits[:, -1]
    assert kept_positions(model) == [request.image_positions[0], len(request) - 1]
    assert_close(generate(model, batch(request), 1).logits[0], expected)


@pytest.mark.parametrize("variant", LAYOUTS)
def test_keeping_every_block_is_the_stock_model(variant):
    model, inputs = tiny_model(variant), batch(shown(variant, 2, IMAGES[0], IMAGES[1], 2))
    stock = model(**inputs).logits
    for settings in ({"method": "pixelprune", "repeats": 1.0}, {"method": "ink", "blank": 1.0}):
        assert torch.equal(prune(model, **settings)(**inputs).logits, stock)
        assert "=1.0" in last_report(model).reason


@pytest.mark.parametrize("variant", [x for x in VARIANTS if not fits(x, "pixelprune")])
@pytest.mark.parametrize("method", ["pixelprune", "scope"])
def test_a_model_with_no_encoder_is_refused(variant, method):
    with pytest.raises(VLMPruneError, match="models have none"):
        prune(tiny_model(variant), method)
