"""SmolVLM-256M gives sensible answers under each stage."""

import pytest
import torch
from PIL import Image

from vlmprune import last_report, open_picture, pruned
from vlmprune.apps.evaluate.tasks.generated import dense_text
from vlmprune.io.chat import Turn
from vlmprune.io.images import SAMPLE_IMAGE
from vlmprune.io.loading import Checkpoint
from vlmprune.io.video import Video
from vlmprune.measure.responder import ModelResponder

pytestmark = pytest.mark.weights
SMOLVLM, SMOLVLM2 = "HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"


@pytest.fixture(scope="module")
def smolvlm():
    checkpoint = Checkpoint.open(SMOLVLM, longest_edge=512)
    return checkpoint, checkpoint.load(torch.device("cpu"), torch.float32)


@pytest.mark.parametrize("plan", [{"method": "fastv"}, {"method": "fastv+lookm", "budget": 48}])
def test_the_answer_still_names_what_is_in_the_image(smolvlm, plan):
    checkpoint, model = smolvlm
    inputs = checkpoint.inputs([open_picture(SAMPLE_IMAGE)], "What drink is this?")
    with pruned(model, **plan):
        tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert any(word in checkpoint.processor.decode(tokens).lower() for word in ("coffee", "espresso"))
    assert (last_report(model).image_tokens_in, last_report(model).image_tokens_out) == (64, 32)


def test_auto_reads_a_page_with_less_of_the_encoder(smolvlm):
    (checkpoint, model), item = smolvlm, dense_text(0, 0)
    inputs = checkpoint.inputs([item.draw()[0].crop((0, 0, 512, 300))], "What is the title?")
    with pruned(model, "auto"):
        tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    assert "receipt" in checkpoint.processor.decode(tokens).lower()
    assert last_report(model).encoder.patches_layer_average < 512


def test_tiles_are_read_from_the_real_tokenizers_ids(smolvlm):
    checkpoint = Checkpoint.open(SMOLVLM, longest_edge=1536)
    pictures = [Image.new("RGB", size) for size in [(900, 500), (100, 900), (900, 100)]]
    inputs = checkpoint.inputs(pictures, "Compare them.")
    ids = inputs["input_ids"][0].tolist()
    (images,) = checkpoint.family(smolvlm[1]).locate([ids], inputs)
    assert [image.tiles[0].mosaic for image in images] == [(2, 3), (3, 1), (1, 3)]
    for tile in (tile for image in images for tile in image.tiles):
        marker = "<global-img>" if tile.thumbnail else f"<row_{tile.place[0] + 1}_col_{tile.place[1] + 1}>"
        assert checkpoint.processor.decode(ids[tile.start - 1]) == marker


def test_evs_on_a_video_keeps_what_appears_in_it():
    checkpoint, cup = Checkpoint.open(SMOLVLM2), open_picture(SAMPLE_IMAGE).resize((512, 512))
    later = cup.copy()
    later.paste("blue", (0, 0, 128, 128))
    inputs = checkpoint.inputs([Video((cup, later), (0, 25), 50, 25.0)], "What drink is this?")
    with pruned(checkpoint.load(torch.device("cpu"), torch.float32), "evs", keep=72) as model:
        tokens = model.generate(**inputs, max_new_tokens=12)[0, inputs["input_ids"].shape[1] :]
    first, second = last_report(model).rows[0].images
    assert len(first.kept_indices) == 64
    assert len({0, 1, 8, 9} & set(second.kept_indices)) >= 3
    assert any(word in checkpoint.processor.decode(tokens).lower() for word in ("coffee", "espresso"))


@pytest.mark.parametrize(("ending", "token"), [("", "ĠYes"), ("\n", "Yes")])
def test_an_answer_is_tokenised_as_it_would_follow_the_prompt(smolvlm, ending, token):
    processor = Checkpoint.open(SMOLVLM).processor
    processor.chat_template += f"{{{{ {ending!r} }}}}"
    labels = ModelResponder(smolvlm[1], processor).labelled_inputs([(Turn("user", ("Hi",)),)], ["Yes"])[
        "labels"
    ]
    assert processor.tokenizer.convert_ids_to_tokens(labels[labels >= 0].tolist()) == [token]
