"""Tokens map to the right images and pixels, by the real processors."""

import re
from dataclasses import dataclass, replace
from itertools import product
from threading import Thread

import numpy as np
import pytest
import torch
from PIL import Image
from support.processors import marks, tiny_processor
from support.tiny import CACHE, batch, held_positions, prompt, tiny_model
from support.zoo import FAMILIES, IMAGE, VARIANTS, has_mrope, has_video_tokens, is_tiled
from transformers import TextIteratorStreamer, pipeline

from vlmprune import TokenMethod, VLMPruneError, last_report, overlay, prune
from vlmprune.io.chat import Turn, chat_inputs
from vlmprune.io.video import Video

GREY = (128, 128, 128)


@dataclass(frozen=True, kw_only=True)
class MostChanged(TokenMethod):
    plain: torch.Tensor
    thumbnail: bool = False

    def score(self, tokens):
        return (tokens.hidden - self.plain).norm(dim=1).masked_fill(tokens.thumbnail != self.thumbnail, 0)


def recorded_tokens(model, inputs, **arguments):
    seen = []

    class Recorder(TokenMethod):
        def score(self, tokens):
            seen.append(tokens)
            return torch.zeros(len(tokens))

    prune(model, Recorder(), **arguments)(**inputs)
    return seen


def local_model(variant):
    """With no attention in its encoder, so that each token shows its own patch alone."""
    model = tiny_model(variant)
    for name, parameter in model.named_parameters():
        if re.search(
            r"(vision|visual|_tower).*(out_proj|o_proj|attn\.proj|attention\.projection_layer)", name
        ):
            parameter.zero_()
    if variant == "gemma4-unified":  # this norm makes the faintest fringe of a mark as strong as the mark
        model.model.embed_vision.patch_ln1 = torch.nn.Identity()
    return model


