"""What follows the print in an image: `novel` with `keep="auto"`, and the warning on long answers."""

import warnings

import pytest
import torch
from support.dropping_oracle import shown
from support.published import weightless
from support.registry import TOKEN_METHODS
from support.scenes import page, photograph, scene_inputs, scene_model
from support.tiny import assert_close, batch, generate, kept_positions, prompt, step_logits, tiny_model
from support.zoo import IMAGE, VARIANTS

from vlmprune import VLMPruneError, VLMPruneWarning, last_report, prune
from vlmprune.api import plan_of
from vlmprune.methods.auto import UNMEASURED
from vlmprune.methods.tokens.novel import ALL_AT, PHOTO_KEEP
from vlmprune.methods.vision.printed import printed_share
from vlmprune.models import family_of

TOKENS = 24**2


def printed_to(share):
    """A scene with rows of dots over this share of its height."""

    def scene(height, width, seed):
        pixels = torch.ones(3, height, width)
        pixels[:, 1 : round(share * height) : 3, 1::3] = -1
        return pixels

    return scene


def model_for(variant="llava"):
    return scene_model(variant, encoder_layers=2, layers=2)


def kept_by_image(model, row=0):
    return [len(image.kept_positions) for image in last_report(model).rows[row].images]


@pytest.mark.parametrize("contrast", [1.0, -1.0, 0.1])
@pytest.mark.parametrize("share", [0, 0.25, 0.5, 1])
def test_the_share_of_print_however_faint_and_on_either_ground(share, contrast):
    assert printed_share(contrast * printed_to(share)(384, 384, 0)[None]) == share


def test_a_photograph_has_no_print():
    assert printed_share(photograph(512, 512, 0)[None]) == 0


@pytest.mark.parametrize("method", [x for x in TOKEN_METHODS if x != "evs"])  # it compares the images
def test_a_fixed_keep_for_each_image_stays_as_it_is(method):
    model = prune(tiny_model(), method, keep=5, per="image")
    model(**batch(prompt("llava", 2, "image", "image", 4)))
    assert kept_by_image(model) == [5, 5]


def test_each_image_keeps_by_its_own_print_in_any_batch():
    model = prune(model_for(), "novel", keep="auto")
    rows = [[(photograph, 0, 0), (printed_to(1), 0, 0)], [(printed_to(0.25), 0, 0)]]
    together = model(**scene_inputs("llava", rows)).logits
    partly = round(TOKENS * (PHOTO_KEEP + (1 - PHOTO_KEEP) * 0.25 / ALL_AT))
    assert [kept_by_image(model, x) for x in (0, 1)] == [[round(TOKENS * PHOTO_KEEP), TOKENS], [partly]]
    assert_close(together[0, -1], model(**scene_inputs("llava", rows[:1])).logits[0, -1])


@pytest.mark.parametrize("variant", ["idefics3", "next-vicuna"])
def test_tiled_images_are_judged_by_their_thumbnails_among_padding_and_beams(variant):
    model = prune(model_for(variant), "novel", keep="auto", photo_keep=0.1, group=144)
    inputs = scene_inputs(variant, [[(photograph, 1, 2)], [(page, 2, 2)]])
    generate(model, inputs, 2, num_beams=2)
    rows, tokens = last_report(model).rows, (inputs["input_ids"] == IMAGE).sum(dim=1).tolist()
    assert kept_by_image(model, 0) == [round(0.1 * tokens[0])]
    assert kept_by_image(model, len(rows) - 1)[0] > 0.4 * tokens[1]


@pytest.mark.parametrize("variant", [x for x in ("qwen3-vl", "mistral3", "gemma4") if x in VARIANTS])
def test_whole_images_of_two_sizes_are_judged_apart(variant):
    scenes = [photograph(128, 96, 0), printed_to(1)(96, 128, 0)]
    images = [((x.permute(1, 2, 0) + 1) * 127.5).byte().numpy() for x in scenes]
    model = prune(tiny_model(variant), "novel", keep="auto")
    model(**batch(request := shown(variant, 2, images[0], 1, images[1], 3)))
    tokens = len(request.image_positions) // 2
    assert kept_by_image(model) == [round(PHOTO_KEEP * tokens), tokens]


@pytest.mark.parametrize("variant", VARIANTS)
def test_it_chooses_as_the_same_fixed_keep_does(variant):
    inputs = batch(prompt(variant, 3, (1, 2), 2, "video", 3), prompt(variant, 2, (2, 1), 4, seed=1))
    model = prune(tiny_model(variant), "novel", keep="auto")
    found, kept = step_logits(generate(model, inputs, 2), 1), kept_positions(model, 1)
    has_encoder = "could not look for print" not in str(last_report(model))
    assert has_encoder == (variant != "gemma4-unified")
    prune(model, "novel", keep=PHOTO_KEEP if has_encoder else 0.5)  # noise is no print
    assert_close(step_logits(generate(model, inputs, 2), 1), found)
    assert kept_positions(model, 1) == kept


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("divprune", {"keep": "auto"}, "keep"),
        ("novel", {"photo_keep": 0.3}, "photo_keep is for"),
        ("novel", {"keep": "auto", "photo_keep": 2}, "photo_keep"),
    ],
)
def test_bad_options_are_refused(method, options, message):
    with pytest.raises(VLMPruneError, match=message):
        prune(tiny_model(), method, **options)


def warned(model, scene, tokens):
    with warnings.catch_warnings(record=True) as found:
        warnings.simplefilter("always")
        generate(model, scene_inputs("llava", [[(scene, 0, 0)]]), tokens, eos_token_id=None)
    return [str(x.message) for x in found if x.category is VLMPruneWarning]


@pytest.mark.parametrize(("method", "cause"), [("grid", "grid dropped"), ("snapkv", "snapkv evicted")])
def test_a_long_answer_on_lost_print_warns_once_and_is_always_noted(method, cause):
    model = prune(model_for(), method)
    assert not warned(model, page, 63) and not warned(model, photograph, 64)
    (message,) = warned(model, page, 64)
    assert cause in message and "kivi" in message
    assert not warned(model, page, 64) and message in last_report(model).notes


@pytest.mark.parametrize(
    "plan",
    [
        {"method": "kivi"},
        {"method": "novel", "keep": "auto"},
        {"method": "grid", "keep": 1.0},
        {"method": "snapkv", "budget": 2000},
    ],
)
def test_plans_that_keep_the_print_do_not_warn(plan):
    model = prune(model_for(), **plan)
    assert not any("invents" in x for x in warned(model, page, 64))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolVLM-256M-Instruct", "me/SmolVLM-tuned"])
def test_a_name_does_not_make_auto_count_as_measured(name):
    model = model_for("idefics3")
    model.config.name_or_path = name
    prune(model, "auto")(**scene_inputs("idefics3", [[(page, 1, 2)]]))
    assert UNMEASURED in last_report(model).notes


@pytest.mark.parametrize(
    ("checkpoint", "is_measured"),
    [("smolvlm", True), ("granite-docling", True), ("smoldocling", False), ("smolvlm2", False)],
)
def test_auto_counts_as_measured_only_on_its_checkpoints(checkpoint, is_measured):
    model = prune(weightless(checkpoint), "auto")
    assert plan_of(model).caveats(family_of(model)(model)) == ([] if is_measured else [UNMEASURED])
