"""`ink` with `resolution="auto"`: large print is drawn again on fewer tiles."""

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from support.pretend import Pretend, put
from support.published import weightless
from support.scenes import page, photograph, scene_inputs, scene_model
from support.tiny import assert_close, tiny_model

from vlmprune import Ink, VLMPruneError, last_report, prune
from vlmprune.api import plan_of
from vlmprune.measure.encoder_cache import DiskEncoderCache
from vlmprune.measure.runner import Runner
from vlmprune.methods.vision.resolution import legible_mosaics, print_size
from vlmprune.models import family_of
from vlmprune.plan.plan import Plan

LINE = "Total amount due on invoice 20481 is 1,975.30 and the rest was paid in March. " * 4
SIDE, SIZE = 24, 96  # of a scene's tile, in tokens and in pixels
PLAN = {"method": "ink", "blank": 1.0, "resolution": "auto"}


def typeset(height, width, points):
    picture = Image.new("RGB", (width, height), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(points)
    for number, top in enumerate(range(0, height, 2 * points)):
        draw.text((0, top), LINE[number % 40 :], "black", font)
    return torch.from_numpy(np.array(picture)).permute(2, 0, 1) / 127.5 - 1


def large_print(height, width, seed):
    return typeset(height, width, 40 + seed)


def as_tiles(picture, size):
    return picture.unfold(1, size, size).unfold(2, size, size).permute(1, 2, 0, 3, 4)[None]


@pytest.mark.parametrize("contrast", [1.0, -1.0, 0.1])
@pytest.mark.parametrize("points", [14, 20, 28, 40])
def test_the_size_follows_the_type_and_errs_low(points, contrast):
    height, pitch = print_size(contrast * typeset(512, 512, points)[None])[0]
    assert 0.25 * points <= height <= 0.75 * points and 0.25 * points <= pitch <= 0.5 * points


def test_larger_print_gets_fewer_tiles_but_never_one_and_a_photograph_keeps_all():
    pictures = [*(typeset(1024, 1024, x) for x in (10, 28, 200)), photograph(1024, 1024, 0)]
    small, middling, large, photo = legible_mosaics(torch.cat([as_tiles(x, 256) for x in pictures])).prod(
        dim=1
    )
    assert small == photo == 16 and 2 <= large < middling < 16
    assert legible_mosaics(as_tiles(typeset(512, 256, 200), 256)).tolist() == [[2, 1]]


@pytest.mark.parametrize("size", [(3.0, 3.0), (30.0, 3.0), (3.0, 30.0), (30.0, 30.0)])
@pytest.mark.parametrize("shape", [(2, 1), (1, 2), (2, 2), (4, 1)])
def test_no_size_of_print_leaves_one_tile_or_adds_any(shape, size, monkeypatch):
    monkeypatch.setattr("vlmprune.methods.vision.resolution.print_size", lambda _: torch.tensor([size]))
    ((rows, columns),) = legible_mosaics(as_tiles(typeset(128 * shape[0], 128 * shape[1], 14), 128)).tolist()
    assert rows * columns > 1 and rows <= shape[0] and columns <= shape[1]


def test_a_little_small_print_beside_large_keeps_its_resolution():
    picture = typeset(1024, 1024, 60)
    picture[:, -64:] = 1
    picture[:, -48:, :320] = typeset(48, 320, 11)
    assert legible_mosaics(as_tiles(picture, 512)).tolist() == [[2, 2]]


def test_it_equals_skipping_the_rest_of_a_mosaic_whose_corner_holds_the_smaller_image():
    model = scene_model("smolvlm", encoder_layers=2, layers=2)
    inputs = scene_inputs("smolvlm", [[(large_print, 3, 4)]])
    logits, report = prune(model, **PLAN)(**inputs).logits, last_report(model)
    picture = large_print(3 * SIZE, 4 * SIZE, 0)
    ((rows, columns),) = legible_mosaics(as_tiles(picture, SIZE)).tolist()
    assert 1 < report.encoder.tiles_encoded - 1 == rows * columns < 12

    corner, size = torch.ones_like(picture), (columns * SIZE, rows * SIZE)
    planes = [np.array(Image.fromarray(x.numpy()).resize(size, Image.Resampling.BICUBIC)) for x in picture]
    corner[:, : size[1], : size[0]] = torch.from_numpy(np.stack(planes)).clamp(-1, 1)
    inputs["pixel_values"][0, :-1] = as_tiles(corner, SIZE).flatten(0, 2)
    assert_close(logits[:, -20:], prune(model, "tiles", photo_tiles=1.0)(**inputs).logits[:, -20:])

    # The survivors' boxes cover the image once, and the thumbnail's once more.
    (image,) = report.rows[0].images
    boxes, kept = image.boxes(), list(image.kept_indices)
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(dim=1)
    assert float(areas[kept].sum()) == float(areas.sum()) == pytest.approx(2)
    assert boxes[kept[-(SIDE**2) - 1], 2:].tolist() == pytest.approx([1, 1])


def test_a_batch_equals_its_rows_on_any_device_and_leaves_the_inputs_alone():
    model = prune(scene_model("smolvlm", encoder_layers=2, layers=2), "ink", resolution="auto")
    rows = [[(large_print, 2, 3), (page, 0, 0)], [(photograph, 2, 3), (large_print, 2, 3), (page, 1, 2)]]
    inputs = scene_inputs("smolvlm", rows)
    pixels = inputs["pixel_values"].clone()
    logits, report = model(**inputs).logits[:, -1], last_report(model)
    assert torch.equal(pixels, inputs["pixel_values"])
    for row, is_real in enumerate(inputs["attention_mask"].bool()):
        alone = model(input_ids=inputs["input_ids"][row, is_real][None], pixel_values=pixels[row : row + 1])
        assert_close(logits[row], alone.logits[0, -1])

    model, inputs = put(model), put(inputs)
    with Pretend() as pretend:
        there = model(**inputs).logits[:, -1].cpu()
    assert_close(there, logits)
    assert last_report(model).to_dict() == report.to_dict() and pretend.counts["waits"] <= 16


def test_stored_features_keep_the_new_mosaic(tmp_path):
    model, plan = scene_model("smolvlm", encoder_layers=2, layers=2), Plan(vision=Ink(resolution="auto"))
    inputs, family = scene_inputs("smolvlm", [[(large_print, 2, 3)]]), family_of(model)(model)
    caches = [None, *(DiskEncoderCache(family, [plan], tmp_path, "tiny") for _ in range(2))]
    direct, *stored = (Runner(model, None, x).forward(inputs, plan).report.rows[0].images[0] for x in caches)
    assert len(direct.kept_indices) < direct.tokens
    assert all(torch.equal(x.boxes(), direct.boxes()) for x in stored)


def test_auto_takes_it_only_where_it_was_measured():
    def plan(checkpoint, effort=0.4):
        return str(plan_of(prune(weightless(checkpoint), "auto", effort=effort)))

    assert "resolution=auto" in plan("smolvlm")
    assert "resolution" not in plan("smolvlm", effort=0.5)
    assert "resolution" not in plan("granite-docling") + plan("smoldocling") + plan("smolvlm2")


@pytest.mark.parametrize(
    ("variant", "value", "cause"),
    [
        ("next-vicuna", "auto", "names each tile"),
        ("qwen2-vl", "auto", "names each"),
        ("idefics3", 512, "auto"),
    ],
)
def test_what_does_not_fit_is_refused(variant, value, cause):
    with pytest.raises(VLMPruneError, match=cause):
        prune(tiny_model(variant), "ink", resolution=value)
