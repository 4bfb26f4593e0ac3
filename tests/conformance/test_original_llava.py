"""The original `llava` package: its live models, and its checkpoints read without it."""

import io
import json
import subprocess
import sys

import pytest
import sentencepiece
import torch
import transformers
from llava.conversation import conv_templates
from llava.mm_utils import process_images, tokenizer_image_token
from llava.model import LlavaConfig, LlavaLlamaForCausalLM
from PIL import Image
from safetensors.torch import load_file, save_file
from support.tiny import CACHE, assert_close, generate, held_positions
from support.zoo import PINPOINTS

from vlmprune import VLMPruneError, image_prefix, last_report, overlay, prune, unprune
from vlmprune.apps.cli import main
from vlmprune.io.loading import Checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:lookm had to evict prompt text")
IMAGES = [Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20).convert("RGB") for size in [(70, 40), (30, 75)]]
ANYRES = {
    "image_aspect_ratio": "anyres",
    "mm_patch_merge_type": "spatial_unpad",
    "image_grid_pinpoints": PINPOINTS,
}


def write_tokenizer(folder):
    lines = [conv_templates["vicuna_v1"].system, "USER: ASSISTANT: What is this? Which one is it?"]
    trained = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=trained,
        vocab_size=400,
        model_type="bpe",
        byte_fallback=True,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    settings = {
        "tokenizer_class": "LlamaTokenizer",
        "add_bos_token": True,
        "legacy": False,
        "pad_token": "<unk>",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return transformers.LlamaTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module", params=[{"image_aspect_ratio": "pad"}, ANYRES], ids=["1.5", "1.6"])
def saved(request, tmp_path_factory):
    """A live model, its tokenizer, and the folder that it was saved in."""
    tower, folder = tmp_path_factory.mktemp("clip"), tmp_path_factory.mktemp("llava")
    torch.manual_seed(0)
    shape = dict(hidden_size=32, intermediate_size=64, num_attention_heads=4, num_hidden_layers=4)
    transformers.CLIPVisionModel(
        transformers.CLIPVisionConfig(**shape, image_size=32, patch_size=8)
    ).save_pretrained(tower)
    transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32).save_pretrained(tower)
    vision = dict(
        mm_vision_tower=str(tower),
        mm_hidden_size=32,
        mm_projector_type="mlp2x_gelu",
        mm_vision_select_layer=-2,
    )
    config = LlavaConfig(
        **shape, **vision, **request.param, vocab_size=400, num_key_value_heads=2, eos_token_id=None
    )
    config.pad_token_id, config.tokenizer_padding_side = 0, "left"
    model = LlavaLlamaForCausalLM(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim > 1 or "newline" in name:
                parameter.normal_(std=1.3 / parameter.shape[-1] ** 0.5)
    if request.param is ANYRES:  # 1.6 stores its tower, and 1.5 only names it
        model.get_vision_tower().load_model()
    model.save_pretrained(folder)
    model.get_vision_tower().load_model()
    # What the package gets under the transformers that it pins.
    model.get_vision_tower().image_processor = transformers.CLIPImageProcessorPil.from_pretrained(tower)
    return model, write_tokenizer(folder), folder


@pytest.fixture
def live(saved):
    yield saved[0]
    unprune(saved[0])


def package_inputs(saved, *rows):
    """As the package's own scripts make them. A row is its images and its question."""
    model, tokenizer, _ = saved
    ids, images = [], []
    for own, question in rows:
        conversation = conv_templates["vicuna_v1"].copy()
        conversation.append_message("USER", "<image>\n" * len(own) + question)
        conversation.append_message("ASSISTANT", None)
        ids.append(tokenizer_image_token(conversation.get_prompt(), tokenizer, return_tensors="pt"))
        images += own or IMAGES[:1]  # it wants a stand-in for a row with none
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        "inputs": pad(ids, True, padding_side="left"),
        "attention_mask": pad([torch.ones_like(row) for row in ids], True, padding_side="left"),
        "images": process_images(images, model.get_vision_tower().image_processor, model.config),
        "image_sizes": [image.size for image in images],
    }


def for_forward(inputs):
    return {("input_ids" if name == "inputs" else name): x for name, x in inputs.items()}


def converted(saved):
    checkpoint = Checkpoint.open(str(saved[2]))
    return checkpoint, checkpoint.load(torch.device("cpu"), torch.float32)


def test_a_checkpoint_loads_by_name_with_the_packages_prompt_padding_and_logits(saved, live):
    checkpoint, model = converted(saved)
    for images in (IMAGES[:1], IMAGES, []):
        expected = live(**for_forward(package_inputs(saved, (images, "What is this?")))).logits
        assert_close(model(**checkpoint.inputs(images, "What is this?")).logits, expected)


