"""Tiny checkpoints that vLLM can load, requests for them, and what transformers answers."""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from support.processors import tiny_processor
from support.tiny import randomised
from support.zoo import FIRST_WORD, tiny_config
from vlmprune import last_report, prune

VARIANTS = ["llava", "next-vicuna", "onevision", "idefics3", "smolvlm", "qwen2.5-vl", "qwen3-vl"]
ENGINE = dict(dtype="float32", enforce_eager=True, max_model_len=1024, kv_cache_memory_bytes=10**8)
QWEN_NAMES = {
    "<image>": "image_pad",
    "<video>": "video_pad",
    "<open>": "vision_start",
    "<close>": "vision_end",
}
TOKENS, BANNED = 8, dict.fromkeys(range(FIRST_WORD), -100)
_FOLDER = tempfile.TemporaryDirectory()


@cache
def checkpoint(variant):
    """vLLM's CPU attention takes no head under 32 wide, and it spells Qwen's tokens for itself."""
    config, folder = tiny_config(variant, 4, 2, 4, 8, 128), Path(_FOLDER.name, variant)
    text = config.text_config
    text.max_position_embeddings = 1024
    if variant.startswith("qwen"):
        text.rope_parameters["mrope_section"] = [4, 4, 4] if variant == "qwen3.5" else [6, 5, 5]
    if variant.startswith("qwen3"):
        text.rope_parameters["mrope_interleaved"] = True  # as published; transformers takes it for granted
    if variant == "qwen3.5":
        text.linear_key_head_dim = text.linear_value_head_dim = 128
        text.max_position_embeddings = 2048
    if variant == "onevision":
        config.vision_aspect_ratio = "anyres_max_9"
    model = randomised(variant, config)
    model.generation_config.suppress_tokens = None
    model.save_pretrained(folder)
    processor = tiny_processor(variant)
    if variant == "onevision":
        processor.vision_aspect_ratio = config.vision_aspect_ratio
    if variant == "qwen3.5":  # it is always loaded as Qwen's own tokenizer, which would drop whole words
        processor.tokenizer.add_tokens(list(processor.tokenizer.get_vocab()))
    processor.save_pretrained(folder)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")] if variant.startswith("qwen") else ():
        for ours, theirs in QWEN_NAMES.items():
            path.write_text(path.read_text().replace(ours, f"<|{theirs}|>"))
    published_names(folder)
    return str(folder)


def published_names(folder):
    """Some releases of transformers save LLaVA's encoder under names that vLLM does not know."""
    path = Path(folder, "model.safetensors")
    weights = {
        name if "vision_model." in name else name.replace("vision_tower.", "vision_tower.vision_model."): x
        for name, x in load_file(path).items()
    }
    save_file(weights, path, {"format": "pt"})


def picture(seed, width, height):
    """Noise, with the right of it blank."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    pixels[:, width * 2 // 5 :] = 255
    return Image.fromarray(pixels)


def requests(seed):
    """The first two share their images and differ at the end. The third has the second image elsewhere."""
    wide, tall = picture(seed, 96, 64), picture(seed + 1, 61, 64)
    start = ["w1 w2 w3", wide, "w4 w5", tall, "w7 " * 300]
    return [[*start, "w8 w9"], [*start, "w10 w11 w12"], ["w13", tall, "w14"], ["w15 w16"]]


def messages(parts):
    content = [{"type": "text", "text": x} if isinstance(x, str) else {"type": "image"} for x in parts]
    return [{"role": "user", "content": content}]


@cache
def _loaded(folder):
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    return model, transformers.AutoProcessor.from_pretrained(folder)


def prompt_of(folder, parts):
    text = _loaded(folder)[1].apply_chat_template(messages(parts), add_generation_prompt=True)
    return text, [x for x in parts if not isinstance(x, str)]


def on_transformers(folder, plan, parts, forced=None):
    """The greedy or `forced` tokens, their log-probabilities, and the prompt's length once it is pruned."""
    (model, processor), (text, images) = _loaded(folder), prompt_of(folder, parts)
    inputs = processor(text=text, images=images or None, return_tensors="pt")
    prune(model, **plan)
    start = inputs["input_ids"].shape[1]
    output = model.generate(
        **inputs,
        max_new_tokens=TOKENS,
        suppress_tokens=list(range(FIRST_WORD)),
        prefix_allowed_tokens_fn=forced and (lambda _, ids: [forced[len(ids) - start]]),
        return_dict_in_generate=True,
        output_logits=True,
    )
    tokens, report = output.sequences[0, -TOKENS:], last_report(model)
    chances = torch.cat(output.logits).log_softmax(dim=1).gather(1, tokens[:, None])[:, 0]
    dropped = report.image_tokens_in - report.image_tokens_out
    return tokens.tolist(), chances.tolist(), start - dropped


def next_position(folder, parts):
    """That of the stock model's first answer token."""
    (model, processor), (text, images) = _loaded(folder), prompt_of(folder, parts)
    inputs = processor(text=text, images=images, return_tensors="pt")
    if not hasattr(model.model, "get_rope_index"):
        return inputs["input_ids"].shape[1]
    names = ("input_ids", "mm_token_type_ids", "image_grid_thw")
    return int(model.model.get_rope_index(**{x: inputs[x] for x in names})[0].max()) + 1


def on_vllm(engine, folder, plan, asked, predictions=None):
    """`on_transformers` for concurrent requests, and then the tokens that each found in the prefix cache."""
    from vllm import SamplingParams

    prompts = []
    for own, parts in zip(plan if isinstance(plan, list) else [plan] * len(asked), asked, strict=True):
        text, images = prompt_of(folder, parts)
        prompts.append({"prompt": text, **({"multi_modal_data": {"image": images}} if images else {})})
        prompts[-1] |= {} if own is None else {"mm_processor_kwargs": {"vlmprune": own}}
    greedy = {"temperature": 0, "max_tokens": TOKENS, "logprobs": 0, "logit_bias": BANNED}
    extras = [{"prediction": x} for x in predictions] if predictions else [None] * len(asked)
    settings = [SamplingParams(**greedy, extra_args=x) for x in extras]
    found = []
    for output in engine.generate(prompts, settings, use_tqdm=False):
        (answer,) = output.outputs
        chances = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        found.append(
            (list(answer.token_ids), chances, len(output.prompt_token_ids), output.num_cached_tokens)
        )
    return found


def assert_same(found, expected):
    assert (found[0], found[2]) == (expected[0], expected[2])
    torch.testing.assert_close(found[1], expected[1], atol=5e-4, rtol=0)


def forked(function, *arguments):
    """An engine takes over its process, and a fork does not import vLLM again."""
    for name in ("v1.worker.cpu_worker", "v1.engine.core", "model_executor.models.qwen3_vl"):
        import_module(f"vllm.{name}")
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(function, *arguments).result()
