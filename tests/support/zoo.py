"""A tiny config for each family's real transformers class."""

import os

import transformers

from vlmprune import models

PAD, IMAGE, WRAP, NEWLINE, GLOBAL, ROW_COL, AUDIO, VIDEO, OPEN, CLOSE = range(10)
OPEN_VIDEO, CLOSE_VIDEO = WRAP, GLOBAL  # no family has both pairs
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
    "qwen3-vl-moe": ("Qwen3VLMoe", None),
    "qwen3.5": ("Qwen3_5", None),
    "qwen3.5-moe": ("Qwen3_5Moe", None),
    "internvl": ("InternVL", "qwen2"),
    "gemma3": ("Gemma3", None),
    "gemma4": ("Gemma4", None),
    "gemma4-moe": ("Gemma4", None),
    "gemma4-unified": ("Gemma4Unified", None),
    "glm4v": ("Glm4v", None),
    "glm4v-moe": ("Glm4vMoe", None),
    "glm46v": ("Glm46V", "glm4v_text"),
    "glm-ocr": ("GlmOcr", None),
    "paddleocr": ("PaddleOCRVL", None),
    "rice": ("LlavaOnevision15", "qwen3"),  # LLaVA-OneVision-1.5, by the name of its encoder
    "mistral3": ("Mistral3", "ministral3"),
    "lighton-ocr": ("LightOnOcr", "qwen3"),
    "granite-docling": ("GraniteDocling", None),
}
# Decoders that no family names, each with something of its own. test_decoders.py runs them inside LLaVA.
DECODERS = {
    "phi": {},  # attention beside the MLP, and RoPE on half of each head
    "phi3": {},  # one projection for queries, keys and values
    "gemma": {},  # scaled embeddings
    "granite": {"attention_multiplier": 0.3, "residual_multiplier": 0.7, "embedding_multiplier": 2.0},
    "cohere": {},  # RoPE on adjacent channels
    "cohere2": {"sliding_window": SLIDING_WINDOW},  # no RoPE in its full layers
    "smollm3": {"no_rope_layer_interval": 2},
    "olmo2": {},  # norms after attention and after the MLP
    "mixtral": {"num_local_experts": 4},
}
ZOO |= {f"llava+{decoder}": ("Llava", decoder) for decoder in DECODERS}
ORIGINAL_LLAVAS = ("LlavaLlamaForCausalLM", "LlavaMistralForCausalLM")  # test_original_llava.py builds these


def _variants_of(model_class):
    variants = [x for x, (name, _) in ZOO.items() if f"{name}ForConditionalGeneration" == model_class]
    assert variants or model_class in ORIGINAL_LLAVAS, f"{model_class} is registered, so add it to ZOO"
    return [x for x in variants if "+" not in x] if model_class in dir(transformers) else []


VARIANTS = [variant for model_class in models.FAMILIES for variant in _variants_of(model_class)]
FAMILIES = ["llava", "idefics3"]  # for tests of what no family does differently
# One of each build. The others differ from one of these in ways that no method can tell apart.
BUILDS = ["llava", "idefics3", "next-mistral", "onevision", "qwen2.5-vl", "qwen3-vl", "qwen3.5"]
BUILDS += ["internvl", "gemma3", "gemma4", "mistral3"]


def meets(variant, value, values, turns=4):
    """A build meets all these values, and the other variants take turns. EVERY_PAIR=1 leaves none out."""
    if variant in BUILDS or os.environ.get("EVERY_PAIR"):
        return True
    return (list(ZOO).index(variant) + list(values).index(value)) % turns == 0


def is_tiled(variant):
    return ZOO[variant][0] in ("Idefics3", "SmolVLM")


def has_mrope(variant):
    return variant.startswith(("qwen", "glm", "paddleocr"))


def has_grids(variant):
    """Whether its patches come flattened, with an `image_grid_thw`."""
    return has_mrope(variant) or variant == "rice"


def has_video_tokens(variant):
    return variant.startswith(("qwen", "gemma4", "next-video", "onevision", "video-llava", "rice"))


def has_frames_with_image_ids(variant):
    """These take images or videos in one call, so `prompt` gives them a real video only as "frames"."""
    return variant.startswith("glm")


def has_two_way_images(variant):
    return variant in ("gemma3", "gemma4-moe", "gemma4-unified")


def has_deepstack(variant):
    return variant.startswith(("qwen3-vl", "granite-docling"))


def token_types_name(variant):
    """The input that tells text from images, if the model takes one."""
    if has_mrope(variant) or variant.startswith("gemma4"):
        return "mm_token_type_ids"
    return "token_type_ids" if variant == "gemma3" else None


def _alternating(kind, layers):
    """Layers of this kind and of full attention in turn. The last is always full."""
    return [kind if i % 2 == 0 and i < layers - 1 else "full_attention" for i in range(layers)]


