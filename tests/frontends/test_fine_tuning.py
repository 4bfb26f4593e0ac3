"""TRL's trainer, which replaces the model's forward, under a plan."""

import shutil

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, PeftModel
from PIL import Image
from support.pages import run_page
from support.processors import tiny_processor
from support.tiny import kept_positions, tiny_model
from trl import SFTConfig, SFTTrainer

from vlmprune import last_report, prune
from vlmprune.api import plan_of
from vlmprune.io.images import SAMPLE_IMAGE

pytestmark = pytest.mark.filterwarnings("error::vlmprune.VLMPruneWarning")
SETTINGS = {"use_cpu": True, "bf16": False, "per_device_train_batch_size": 1, "save_strategy": "no"}


@pytest.fixture(autouse=True)
def training(no_gradients, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with torch.enable_grad():
        yield


def rows(*answers):
    def said(role, *content):
        return [{"role": role, "content": " ".join(content)}]

    image = Image.effect_mandelbrot((32, 32), (-2, -1, 1, 1), 9).convert("RGB")
    return Dataset.from_list(
        [
            {"images": [image], "prompt": said("user", "w1 w2"), "completion": said("assistant", x)}
            for x in answers
        ]
    )


def processor():
    made = tiny_processor()
    made.tokenizer.eos_token = "<end_of_utterance>"
    return made


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_answer_does_not_choose_the_tokens(with_lora):
    model, own, kept = prune(tiny_model(), "fastv", k=2, keep=4), processor(), []
    data = rows("w5 w6 w7", "w30 w9", "w11 w40 w41 w3")
    model(**own(text="user <image> w1 w2 assistant", images=data[0]["images"], return_tensors="pt"))
    expected = kept_positions(model)
    model.model.register_forward_hook(lambda *_: kept.append(kept_positions(model)))
    lora = LoraConfig(target_modules=r".*language_model.*q_proj") if with_lora else None
    settings = SFTConfig("out", max_length=None, max_steps=3, learning_rate=0.0, **SETTINGS)
    SFTTrainer(model, settings, train_dataset=data, processing_class=own, peft_config=lora).train()
    assert kept == [expected] * 3


def test_the_program_in_the_docs():
    tiny_model().save_pretrained("tiny")
    processor().save_pretrained("tiny")
    shutil.copy(SAMPLE_IMAGE, "photo.jpg")
    model = run_page("docs/guides/train.md", [("HuggingFaceTB/SmolVLM-256M-Instruct", "tiny")])["model"]
    assert last_report(model).image_tokens_out == 4
    loaded = prune(PeftModel.from_pretrained(tiny_model(), "my-adapter"), config="my-adapter")
    assert plan_of(loaded) == plan_of(model)
    assert any(x.any() for name, x in loaded.named_parameters() if "lora_B" in name)