@pytest.mark.parametrize(
    "plan",
    [{"method": "fastv", "k": 2}, {"method": "lookm", "budget": 40}, {"method": "fastv+lookm", "budget": 40}],
)
def test_a_live_model_equals_the_transformers_class_in_a_padded_batch(saved, live, plan):
    rows = [(IMAGES, "What is this?"), ([], "Which one?"), (IMAGES[1:], "Which one is it?")]
    output = generate(prune(live, **plan), package_inputs(saved, *rows))
    report, (checkpoint, model) = last_report(live), converted(saved)
    for row, (images, question) in enumerate(rows):
        solo = generate(prune(model, **plan), checkpoint.inputs(images, question))
        assert report.rows[row].to_dict() == last_report(model).rows[0].to_dict()
        assert held_positions(output[CACHE].layers[-1], row) == held_positions(solo[CACHE].layers[-1])
        assert_close(torch.stack(output.logits)[:, row], torch.stack(solo.logits)[:, 0])
    processor = live.get_vision_tower().image_processor
    assert overlay(IMAGES[1], report, processor, row=2) == overlay(
        IMAGES[1], last_report(model), checkpoint.processor
    )


@pytest.mark.parametrize("plan", [{"method": "fastv", "k": 2}, {"method": "fastv+lookm", "budget": 40}])
def test_a_live_model_over_two_turns(saved, live, plan):
    checkpoint, model = converted(saved)
    inputs, twin_inputs = (
        package_inputs(saved, (IMAGES[:1], "What is this?")),
        checkpoint.inputs(IMAGES[:1], "What is this?"),
    )
    one, twin = generate(prune(live, **plan), inputs), generate(prune(model, **plan), twin_inputs)
    whole, added = package_inputs(saved, (IMAGES, "")), checkpoint.inputs(IMAGES[1:], "Which?")
    new = package_inputs(saved, (IMAGES[1:], "Which?"))["inputs"]
    ids = torch.cat([inputs["inputs"], one.sequences[:, -5:], new], dim=1)
    two = generate(live, {**whole, "inputs": ids, "attention_mask": torch.ones_like(ids)}, cache=one[CACHE])
    ids = torch.cat([twin.sequences, added["input_ids"]], dim=1)
    twin = generate(
        model, {**added, "input_ids": ids, "attention_mask": torch.ones_like(ids)}, cache=twin[CACHE]
    )
    assert last_report(live).to_dict() == last_report(model).to_dict()
    assert_close(torch.stack(two.logits), torch.stack(twin.logits))


@pytest.mark.parametrize("plan", ["tome+scope", "ink+mmtok", "feather"])
def test_a_live_models_encoder_is_hooked_as_the_transformers_classes_is(saved, live, plan):
    rows = [(IMAGES, "What is this?"), (IMAGES[1:], "Which one is it?")]
    output = generate(prune(live, plan), package_inputs(saved, *rows))
    checkpoint, model = converted(saved)
    for row, (images, question) in enumerate(rows):
        solo = generate(prune(model, plan), checkpoint.inputs(images, question))
        assert_close(torch.stack(output.logits)[:, row], torch.stack(solo.logits)[:, 0])


def test_forward_with_labels_a_prefix_and_everything_kept(saved, live):
    inputs = for_forward(package_inputs(saved, (IMAGES[:1], "What is this?")))
    labels = inputs["input_ids"].clone()
    labels[:, :-3] = -100
    stock = live(**inputs, labels=labels).loss
    assert_close(prune(live, "fastv", keep=1.0)(**inputs, labels=labels).loss, stock)
    assert abs(prune(live, "fastv", k=1, keep=2)(**inputs, labels=labels).loss - stock) > 1e-3
    kept = last_report(live).rows[0].images[0].kept_positions
    live(**{**inputs, "input_ids": inputs["input_ids"][:, :-3], "attention_mask": None})
    (image,) = last_report(live).rows[0].images
    assert image.kept_positions == kept
    assert (
        image_prefix(live, **inputs).get_seq_length()
        == inputs["input_ids"][0].tolist().index(-200) + image.tokens
    )


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("tokenizer_padding_side", "right", "answer from the padding"),
        ("tokenizer_model_max_length", 50, "cut an image"),
    ],
)
def test_what_the_package_would_get_wrong_is_refused(saved, live, monkeypatch, name, value, message):
    monkeypatch.setattr(live.config, name, value, raising=False)
    with pytest.raises(VLMPruneError, match=message):
        generate(prune(live, "fastv"), package_inputs(saved, (IMAGES, "Which?"), (IMAGES[:1], "What?")))


@pytest.mark.slow
def test_commands_need_no_package_and_name_a_missing_weight(saved, tmp_path, capsys):
    blocked = "import sys; sys.modules['llava'] = None; from vlmprune.apps.cli import main; sys.exit(main())"
    if "anyres" not in saved[0].config.image_aspect_ratio:
        subprocess.run([sys.executable, "-c", blocked, "check", str(saved[2])], check=True, timeout=300)
    for path in saved[2].iterdir():
        (tmp_path / path.name).write_bytes(path.read_bytes())
    weights = load_file(tmp_path / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "projector.2" not in k}, tmp_path / "model.safetensors")
    assert main(["run", "--model", str(tmp_path)]) == 2
    assert "lacks 2 of its weights" in capsys.readouterr().err
