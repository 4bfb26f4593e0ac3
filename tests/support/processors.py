"""Real processors for the tiny models, with a word-level tokenizer."""

import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from support.zoo import (
    AUDIO,
    CLOSE,
    CLOSE_VIDEO,
    GLOBAL,
    IMAGE,
    NEWLINE,
    OPEN,
    OPEN_VIDEO,
    PINPOINTS,
    TILE_PIXELS,
    VIDEO,
    VOCABULARY,
    WRAP,
    ZOO,
    has_grids,
    is_tiled,
)

SQUARE = {"height": TILE_PIXELS, "width": TILE_PIXELS}
CROPPED = {"size": {"shortest_edge": TILE_PIXELS}, "crop_size": SQUARE}
CLIP = {"patch_size": 8, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
# The classes that have no processor of their own.
BORROWED = dict.fromkeys(["Qwen3VLMoe", "Qwen3_5", "Qwen3_5Moe"], "Qwen3VL") | {
    "Glm4vMoe": "Glm4v",
    "GlmOcr": "Glm46V",
    "LlavaOnevision15": "Exaone4_5_",
    "Mistral3": "Pixtral",
}
SPECIAL = ("<pad>", "<image>", "<fake_token_around_image>", "\n", "<global-img>", "<unk>")
SPECIAL += ("<end_of_utterance>", "<video>", "<open>", "<close>")
# By the start of a variant's name: the tokens that its processor spells for itself.
SPELLED = {
    "gemma4": {VIDEO: "<|video|>"},
    "glm": {
        OPEN: "<|begin_of_image|>",
        CLOSE: "<|end_of_image|>",
        OPEN_VIDEO: "<|begin_of_video|>",
        CLOSE_VIDEO: "<|end_of_video|>",
    },
}


def _special(variant):
    own = next((tokens for start, tokens in SPELLED.items() if variant.startswith(start)), {})
    return [own.get(i, token) for i, token in enumerate(SPECIAL)]


def marks(variant):
    """What stands for an image and for a video in a prompt's text."""
    special = _special(variant)

    def joined(*ids):
        return "".join(special[i] for i in ids)

    if variant.startswith("glm"):
        return joined(OPEN, IMAGE, CLOSE), joined(OPEN_VIDEO, VIDEO, CLOSE_VIDEO)
    if has_grids(variant):
        return joined(OPEN, IMAGE, CLOSE), joined(OPEN, VIDEO, CLOSE)
    return special[OPEN if variant == "gemma3" else IMAGE], special[VIDEO]


def _template(variant):
    image, video = marks(variant)
    return (
        "{% for message in messages %}{{ message['role'] }} {% for part in message['content'] %}"
        f"{{{{ {{'image': '{image}', 'video': '{video}'}}.get(part['type'], part['text']) }}}} "
        "{% endfor %}{% endfor %}{% if add_generation_prompt %}assistant{% endif %}"
    )


def _tokenizer(variant):
    special = _special(variant)
    markers = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    words = ["user", "assistant", "yes", "no", *(f"w{i}" for i in range(VOCABULARY))]
    vocabulary = {token: i for i, token in enumerate([*special, *markers, *words][:VOCABULARY])}
    core = Tokenizer(models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    core.add_special_tokens([*special, *markers])
    named = {"image_token": "<image>", "context_image_token": "<image>", "video_token": special[VIDEO]}
    named |= dict.fromkeys(["vision_start_token", "start_image_token", "boi_token"], special[OPEN])
    named |= dict.fromkeys(["vision_end_token", "end_image_token", "eoi_token"], special[CLOSE])
    if variant.startswith("gemma4"):
        named |= {"audio_token": special[AUDIO], "boa_token": special[WRAP], "eoa_token": special[GLOBAL]}
    if variant == "lighton-ocr":
        named |= {"image_break_token": special[NEWLINE], "image_end_token": special[CLOSE]}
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
    if name == "GraniteDocling":
        return {**images(name, size=SQUARE, max_patches=6), "image_seq_len": 16}
    if name in ("Mistral3", "LightOnOcr"):
        parts = images("Pixtral", size={"longest_edge": 2 * TILE_PIXELS}, patch_size=4)
        tokens = {"image_token": "<image>", "image_break_token": "\n", "image_end_token": "<close>"}
        return {**parts, "patch_size": 4, "spatial_merge_size": 2, **(tokens if name == "Mistral3" else {})}
    if name.startswith("Glm"):  # its bounds count an image twice, and a video's frames together
        size = {"shortest_edge": 2 * 16**2, "longest_edge": 2 * 48**2}
        return both(BORROWED.get(name, name), patch_size=4, size=size)
    if has_grids(variant):
        sizes = {"patch_size": 4, "size": {"shortest_edge": 16**2, "longest_edge": 48**2}}
        if name == "PaddleOCRVL":
            return images(name, **sizes)
        if name == "LlavaOnevision15":
            sizes["temporal_patch_size"] = 1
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
