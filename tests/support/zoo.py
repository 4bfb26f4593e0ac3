"""A tiny config for each family's real transformers class."""

import transformers

from vlmprune import models

PAD, IMAGE, WRAP, NEWLINE, GLOBAL, ROW_COL, _, VIDEO, OPEN, CLOSE = range(10)
FIRST_WORD, VOCABULARY = 10, 96
LAYERS, TILE_PIXELS, SLIDING_WINDOW = 4, 32, 22
PINPOINTS = [[32, 64], [64, 32], [64, 64], [32, 96], [96, 32]]

# By variant: the start of its classes' names, and its decoder.
ZOO = {
    "llava": ("Llava", "llama"),
    "idefics3": ("Idefics3", "llama"),
    "smolvlm": ("SmolVLM", "llama"),
    "llava-mistral": ("Llava", "mistral"),
    "llava-qwen2-siglip": ("Llava", "qwen2"),
    "llava-qwen3": ("Llava", "qwen3"),
    "next-vicuna": ("LlavaNext", "llama"),
    "next-mistral": ("LlavaNext", "mistral"),
    "next-video": ("LlavaNextVideo", "llama"),
    "onevision": ("LlavaOnevision", "qwen2"),
    "video-llava": ("VideoLlava", "llama"),
    "qwen2-vl": ("Qwen2VL", None),
    "qwen2.5-vl": ("Qwen2_5_VL", None),
    "qwen3-vl": ("Qwen3VL", None),
    "internvl": ("InternVL", "qwen2"),
    "gemma3": ("Gemma3", None),
}
ORIGINAL_LLAVAS = ("LlavaLlamaForCausalLM", "LlavaMistralForCausalLM")  # test_original_llava.py builds these


def _variants_of(model_class):
    variants = [x for x, (name, _) in ZOO.items() if f"{name}ForConditionalGeneration" == model_class]
    assert variants or model_class in ORIGINAL_LLAVAS, f"{model_class} is registered, so add it to ZOO"
    return variants


VARIANTS = [variant for model_class in models.FAMILIES for variant in _variants_of(model_class)]
FAMILIES = ["llava", "idefics3"]  # for tests of what no family does differently


def is_tiled(variant):
    return ZOO[variant][0] in ("Idefics3", "SmolVLM")


def has_mrope(variant):
    return variant.startswith("qwen")


def has_video_tokens(variant):
    return has_mrope(variant) or variant in ("next-video", "onevision", "video-llava")


def tiny_config(variant, heads, kv_heads, layers, patch, width, encoder_layers=2):
    name, decoder = ZOO[variant]
    text = dict(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=2 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        pad_token_id=PAD,
        bos_token_id=None,
        eos_token_id=None,
        **({"model_type": decoder} if decoder else {}),
    )
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=encoder_layers, num_attention_heads=2
    )
    vision.update(image_size=TILE_PIXELS, patch_size=patch)
    settings = {"image_token_id": IMAGE, **({"video_token_id": VIDEO} if has_video_tokens(variant) else {})}
    if is_tiled(variant):
        vision["patch_size"] = patch // 2
        settings.update(scale_factor=2, pad_token_id=PAD)
    elif has_mrope(variant):
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
        vision = dict(depth=2, num_heads=2, patch_size=patch // 2, hidden_size=16)
        wide = dict(out_hidden_size=width, intermediate_size=16)
        vision |= {
            "qwen2-vl": dict(embed_dim=16, hidden_size=width),
            "qwen2.5-vl": dict(**wide, fullatt_block_indexes=[1], window_size=16, tokens_per_second=2),
            "qwen3-vl": dict(**wide, depth=3, deepstack_visual_indexes=[0, 1, 2], num_position_embeddings=16),
        }[variant]
        settings.update(vision_start_token_id=OPEN, vision_end_token_id=CLOSE)
    elif variant == "internvl":
        vision.update(patch_size=patch // 2, layer_scale_init_value=1.0)
        settings.update(image_seq_length=16, tie_word_embeddings=False)
    elif variant == "gemma3":
        kinds = ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"]
        text.update(sliding_window=SLIDING_WINDOW, layer_types=kinds[:layers], query_pre_attn_scalar=6)
        text.update(tie_word_embeddings=False)
        vision["patch_size"] = patch // 2
        settings.update(
            mm_tokens_per_image=16, boi_token_id=OPEN, eoi_token_id=CLOSE, tie_word_embeddings=False
        )
    else:
        siglip = variant in ("llava-qwen2-siglip", "onevision")
        vision["model_type"] = "siglip_vision_model" if siglip else "clip_vision_model"
        settings["vision_feature_select_strategy"] = "full" if siglip else "default"
        if name.startswith(("LlavaNext", "LlavaOnevision")):
            settings["image_grid_pinpoints"] = PINPOINTS
        if variant == "onevision":
            settings["vision_aspect_ratio"] = "anyres_max_2"
        if variant == "next-mistral":
            text["sliding_window"] = 2 * SLIDING_WINDOW
    return getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, **settings)
