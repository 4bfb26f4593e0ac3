"""Real processors for the tiny models, with a word-level tokenizer."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from support.zoo import AUDIO, GLOBAL, PINPOINTS, TILE_PIXELS, VOCABULARY, WRAP, ZOO, has_mrope, is_tiled

SQUARE = {"height": TILE_PIXELS, "width": TILE_PIXELS}
CROPPED = {"size": {"shortest_edge": TILE_PIXELS}, "crop_size": SQUARE}
CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
# The classes that have no processor of their own.
BORROWED = dict.fromkeys(["Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"], "Qwen3VL")


def marks(variant):
    """What stands for an image and for a video in a prompt's text."""
    if has_mrope(variant):
        return "<open><image><close>", "<open><video><close>"
    if variant.startswith("gemma4"):
        return "<image>", "<|video|>"
    return "<open>" if variant == "gemma3" else "<image>", "<video>"


def _template(variant):
    image, video = marks(variant)
    return (
        "{% for message in messages %}{{ message['role'] }} {% for part in message['content'] %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part['type'], part['text']) }}}} "
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
    )


def _tokenizer(variant):
    video = "<|video|>" if variant.startswith("gemma4") else "<video>"
    special = ["<pad>", "<image>", "<fake_token_around_image>", "\n", "<global-img>", "<unk>"]
    special += ["<end_of_utterance>", video, "<open>", "<close>"]
    markers = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    words = ["user", "assistant", "yes", "no", *(f"w{i}" for i in range(VOCABULARY))]
    vocabulary = {token: i for i, token in enumerate([*special, *markers, *words][:VOCABULARY])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([*special, *markers])
    named = {"image_token": "<image>", "context_image_token": "<image>", "video_token": video}
    named |= dict.fromkeys(["vision_start_token", "start_image_token", "boi_token"], "<open>")
    named |= dict.fromkeys(["vision_end_token", "end_image_token", "eoi_token"], "<close>")
    if variant.startswith("gemma4"):
        named |= {"audio_token": special[AUDIO], "boa_token": special[WRAP], "eoa_token": special[GLOBAL]}
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        unk_token="<unk>",
        padding_side="left",
        extra_special_tokens=named,
    )


def _parts(variant, own):
    """The processor's arguments, with `own` laid over its image processor's."""
    name = ZOO[variant][0]

    def images(kind, **settings):
        return {"image_processor": getattr(hf, f"{kind}ImageProcessor")(**{**settings, **own})}

    def both(kind, video_kind=None, video=None, **settings):
        frames = getattr(hf, f"{video_kind or kind}VideoProcessor")(**(video or settings))
        return {**images(kind, **settings), "video_processor": frames}

    if is_tiled(variant):
        sizes = {"size": {"longest_edge": 3 * TILE_PIXELS}, "max_image_size": {"longest_edge": TILE_PIXELS}}
        return {**(both if name == "SmolVLM" else images)(name, **sizes), "image_seq_len": 16}
    if has_mrope(variant):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 16**2, "longest_edge": 48**2}}
        return both("Qwen2VL", "Qwen3VL" if name.startswith("Qwen3") else None, **sizes)
    if name.startswith("Gemma4"):
        parts = both(name, patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
        return {**parts, "feature_extractor": getattr(hf, f"{name}AudioFeatureExtractor")()}
    if name == "InternVL":
        return {**both("GotOcr2", name, {"size": SQUARE}, size=SQUARE, max_patches=4), "image_seq_length": 16}
    if name == "Gemma3":
        return {**images(name, size=SQUARE), "image_seq_length": 16}
    if name == "LlavaOnevision":
        parts = both(name, video={"size": SQUARE}, size=SQUARE, image_grid_pinpoints=PINPOINTS)
        return dict(
            **parts,
            num_image_tokens=16,
            vision_feature_select_strategy="full",
            vision_aspect_ratio="anyres_max_2",
        )
    if name == "LlavaNextVideo":
        return {**both("LlavaNext", name, CROPPED, **CROPPED, image_grid_pinpoints=PINPOINTS), **CLIP}
    if name == "LlavaNext":
        return {**images(name, **CROPPED, image_grid_pinpoints=PINPOINTS), **CLIP}
    if name == "VideoLlava":
        return {**both(name, **CROPPED), **CLIP}
    if "siglip" in variant:
        return {**images("Siglip", size=SQUARE), "patch_size": 8, "vision_feature_select_strategy": "full"}
    return {**images("Llava" if "do_pad" in own else "CLIP", **CROPPED), **CLIP}


def tiny_processor(variant="llava", **image_settings):
    name = ZOO[variant][0]
    kind = getattr(hf, f"{BORROWED.get(name, name)}Processor")
    return kind(
        **_parts(variant, image_settings), tokenizer=_tokenizer(variant), chat_template=_template(variant)
    )
