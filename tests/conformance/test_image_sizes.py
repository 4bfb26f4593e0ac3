"""Whatever image size the unpruned model takes, every plan takes."""

from functools import cache

import pytest
import torch
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.processors import marks, tiny_processor
from support.tiny import assert_close, tiny_model
from support.zoo import BUILDS

from vlmprune import last_report, prune
from vlmprune.errors import OptionError

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
PLANS = ["auto", "pixelprune", "ink", "tiles", "tome", "visionzip", "vispruner", "grid"]
SIDES = st.integers(1, 12) | st.integers(13, 70) | st.integers(71, 400)


def request(variant, *sizes):
    """Each image is blank but for one corner, so that vision methods find something to save."""
    pictures = [Image.new("RGB", size, "white") for size in sizes]
    for picture in pictures:
        picture.paste(Image.effect_mandelbrot((picture.width // 3 + 1, 9), (-2, -1, 1, 1), 20))
    text = f"user {marks(variant)[0] * len(sizes)} w1"
    return tiny_processor(variant)(text=text, images=pictures, return_tensors="pt")


@cache
def pruned_models(variant):
    """A model for each plan that the family takes at an ordinary size."""
    models = []
    for plan in PLANS:
        try:
            (model := prune(tiny_model(variant), plan))(**request(variant, (64, 64)))
        except OptionError:
            continue
        models.append(model)
    assert len(models) >= 3
    return models


@pytest.mark.parametrize("variant", [*BUILDS, "lighton-ocr"])
@settings(max_examples=5)
@given(width=SIDES, height=SIDES)
@example(width=36, height=32)
@example(width=9, height=61)
def test_every_plan_takes_every_size_that_stock_takes(variant, width, height):
    try:
        stock = tiny_model(variant)(**(inputs := request(variant, (width, height)))).logits
    except (ValueError, RuntimeError):
        assume(False)
    for model in pruned_models(variant):
        logits = model(**inputs).logits[0, -1]
        assert logits.shape == stock[0, -1].shape and logits.isfinite().all()


@pytest.mark.parametrize("sizes", [[(36, 32)], [(32, 28)], [(44, 28), (20, 36)]])
def test_patches_that_make_no_token_are_still_attended_to(sizes):
    """The oracle is the unpruned encoder, with the patches of dropped tokens masked out of its attention."""
    inputs, model = request("lighton-ocr", *sizes), prune(tiny_model("lighton-ocr"), "pixelprune")
    seen = []
    model.model.vision_projection.register_forward_hook(lambda _, __, output: seen.append(output))
    model(**inputs)
    kept_tokens, visible, images = [], [], last_report(model).rows[0].images
    for (width, height), image in zip(sizes, images, strict=True):
        kept = torch.zeros(height // 8, width // 8, dtype=torch.bool)
        kept.view(-1)[list(image.kept_indices)] = True
        assert not kept.all()
        patches = torch.ones(height // 4, width // 4, dtype=torch.bool)
        patches[: height // 8 * 2, : width // 8 * 2] = kept.repeat_interleave(2, 0).repeat_interleave(2, 1)
        kept_tokens.append(kept.flatten())
        visible.append(patches.flatten())
    mask = torch.block_diag(*(x.expand(len(x), -1) for x in visible))[None, None]
    stock = tiny_model("lighton-ocr")
    stock.model.vision_encoder.transformer.register_forward_pre_hook(
        lambda _, given, named: (given, {**named, "attention_mask": mask}), with_kwargs=True
    )
    stock.model.vision_projection.register_forward_hook(lambda _, __, output: seen.append(output))
    stock(**inputs)
    actual, expected = (x[torch.cat(kept_tokens)] for x in seen)
    assert_close(actual, expected)
