"""The model classes, versions and modes of vLLM that a plan can be served on."""

from collections.abc import Iterator
from typing import Any

from vlmprune.errors import UnsupportedError

KEY = "vlmprune"  # in --hf-overrides, in a request's mm_processor_kwargs, and as a speculative method
OLDEST, NEWEST = (0, 32), (0, 36)
OLDEST_WITH_DRAFTS = (0, 36)
CLASSES = tuple(
    f"{name}ForConditionalGeneration"
    for name in (
        "Llava",
        "LlavaNext",
        "LlavaOnevision",
        "Idefics3",
        "SmolVLM",
        "Qwen2_5_VL",
        "Qwen3VL",
        "Qwen3_5",
    )
)
# With these, a longer table of rotations begins as the shorter one does.
EXTENSIBLE_ROPES = ("default", "linear", "llama3")
OTHER_ROUTE = "`vlmprune serve`, which takes every method and family"


def is_supported(version: str, oldest: tuple[int, int] = OLDEST) -> bool:
    numbers = version.split(".")[:2]
    return all(map(str.isdigit, numbers)) and oldest <= tuple(map(int, numbers)) <= NEWEST


def check_version(version: str) -> None:
    if not is_supported(version):
        oldest, newest = (".".join(map(str, x)) for x in (OLDEST, NEWEST))
        raise UnsupportedError(
            f"vlmprune works with vLLM {oldest} to {newest}, not {version}: install one of those, "
            f"or use {OTHER_ROUTE}"
        )


def check_model(config: Any) -> None:
    """`config` is vLLM's ModelConfig."""
    if config.architecture not in CLASSES or config.using_transformers_backend():
        raise UnsupportedError(
            f"vlmprune is not tested on vLLM's {config.architecture}: use one of {', '.join(CLASSES)}, "
            f"or {OTHER_ROUTE}"
        )
    _refuse(_model_modes(config))


def check_engine(config: Any) -> None:
    """`config` is vLLM's VllmConfig."""
    _refuse(_engine_modes(config))


def _model_modes(config: Any) -> Iterator[tuple[object, str, str]]:
    media, rope = config.multimodal_config, getattr(config.hf_text_config, "rope_parameters", None) or {}
    videos, kind = media.limit_per_prompt.get("video"), rope.get("rope_type", "default")
    yield config.runner_type != "generate", f"--runner {config.runner_type}", "use --runner generate"
    yield not media.get_limit_per_prompt("image"), "a server that takes no images", "remove the plan"
    yield videos is not None and videos.count, "video", f"remove its limit, or use {OTHER_ROUTE}"
    yield media.video_pruning_rate, "--video-pruning-rate", "remove it"
    yield media.enable_mm_embeds, "--enable-mm-embeds", "send images"
    yield config.enable_prompt_embeds, "--enable-prompt-embeds", "send text and images"
    yield media.mm_encoder_only, "--mm-encoder-only", "run the encoder beside the decoder"
    yield media.mm_processor_cache_type == "shm", "--mm-processor-cache-type shm", "use lru"
    yield config.enable_sleep_mode, "--enable-sleep-mode", "remove it"
    yield config.get_sliding_window(), "a sliding window", "pass --disable-sliding-window"
    yield not config.uses_mrope and kind not in EXTENSIBLE_ROPES, f"{kind} RoPE", f"use {OTHER_ROUTE}"


def _engine_modes(config: Any) -> Iterator[tuple[object, str, str]]:
    from vllm import envs

    parallel, instead = config.parallel_config, "use tensor or data parallelism"
    yield parallel.pipeline_parallel_size > 1, "pipeline parallelism", instead
    yield parallel.prefill_context_parallel_size > 1, "context parallelism", instead
    yield parallel.decode_context_parallel_size > 1, "context parallelism", instead
    yield parallel.use_ubatching, "micro-batches", "remove --enable-dbo and --ubatch-size"
    drafts = config.speculative_config
    yield (
        drafts and getattr(drafts, "custom_method", None) != KEY,
        "vLLM's own speculative methods",
        f'remove --speculative-config, or on vLLM 0.36 give it "method": "{KEY}"',
    )
    yield config.lora_config, "LoRA adapters", "merge the adapter into the weights"
    yield config.kv_transfer_config, "a KV connector", "remove it"
    yield config.ec_transfer_config, "an encoder cache connector", "remove it"
    yield config.weight_transfer_config, "weight transfer", "remove it"
    yield config.compilation_config.cudagraph_mm_encoder, "cudagraph_mm_encoder", "turn it off"
    yield envs.VLLM_USE_RUST_FRONTEND, "the Rust front end", "unset VLLM_USE_RUST_FRONTEND"


def _refuse(modes: Iterator[tuple[object, str, str]]) -> None:
    for is_on, mode, remedy in modes:
        if is_on:
            raise UnsupportedError(f"vlmprune cannot serve a plan in vLLM with {mode}: {remedy}")
