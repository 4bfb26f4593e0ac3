"""What does not fit is refused at start-up, and with no plan vLLM is as stock."""

import logging
import shutil
import subprocess
import sys

import pytest
import vllm
from support.served import ENGINE, checkpoint
from support.tiny import save_checkpoint, tiny_model
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader import get_model_cls

from vlmprune import VLMPruneError, prune
from vlmprune.serving.vllm.startup import ROTARY_ROWS

PLAN = {"method": "divprune", "keep": 0.5}


def configured(plan=PLAN, folder=None, overrides=None, **settings):
    overrides = {"vlmprune": plan, **(overrides or {})}
    return EngineArgs(
        folder or checkpoint("llava"), hf_overrides=overrides, **ENGINE | settings
    ).create_engine_config()


def refused(message):
    return pytest.raises((VLMPruneError, ValueError), match=message)  # pydantic wraps a ValueError


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("fastv", "fastv cuts within the decoder.*vlmprune serve"),
        ("divprune+snapkv", "snapkv rearranges the cache.*use auto"),
        ({"method": "divprune", "keep": 0}, "keep"),
        ({}, "has no vlmprune.yaml"),
    ],
)
def test_a_plan(plan, message):
    with refused(message):
        configured(plan)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel_size": 2}, "pipeline parallelism: use tensor"),
        ({"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}, "speculative"),
        ({"enable_lora": True}, "merge the adapter"),
        ({"compilation_config": {"cudagraph_mm_encoder": True}}, "cudagraph_mm_encoder"),
        ({"enable_mm_embeds": True}, "--enable-mm-embeds"),
        ({"enable_prompt_embeds": True}, "--enable-prompt-embeds"),
        ({"mm_processor_cache_type": "shm"}, "use lru"),
        ({"limit_mm_per_prompt": {"image": 0}}, "takes no images"),
        ({"mm_processor_kwargs": {"vlmprune": PLAN}}, "goes in --hf-overrides"),
        ({"overrides": {"text_config": {"sliding_window": 64}}}, "--disable-sliding-window"),
        (
            {"overrides": {"text_config": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}},
            "dynamic RoPE",
        ),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_a_mode(settings, message):
    with refused(message):
        configured(**settings)


YARN = {"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 1024, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("variant", "text", "rows"),
    [
        ("llava", {}, 2048),
        ("qwen3-vl", {}, 1024),
        ("qwen3-vl", {"rope_parameters": YARN | {"mrope_section": [6, 5, 5]}}, 3072),
    ],
)
def test_the_rows_of_the_rotary_table(variant, text, rows):
    config = configured(folder=checkpoint(variant), overrides={"text_config": text}).model_config
    assert getattr(config.hf_config, ROTARY_ROWS) == rows


def test_an_untested_class(tmp_path):
    with refused("not tested on vLLM's Qwen2VLForConditionalGeneration: use one of Llava"):
        configured(folder=save_checkpoint(tmp_path, "qwen2-vl"), max_model_len=64)


def test_another_version_is_refused_only_with_a_plan(monkeypatch):
    monkeypatch.setattr(vllm, "__version__", "0.37.0")
    with refused("0.32 to 0.36, not 0.37.0"):
        configured()
    assert configured(None).model_config.hf_config.architectures == ["LlavaForConditionalGeneration"]


def test_a_saved_plan_is_served_only_when_asked_for_and_the_log_states_it(tmp_path, caplog):
    prune(tiny_model(), "novel", keep=0.25).save_pretrained(tmp_path / "plan")
    folder = str(shutil.copytree(checkpoint("llava"), tmp_path / "model"))
    shutil.copy(tmp_path / "plan" / "vlmprune.yaml", folder)
    logging.getLogger("vllm.vlmprune").addHandler(caplog.handler)
    for given, keep in [({}, 0.25), ({"config": folder}, 0.25), ({"keep": 3}, 3)]:
        caplog.clear()
        config = configured(given, folder).model_config
        assert f"under novel(k=0, keep={keep}, positions=original, per=image" in caplog.text
        assert get_model_cls(config).__module__.startswith("vlmprune.")
    stock = configured(None, folder).model_config
    assert get_model_cls(stock).__module__.startswith("vllm.") and not stock.uses_mrope


def test_with_no_plan_next_to_nothing_is_imported():
    script = (
        "import sys, vllm.engine.arg_utils as x, vllm.entrypoints.llm; before = set(sys.modules); "
        "x.load_general_plugins(); print(*set(sys.modules) - before)"
    )
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    new = output.splitlines()[-1].split()
    assert "vlmprune.serving.vllm.hooks" in new and len(new) < 12, new
