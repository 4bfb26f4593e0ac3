"""The vision stage on a pretend GPU: it gives what the CPU gives, and asks little of the host."""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from support.dropping_oracle import shown
from support.encoder_oracle import stacks_of
from support.pretend import Pretend, put
from support.scenes import page, photograph, scene_inputs, scene_model
from support.tiny import assert_close, batch, prompt, tiny_model
from torch.profiler import ProfilerActivity, profile

from vlmprune import Ink, last_report, prune
from vlmprune.engine.hf.attach import encoding
from vlmprune.engine.vision import attention
from vlmprune.engine.vision.encoder import encoder_pass
from vlmprune.methods.vision import base
from vlmprune.models.base import IMAGE
from vlmprune.models.idefics3 import Idefics3
from vlmprune.models.internvl import InternVL
from vlmprune.models.qwen_vl import QwenVL
from vlmprune.plan.plan import EncoderPlan

PAGE, PHOTOGRAPH = (page, 0, 0), (photograph, 0, 0)
TILED = [[(page, 2, 2)], [(photograph, 2, 2)], [(page, 1, 3)], [(page, 1, 2), (page, 2, 1)]]
ROWS = {
    "llava": [[PAGE, PHOTOGRAPH, PAGE, PAGE, PHOTOGRAPH], [PAGE], [PHOTOGRAPH, PAGE], [PAGE]],
    "next-vicuna": TILED,
    "smolvlm": [*TILED[:3], [(page, 1, 2), PHOTOGRAPH, PAGE]],
}
SIDE = 12  # only the bytes that are counted depend on it

_built = cache(scene_model)


def small_model(variant, backend="sdpa"):
    return copy.deepcopy(_built(variant, SIDE, 3, 1, backend))


@pytest.fixture
def folding(monkeypatch):
    """The bias goes into the keys as it does in 16 bits, but with no rounding to hide a fault."""
    monkeypatch.setattr(attention, "FLASH_DTYPES", (torch.float32,))


@pytest.mark.parametrize(
    ("variant", "plan", "backend"),
    [
        ("llava", "ink", "sdpa"),
        ("llava", "tome", "sdpa"),
        ("next-vicuna", "tiles", "sdpa"),
        ("next-vicuna", "ink", "eager"),
        ("smolvlm", "ink", "sdpa"),
        ("smolvlm", "tome", "eager"),
    ],
)
def test_logits_and_reports_are_the_cpus(variant, plan, backend, folding):
    model, inputs = prune(small_model(variant, backend), plan), scene_inputs(variant, ROWS[variant], SIDE)
    expected, report = model(**inputs).logits[:, -1], last_report(model)
    assert report.encoder.patches_layer_average < 0.9 * report.encoder.patches_in
    put(model), put(inputs)
    with Pretend():
        logits = model(**inputs).logits[:, -1]
    assert_close(logits, expected)
    assert last_report(model).to_dict() == report.to_dict()


@pytest.mark.parametrize(
    ("variant", "settings"),
    [
        ("qwen2.5-vl", {"method": "pixelprune+scope", "keep": 99}),
        ("qwen3-vl", {"method": "ink"}),
        ("mistral3", {"method": "pixelprune", "tolerance": 0.1, "repeats": 0.2}),
        ("gemma4", {"method": "pixelprune"}),
    ],
)
def test_a_packed_encoder_gives_the_cpus_results_with_no_waits_for_each_image(variant, settings):
    sheet = np.full((48, 40, 3), 255, dtype=np.uint8)
    sheet[:4, :4] = 0

    def added_waits(images):
        model, inputs = tiny_model(variant), batch(shown(variant, 2, *images, 3), shown(variant, sheet, 2))
        expected, report = prune(model, **settings)(**inputs).logits[:, -1], last_report(model)
        assert report.encoder.patches_layer_average < 0.9 * report.encoder.patches_in
        put(model), put(inputs)
        with Pretend() as pruned:
            logits = model(**inputs).logits[:, -1]
        assert_close(logits, expected)
        assert last_report(model).to_dict() == report.to_dict()
        with Pretend() as plain:
            prune(model, "grid")(**inputs)
        return pruned.counts["waits"] - plain.counts["waits"]

    assert added_waits([sheet, sheet[:24]] * 2) <= added_waits([sheet[:24]]) <= 6


@pytest.mark.parametrize("plan", ["ink", "tome", "pixelprune"])
def test_an_encoder_on_two_devices(plan):
    model, inputs = small_model("smolvlm"), scene_inputs("smolvlm", ROWS["smolvlm"][:1], SIDE)
    if plan == "pixelprune":
        inputs["pixel_values"].round_()
    expected = prune(copy.deepcopy(model), plan)(**inputs).logits[:, -1]
    put(model), put(inputs)
    for number, layer in enumerate(stacks_of(model)[0]):
        device, stock = torch.device("cuda", number % 2), layer.forward

        def forward(hidden_states, attention_mask, device=device, stock=stock):
            return stock(hidden_states.to(device), attention_mask)

        put(layer, device).forward = forward
    with Pretend():
        logits = prune(model, plan)(**inputs).logits[:, -1]
    assert_close(logits, expected)


