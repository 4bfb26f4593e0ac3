"""The engine with no plan, compiled, at its limits, and given what it must refuse."""

import shutil
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.served import (
    ENGINE,
    assert_same,
    checkpoint,
    forked,
    next_position,
    on_transformers,
    on_vllm,
    picture,
    requests,
)
from vllm import LLM, SamplingParams
from vllm.engine.arg_utils import EngineArgs

from vlmprune import VLMPruneError
from vlmprune.methods import DivPrune
from vlmprune.serving.vllm.encoder import loaded_family

pytestmark = pytest.mark.filterwarnings("ignore::vlmprune.VLMPruneWarning")
PLAN, STOCK = {"method": "divprune", "keep": 0.25, "per": "image"}, {"method": "divprune", "keep": 1.0}
SMALL_BATCHES = {"max_num_batched_tokens": 64, "max_num_seqs": 4}


def _stock(folder):
    engine = LLM(folder, **ENGINE)
    with pytest.raises(ValueError, match="only to a server that has one"):
        on_vllm(engine, folder, PLAN, requests(0)[:1])
    return on_vllm(engine, folder, None, requests(0))


def test_with_no_plan_it_is_stock_and_a_requests_plan_is_not_ignored():
    folder = checkpoint("llava")
    for found, parts in zip(forked(_stock, folder), requests(0), strict=True):
        assert_same(found, on_transformers(folder, STOCK, parts))


def _compiled(folder):
    engine = LLM(
        folder,
        hf_overrides={"vlmprune": PLAN},
        **ENGINE | {"enforce_eager": False},
        max_num_batched_tokens=16,
        max_num_seqs=4,
    )
    assert engine.llm_engine.vllm_config.compilation_config.mode
    return on_vllm(engine, folder, None, requests(0))


@pytest.mark.parametrize("variant", ["llava", "qwen3-vl"])
def test_a_compiled_decoder(variant):
    folder = checkpoint(variant)
    for found, parts in zip(forked(_compiled, folder), requests(0), strict=True):
        assert_same(found, on_transformers(folder, PLAN, parts))


# 480 image tokens, and 120 once pruned
MANY = [x for seed in range(30) for x in (picture(seed, 32, 32), "w1")]


def _limits(folder):
    engine = LLM(folder, hf_overrides={"vlmprune": PLAN}, **ENGINE, **SMALL_BATCHES)
    for _ in range(2):  # the second time, the processor finds the images in its cache
        with pytest.raises(ValueError, match=r"spans 1,1\d\d, and the model's limit is 1,024"):
            on_vllm(engine, folder, None, [[*MANY, "w2 " * 600]])
        on_vllm(engine, folder, None, [MANY])  # the refused request's images never reached the engine
    with pytest.raises(ValueError, match="cannot end in an image"):
        engine.generate(
            {"prompt": "w1 <image>", "multi_modal_data": {"image": MANY[0]}}, SamplingParams(max_tokens=1)
        )
    with pytest.raises(ValueError, match="needs the image encoder"):
        on_vllm(engine, folder, "visionzip", [MANY])
    return on_vllm(engine, folder, [None, "none"], [[*MANY, "w2 " * 510], MANY])


def test_many_images_at_once_and_an_answer_that_passes_the_last_stock_position():
    folder = checkpoint("llava")
    pruned, whole = forked(_limits, folder)
    assert_same(pruned, on_transformers(folder, PLAN, [*MANY, "w2 " * 510]))
    assert_same(whole, on_transformers(folder, STOCK, MANY))


def _profiled(folder):
    engine = LLM(folder, hf_overrides={"vlmprune": "pixelprune+divprune"}, **ENGINE, **SMALL_BATCHES)
    with patch.object(DivPrune, "compare", autospec=True, side_effect=DivPrune.compare) as compare:
        engine.collective_rpc(lambda worker: worker.model_runner.profile_run())
    return [len(call.args[1]) for call in compare.call_args_list]


def test_memory_is_profiled_under_the_plan_on_images_that_are_not_blank():
    assert set(forked(_profiled, checkpoint("llava"))) == {16}


def _last_positions(folder, plan, parts):
    engine = LLM(folder, hf_overrides={"vlmprune": plan}, **ENGINE, max_num_seqs=4)
    return on_vllm(engine, folder, None, [parts])[0]


def test_an_answer_stays_inside_qwen3s_rotary_table():
    """The image keeps two tokens and spans six positions, so the answer's last tokens pass the limit."""
    folder, plan, image = checkpoint("qwen3-vl"), PLAN | {"keep": 2}, picture(0, 96, 64)
    parts = [image, "w1 " * (1016 - on_transformers(folder, plan, [image, ""])[2])]
    inside = 1 + 1024 - next_position(folder, parts)  # the tokens that are predicted from within the table
    found, expected = forked(_last_positions, folder, plan, parts), on_transformers(folder, plan, parts)
    assert 0 < inside < len(found[0]) == len(expected[0])
    assert_same(*[(tokens[:inside], chances[:inside], n) for tokens, chances, n, *_ in (found, expected)])


def _video(folder):
    engine = LLM(folder, hf_overrides={"vlmprune": PLAN}, **ENGINE)
    with pytest.raises(Exception, match="At most 0 video"):
        engine.generate(
            {"prompt": "<video> w1", "multi_modal_data": {"video": np.zeros((2, 32, 32, 3), np.uint8)}}
        )
    return on_vllm(engine, folder, None, requests(0)[2:3])


def test_a_video_is_refused_and_not_passed_on_whole():
    folder = checkpoint("onevision")
    assert_same(forked(_video, folder)[0], on_transformers(folder, PLAN, requests(0)[2]))


def test_a_quantised_encoder_is_not_read_as_plain_weights(tmp_path):
    path = Path(shutil.copytree(checkpoint("llava"), tmp_path / "model"), "model.safetensors")
    weights = load_file(path)
    name = next(x for x in weights if x.endswith("fc1.weight"))
    save_file(weights | {f"{name}_scale": torch.ones(1)}, path, {"format": "pt"})
    config = EngineArgs(str(path.parent), hf_overrides={"vlmprune": "scope"}, **ENGINE).create_model_config()
    with pytest.raises(VLMPruneError, match=r"fc1\.weight_scale"):
        loaded_family(config, torch.device("cpu"))