def _qwen(variant, text, patch):
    width = text["hidden_size"]
    text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    if variant.endswith("-moe"):
        text.update(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=width // 2)
    if variant.startswith("qwen3.5"):
        text["rope_parameters"].update(partial_rotary_factor=0.75, mrope_section=[1, 1, 1])
        text["layer_types"] = _alternating("linear_attention", text["num_hidden_layers"])
        text.update(linear_num_key_heads=2, linear_num_value_heads=4)
        text.update(linear_key_head_dim=8, linear_value_head_dim=6)
    if variant == "qwen3.5-moe":
        text["shared_expert_intermediate_size"] = text.pop("intermediate_size") // 2
    wide = dict(out_hidden_size=width, intermediate_size=16)
    return (
        dict(depth=2, num_heads=2, patch_size=patch // 2, hidden_size=16)
        | {
            "qwen2-vl": dict(embed_dim=16, hidden_size=width),
            "qwen2.5-vl": dict(**wide, fullatt_block_indexes=[1], window_size=16, tokens_per_second=2),
            "qwen3-vl": dict(**wide, depth=3, deepstack_visual_indexes=[0, 1, 2], num_position_embeddings=16),
            "qwen3.5": dict(**wide, num_position_embeddings=16),
        }[variant.removesuffix("-moe")]
    )


def _glm(variant, text, patch):
    rope = text["rope_parameters"] = {"rope_type": "default", "rope_theta": 100.0}
    turned = {"partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
    rope.update({"mrope_section": [2, 1, 1]} if variant == "glm-ocr" else turned)
    width = text["hidden_size"]
    if variant == "glm4v-moe":
        text.update(n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=width // 2)
    sizes = dict(hidden_size=16, intermediate_size=16, out_hidden_size=width)
    return dict(**sizes, depth=2, num_heads=2, patch_size=patch // 2, image_size=TILE_PIXELS)


def _gemma4(variant, text, vision):
    layers, width = text["num_hidden_layers"], text["hidden_size"]
    text.update(sliding_window=SLIDING_WINDOW, layer_types=_alternating("sliding_attention", layers))
    text.update(global_head_dim=2 * text["head_dim"], tie_word_embeddings=False)
    sizes = dict(patch_size=vision["patch_size"] // 2, pooling_kernel_size=2)
    if variant == "gemma4":
        text.update(hidden_size_per_layer_input=8, vocab_size_per_layer_input=VOCABULARY)
        text.update(num_kv_shared_layers=2 if layers >= 4 else 0, use_double_wide_mlp=True)
    else:
        text.update(attention_k_eq_v=True, num_global_key_value_heads=1, use_bidirectional_attention="vision")
    if variant == "gemma4-moe":
        text.update(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=width // 2)
        text["hidden_size_per_layer_input"] = 0
    if variant == "gemma4-unified":
        return dict(**sizes, mm_embed_dim=16, output_proj_dims=16, mm_posemb_size=128)
    del vision["image_size"]
    return vision | dict(**sizes, num_key_value_heads=2, head_dim=8, position_embedding_size=256)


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
        **DECODERS.get(decoder, {}),
    )
    vision = dict(
        hidden_size=16, intermediate_size=16, num_hidden_layers=encoder_layers, num_attention_heads=2
    )
    vision.update(image_size=TILE_PIXELS, patch_size=patch)
    settings = {"image_token_id": IMAGE, **({"video_token_id": VIDEO} if has_video_tokens(variant) else {})}
    if is_tiled(variant):
        vision["patch_size"] = patch // 2
        settings.update(scale_factor=2, pad_token_id=PAD)
    elif variant.startswith("qwen"):
        vision = _qwen(variant, text, patch)
        settings.update(vision_start_token_id=OPEN, vision_end_token_id=CLOSE)
    elif variant.startswith("gemma4"):
        vision = _gemma4(variant, text, vision)
        settings.update(
            boi_token_id=OPEN, eoi_token_id=CLOSE, audio_token_id=AUDIO, tie_word_embeddings=False
        )
    elif variant.startswith("glm"):
        vision = _glm(variant, text, patch)
        settings.update(image_start_token_id=OPEN, image_end_token_id=CLOSE, video_token_id=VIDEO)
        settings.update(video_start_token_id=OPEN_VIDEO, video_end_token_id=CLOSE_VIDEO)
    elif variant in ("paddleocr", "rice"):
        vision["patch_size"] = patch // 2
        if variant == "rice":
            vision = dict(depth=2, num_heads=2, patch_size=patch // 2, hidden_size=16, intermediate_size=16)
            vision["out_hidden_size"] = width
        else:
            text["rope_parameters"] = {
                "rope_type": "default",
                "rope_theta": 100.0,
                "mrope_section": [2, 1, 1],
            }
        text["tie_word_embeddings"] = False
        settings.update(vision_start_token_id=OPEN, vision_end_token_id=CLOSE, tie_word_embeddings=False)
    elif variant in ("mistral3", "lighton-ocr"):
        vision.update(model_type="pixtral", patch_size=patch // 2, head_dim=8, image_size=4 * TILE_PIXELS)
        settings.update(tie_word_embeddings=False)
        if variant == "mistral3":  # its queries grow with every 8 positions, not every 16,384
            scaling = {"llama_4_scaling_beta": 0.3, "original_max_position_embeddings": 8}
            text["rope_parameters"] = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 512.0, **scaling}
            text["rope_parameters"].update(mscale=1.0, mscale_all_dim=1.0)
            text["max_position_embeddings"] = 8 * 512
    elif variant == "granite-docling":
        vision.update(patch_size=patch // 2, scale_factor=2, out_hidden_size=width)
        vision["deepstack_visual_indexes"] = [0, 1]
        text.update(attention_multiplier=0.3, embedding_multiplier=2.0, residual_multiplier=0.7)
        text.update(logits_scaling=1.5, tie_word_embeddings=False)
        settings.update(pad_token_id=PAD, tie_word_embeddings=False)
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