def encoded(model, inputs, method):
    family = Idefics3(model)
    images = [x for row in family.locate(inputs["input_ids"].tolist(), inputs) for x in row]
    running = encoder_pass(EncoderPlan(method, True), family.tower(IMAGE), images, {})
    with encoding(family, running):
        model.model.get_image_features(inputs["pixel_values"])
    return running.outputs()


@pytest.mark.parametrize("block", [1, base.BLOCK_VALUES])
def test_what_is_recorded_is_the_cpus_in_blocks_of_any_size(block, monkeypatch):
    model, inputs = small_model("smolvlm"), scene_inputs("smolvlm", ROWS["smolvlm"], SIDE)
    expected = encoded(model, inputs, Ink(photo_tiles=0.5))
    assert [x.tiles_encoded for x in expected[:2]] == [4, 3]
    monkeypatch.setattr(base, "BLOCK_VALUES", block)
    put(model), put(inputs)
    with Pretend():
        outputs = encoded(model, inputs, Ink(photo_tiles=0.5))
    for output, own in zip(outputs, expected, strict=True):
        torch.testing.assert_close(vars(output), vars(own), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("method", "reads"), [(None, 0), (Ink(blank=1.0), 1), (Ink(), 3)], ids=["recording", "skipping", "ink"]
)
def test_more_images_cost_no_more_kernels_waits_or_uploads(method, reads):
    def counts(rows, method):
        model, inputs = put(small_model("smolvlm")), put(scene_inputs("smolvlm", rows, SIDE))
        with Pretend(skips_attention=True) as pretend:
            if method is False:
                model.model.get_image_features(inputs["pixel_values"]), inputs["input_ids"].tolist()
            else:
                encoded(model, inputs, method)
        return pretend.counts

    few, many = counts(TILED[:2], method), counts(TILED[:2] * 4, method)
    # Other counts of blank patches may take one more round of merging.
    assert many["kernels"] <= few["kernels"] * (1.15 if reads == 3 else 1)
    assert many["waits"] == counts(TILED[:2], False)["waits"] + reads
    assert many["uploads"] == 0


def test_a_deep_encoder_meets_its_budget_in_a_ragged_batch(folding):
    model = put(scene_model("next-vicuna", SIDE, encoder_layers=24, layers=1))
    inputs = put(scene_inputs("next-vicuna", TILED, SIDE))
    # With a decoder of 32 layers stock has 1,650 kernels, and these would be under twice as many.
    for plan, most_kernels in (("ink", 1400), ("tome", 1800)):
        with Pretend(skips_attention=True) as pretend:
            prune(model, plan).generate(**inputs, max_new_tokens=1)
        counts = pretend.counts
        assert counts["kernels"] <= most_kernels
        assert counts["waits"] <= 16 and counts["uploads"] <= 4
        assert counts["bytes_down"] * (24 / SIDE) ** 2 <= 2e6


def test_the_memory_of_auto_is_linear_in_the_frames():
    model, frame = put(scene_model("smolvlm", 24, 1, 1)), scene_inputs("smolvlm", [[PAGE]])

    def peak(frames):
        inputs = put({name: x.tile(1, frames, *[1] * (x.ndim - 2)) for name, x in frame.items()})
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run, Pretend(True):
            model.generate(**inputs, max_new_tokens=1)
        events = [x for x in run.profiler.kineto_results.events() if x.name() == "[memory]"]
        return torch.tensor([x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())]).cumsum(0).max()

    prune(model, "auto")
    few, many = peak(8), peak(64)
    assert last_report(model).encoder.patches_layer_average < 0.8 * 64 * 576
    assert few < many <= min(8.1 * few, 600e6)


def test_blank_patches_that_overflow_still_merge_to_the_stated_counts():
    pixels = scene_inputs("llava", [[PAGE, PAGE]], SIDE)["pixel_values"]
    tiles = base.TileBatch(pixels, torch.arange(2), torch.zeros(2, dtype=torch.bool))
    groups = Ink().groups(base.Patches(tiles, 0, 2, SIDE, 0, torch.full((2, SIDE**2, 4), torch.inf), None))
    assert [x.unique().tolist() for x in groups.index] == [list(range(n)) for n in groups.counts]
    assert len(set(groups.counts)) == 2


def test_positions_on_three_axes_cost_no_waits_for_each_image():
    inputs = batch(prompt("qwen2.5-vl", 2, (1, 2), 2, (2, 1), 2), prompt("qwen2.5-vl", "image", 3))
    family, real = QwenVL(tiny_model("qwen2.5-vl")), inputs["attention_mask"].bool()
    expected = family.rope_positions(inputs["input_ids"], real, inputs)
    put(inputs)
    with Pretend() as pretend:
        positions = family.rope_positions(inputs["input_ids"], real, inputs)
        assert positions.is_cuda
    assert torch.equal(positions, expected) and pretend.counts["waits"] == 2


def test_the_mosaics_of_all_images_are_found_in_one_read():
    inputs = batch(prompt("internvl", 2, (1, 2), 2, (2, 1), 2), prompt("internvl", (1, 2), 3))
    family, ids = InternVL(tiny_model("internvl")), inputs["input_ids"].tolist()
    put(inputs)
    with Pretend() as pretend:
        rows = family.locate(ids, inputs)
    assert [[x.tiles[0].mosaic for x in row] for row in rows] == [[(1, 2), (2, 1)], [(1, 2)]]
    assert pretend.counts["waits"] == 1
