"""Models that are offloaded, adapted, quantised or wrapped."""

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from support.tiny import CACHE, assert_close, batch, decoder_of, generate, next_turn, prompt, tiny_model
from transformers import BitsAndBytesConfig

from vlmprune import last_report, prune, pruned, unprune

PLAN = {"method": "fastv+h2o", "k": 2, "budget": 20}


def two_turns(model, variant="llava"):
    inputs = batch(prompt(variant, 3, "image", "image", 4), prompt(variant, 2, "image", 2))
    one = generate(model, inputs)
    two = generate(
        model, next_turn(one, inputs, prompt(variant, 3), prompt(variant, "image", 2)), cache=one[CACHE]
    )
    return torch.stack(one.logits + two.logits)


@pytest.mark.parametrize("variant", ["llava", "qwen3-vl", "gemma3"])
@pytest.mark.parametrize("placement", ["auto", "by layer"])
def test_layers_in_memory_and_on_disk(variant, placement, tmp_path):
    whole = tiny_model(variant)
    whole.save_pretrained(tmp_path / "model")
    settings = {"device_map": "auto", "max_memory": {"cpu": whole.get_memory_footprint() * 3 // 4}}
    if placement == "by layer":
        places = {
            f"model.{name}": "cpu" for name, _ in whole.model.named_children() if name != "language_model"
        }
        places |= {f"model.language_model.{x}": "cpu" for x in ("embed_tokens", "norm", "rotary_emb")}
        places |= {f"model.language_model.layers.{i}": "disk" if i % 2 else "cpu" for i in range(4)}
        settings = {"device_map": {**places, "lm_head": "cpu"}}
    model = type(whole).from_pretrained(tmp_path / "model", offload_folder=tmp_path / "offload", **settings)
    assert decoder_of(model).layers[3].mlp.up_proj.weight.is_meta
    assert_close(two_turns(prune(model, **PLAN), variant), two_turns(prune(whole, **PLAN), variant))
    inputs = batch(prompt(variant, 3, "image", 4))
    assert_close(unprune(model)(**inputs).logits, unprune(whole)(**inputs).logits)


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("prune_first", [False, True])
def test_a_lora_adapter_equals_its_merged_weights(task_type, prune_first):
    def adapted(model):
        torch.manual_seed(0)
        config = LoraConfig(
            task_type=task_type, target_modules=["q_proj", "k_proj", "up_proj"], init_lora_weights=False
        )
        return get_peft_model(model, config).eval()

    model = adapted(prune(tiny_model(), **PLAN)) if prune_first else prune(adapted(tiny_model()), **PLAN)
    assert type(model).__name__.startswith("PeftModel")
    logits = two_turns(model)
    assert last_report(model).image_tokens_out == 8
    assert_close(logits, two_turns(prune(adapted(tiny_model()).merge_and_unload(), **PLAN)))
    assert not torch.allclose(logits, two_turns(prune(tiny_model(), **PLAN)), atol=0.01)
    assert "generate" not in vars(unprune(model).get_base_model())


class Int8Linear(torch.nn.Module):
    """As quantised layers are: no float `weight`, and no `in_features`."""

    def __init__(self, linear):
        super().__init__()
        self.scale = float(linear.weight.abs().max()) / 127
        self.register_buffer("packed", (linear.weight / self.scale).round().to(torch.int8))
        linear.weight.copy_(self.packed * self.scale)

    def forward(self, hidden):
        return hidden @ (self.packed * self.scale).T


@pytest.mark.filterwarnings("ignore:Position ids are not supported")
@pytest.mark.parametrize("variant", ["llava", "next-vicuna"])
def test_prompt_tuning_equals_its_virtual_tokens_written_out(variant):
    sizes = {"token_dim": 32, "num_layers": 4, "num_attention_heads": 4, "num_transformer_submodules": 1}
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **sizes)
    model, request = get_peft_model(tiny_model(variant), config), prompt(variant, 3, "image", 4)
    words = prompt(variant, 3, seed=1)
    model.prompt_encoder["default"].embedding.weight.copy_(
        model.get_input_embeddings()(torch.tensor(words.ids))
    )
    written = prune(tiny_model(variant), "fastv", k=2)
    expected = torch.stack(generate(written, batch(words + request)).logits)
    prune(model, "fastv", k=2)
    for use_cache in (True, False):
        assert_close(torch.stack(generate(model, batch(request), use_cache=use_cache).logits), expected)
        assert last_report(model).rows == last_report(written).rows


def test_quantised_linear_layers():
    model, rounded = tiny_model(), tiny_model()
    for name, linear in decoder_of(rounded).named_modules():
        if isinstance(linear, torch.nn.Linear):
            decoder_of(model).set_submodule(name, Int8Linear(linear))
    assert_close(two_turns(prune(model, **PLAN)), two_turns(prune(rounded, **PLAN)))


@pytest.mark.newest_only
@pytest.mark.parametrize("bits", [4, 8])
def test_the_shortcuts_change_nothing_under_bitsandbytes(bits, tmp_path, plain_4bit):
    whole, inputs = tiny_model(), batch(prompt("llava", 3, "image", "image", 4))
    whole.save_pretrained(tmp_path)
    # At this threshold some tokens of a tiny model have outliers, and others none.
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, llm_int8_threshold=1.0)
    model = type(whole).from_pretrained(tmp_path, quantization_config=settings, device_map="cpu")
    widths = []
    decoder_of(model).layers[-1].mlp.register_forward_hook(lambda *call: widths.append(call[2].shape[1]))
    prune(model, "fastv", k=2)
    # Wanting hidden states rules the shortcuts out.
    short, full = (generate(model, inputs, 1, output_hidden_states=x).logits[0] for x in (False, True))
    assert_close(short, full)
    assert widths == [1 if bits == 4 else 23, 23]


def test_a_model_inside_torch_compile_is_found():
    model = tiny_model()
    with pruned(torch.compile(model, backend="eager"), **PLAN) as wrapped:
        assert_close(two_turns(wrapped), two_turns(prune(tiny_model(), **PLAN)))
    assert "generate" not in vars(model)