def lit_by_a_mark(model, processor, size, offset, as_inputs, shown, **settings):
    """Whether the overlay of the token that a mark changes most covers the mark, and how much it covers."""
    plain = Image.new("RGB", size, GREY)
    marked = plain.copy()
    x, y = (round(side / 2 + shift * min(size)) for side, shift in zip(size, offset, strict=True))
    marked.paste("red", (x - 3, y - 3, x + 3, y + 3))
    # InternVL's layout is read from its pixels, so neither image may be blank.
    for picture in (plain, marked):
        picture.paste("white", (0, 0, size[0] // 3, 4))
    (tokens,) = recorded_tokens(model, as_inputs(plain, plain))
    prune(model, MostChanged(plain=tokens.hidden, keep=0.001, **settings))(**as_inputs(plain, marked))
    report = last_report(model)
    images = report.rows[0].images
    assert [len(image.kept_indices) for image in images] == [
        int(i == shown % len(images)) for i in range(len(images))
    ]
    only = replace(report, rows=(replace(report.rows[0], images=(images[shown],)),))
    lit = np.asarray(overlay(Image.new("RGB", size, "white"), only, processor))[..., 0] > 100
    return lit[y - 3 : y + 3, x - 3 : x + 3].any(), lit.mean()


SIZES = [(480, 240), (240, 600), (300, 300), (500, 130)]
OFFSETS = [(-0.31, 0.15), (0.18, -0.31)]


@pytest.mark.parametrize(
    ("variant", "settings"),
    [*((x, {}) for x in VARIANTS), ("llava", {"do_pad": True}), ("llava", {"size": {"shortest_edge": 40}})],
)
def test_the_overlay_lands_on_a_marked_patch(variant, settings):
    model, processor = local_model(variant), tiny_processor(variant, **settings)
    if variant == "onevision":  # a grid that is scaled down blends its patches, and has a test of its own
        model.config.vision_aspect_ratio = processor.vision_aspect_ratio = "anyres_max_9"

    def inputs(plain, picture):
        return processor(text=f"user {marks(variant)[0]} w1", images=[picture], return_tensors="pt")

    has_thumbnail = is_tiled(variant) or variant.startswith(("next", "onevision"))
    for size, offset, thumbnail in product(SIZES, OFFSETS, {False, has_thumbnail}):
        on_mark, share = lit_by_a_mark(model, processor, size, offset, inputs, 0, thumbnail=thumbnail)
        assert on_mark and share < 0.26, (size, offset, thumbnail)


@pytest.mark.parametrize("variant", [x for x in VARIANTS if has_video_tokens(x)] + ["smolvlm", "internvl"])
def test_the_overlay_lands_on_a_mark_in_the_right_frame(variant):
    model, processor = local_model(variant), tiny_processor(variant)

    def inputs(plain, picture):
        video = Video((plain, plain, picture, picture if has_mrope(variant) else plain), (0, 1, 2, 3), 4, 1.0)
        return chat_inputs(processor, model.config, [(Turn("user", (video, "w1")),)])

    for size, offset in product(SIZES[:3], OFFSETS):
        on_mark, share = lit_by_a_mark(
            model, processor, size, offset, inputs, -1 if has_mrope(variant) else 2
        )
        assert on_mark and share < 0.27, (size, offset)


def test_onevisions_grid_still_covers_the_image_when_it_is_scaled_down():
    model, processor = local_model("onevision"), tiny_processor("onevision")

    def inputs(plain, picture):
        return processor(text="<image> w1", images=[picture], return_tensors="pt")

    for offset in [(-0.36, -1.1), (0.36, 0.8)]:
        assert lit_by_a_mark(model, processor, (240, 600), offset, inputs, 0) == (True, pytest.approx(1 / 24))


def test_onevision_pads_each_of_several_images_to_one_tile():
    model, processor = local_model("onevision"), tiny_processor("onevision")

    def inputs(plain, picture):
        return processor(text="<image><image> w1", images=[[plain, picture]], return_tensors="pt")

    for size, offset in product(SIZES[:3], OFFSETS):
        on_mark, share = lit_by_a_mark(model, processor, size, offset, inputs, 1)
        assert on_mark and share < 0.17


@pytest.mark.parametrize("variant", ["next-vicuna", "onevision"])
def test_newlines_count_as_image_tokens_and_show_nothing(variant):
    model, processor = tiny_model(variant), tiny_processor(variant)
    for size in [(w, h) for w in (17, 33, 64, 97, 250) for h in (20, 63, 101)]:
        inputs = processor(text="<image> w1", images=[Image.effect_noise(size, 50)], return_tensors="pt")
        (tokens,) = recorded_tokens(model, inputs)
        is_newline = (tokens.hidden == model.model.image_newline).all(dim=1)
        assert len(tokens) == (inputs["input_ids"] == IMAGE).sum()
        assert is_newline.any() or size == (250, 20)  # which is too thin to keep a row
        assert torch.equal(is_newline, (tokens.boxes[:, :2] == tokens.boxes[:, 2:]).all(dim=1))


@pytest.mark.parametrize("system", ["", "w1 w2 w3 w4 w5"])
@pytest.mark.parametrize("between", ["", " ", " w7 w8 "])
@pytest.mark.parametrize("with_processor", [False, True])
def test_images_of_different_sizes_are_told_apart_and_no_marker_is_dropped(system, between, with_processor):
    model, processor = tiny_model("idefics3"), tiny_processor("idefics3")
    pictures = [Image.new("RGB", size, GREY) for size in [(90, 20), (20, 90), (60, 90)]]
    inputs = processor(
        text=system + between.join(["<image>"] * 3) + " w9", images=pictures, return_tensors="pt"
    )
    (tokens,) = recorded_tokens(model, inputs, keep=3, processor=processor if with_processor else None)
    assert [image.tokens for image in last_report(model).rows[0].images] == [4 * 16, 4 * 16, 7 * 16]
    for picture, grid in enumerate([[4, 12], [12, 4], [12, 8]]):
        assert (tokens.cells[(tokens.image == picture) & ~tokens.thumbnail].amax(dim=0) + 1).tolist() == grid
    others = (inputs["input_ids"][0] != IMAGE).nonzero()[:, 0].tolist()
    held = held_positions(model(**inputs)[CACHE].layers[-1])[0]
    assert set(others) < set(held)
    assert len(held) == len(others) + 3


def test_adjacent_llavan_images_are_told_apart():
    (tokens,) = recorded_tokens(tiny_model(), batch(prompt("llava", 2, "image", "image", 2)))
    assert tokens.image.tolist() == [0] * 16 + [1] * 16
    assert tokens.boxes[16 + 6].tolist() == [0.5, 0.25, 0.75, 0.5]


def test_a_class_token_that_is_kept_as_a_feature_has_no_place_in_the_image():
    inputs = {
        **batch(prompt("llava", 2, "image", 2, tile_tokens=17)),
        "vision_feature_select_strategy": "full",
    }
    (tokens,) = recorded_tokens(tiny_model(), inputs)
    assert tokens.boxes[:2].tolist() == [[0, 0, 0, 0], [0, 0, 0.25, 0.25]]


def test_an_overlay_needs_each_image_of_the_row():
    model, picture = prune(tiny_model(), "grid"), Image.new("RGB", (40, 30))
    model(**batch(prompt("llava", 2, "image", "image", 2)))
    assert overlay([picture, picture], last_report(model), tiny_processor()).size == (88, 30)
    with pytest.raises(VLMPruneError, match="has 2 images"):
        overlay(picture, last_report(model), tiny_processor())


@pytest.mark.parametrize("variant", [*FAMILIES, "onevision", "qwen3-vl", "gemma3"])
def test_the_pipeline_and_a_streamer_give_generates_answer(variant):
    model, processor = prune(tiny_model(variant), "fastv", k=1, keep=2), tiny_processor(variant)
    picture = Image.effect_mandelbrot((50, 40), (-2, -1, 1, 1), 30).convert("RGB")
    chat = [
        {"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "w1 w2"}]}
    ]
    inputs = processor.apply_chat_template(
        chat, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )

    def answer(**settings):
        tokens = model.generate(**inputs, max_new_tokens=8, **settings)[0, -8:]
        return processor.decode(tokens, skip_special_tokens=True).split()

    expected = answer()
    assert expected != answer(pruning=False)
    pipe = pipeline("image-text-to-text", model=model, processor=processor, device="cpu")
    piped = pipe(text=chat, max_new_tokens=8, return_full_text=False)
    assert piped[0]["generated_text"].split() == expected

    streamer = TextIteratorStreamer(
        processor.tokenizer, skip_prompt=True, skip_special_tokens=True, timeout=60
    )
    Thread(target=answer, kwargs={"streamer": streamer}).start()
    assert "".join(streamer).split() == expected
