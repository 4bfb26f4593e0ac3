"""attn_implementation, bitsandbytes and max_pixels, in every front end."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from support.tiny import save_checkpoint
from transformers import AutoModelForImageTextToText

from vlmprune import VLMPruneError
from vlmprune.apps.cli import main
from vlmprune.apps.evaluate.plugin import VLMPrune
from vlmprune.apps.evaluate.sweep.settings import Sweep
from vlmprune.apps.tune.requests import open_measurer
from vlmprune.io.load_options import LoadOptions
from vlmprune.io.loading import Checkpoint, arguments, processes
from vlmprune.measure.keys import model_fingerprint

CPU = torch.device("cpu")
FLAGS = ["--attn-implementation", "eager", "--load-in-8bit", "--max-pixels", "1024", "--min-pixels", "64"]
GIVEN = {"attn_implementation": "eager", "load_in_8bit": True, "max_pixels": 1024, "min_pixels": 64}
ASKING = ["--prompt", "w1", "--max-new-tokens", "2"]
pytestmark = pytest.mark.usefixtures("questions")


class Loaded(BaseException):
    """Ends a command once it has its model."""


def quantised(model):
    return {name: type(x).__name__ for name, x in model.named_modules() if "bitsandbytes" in str(type(x))}


def assert_as_given(model, processor):
    assert {x._attn_implementation for x in (model.config.text_config, model.config.vision_config)} == {
        "eager"
    }
    assert set(quantised(model).values()) == {"Linear8bitLt"}
    size = processor.image_processor.size
    assert (size["shortest_edge"], size["longest_edge"]) == (64, 1024)


@pytest.mark.parametrize(
    "words",
    [
        "run",
        "run --each 0.png",
        "inspect",
        "bench",
        "tune mine.jsonl --method auto",
        "check",
        "demo",
        "eval --tasks mine.jsonl",
    ],
)
def test_every_command_loads_as_told(checkpoints, monkeypatch, words):
    def load(self, *given):
        raise Loaded(real(self, *given), self.processor)

    real = Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", load)
    with pytest.raises(Loaded) as loaded:
        main([*words.split(), "--model", checkpoints("qwen2-vl"), *FLAGS])
    assert_as_given(*loaded.value.args)


def test_the_plug_in_takes_the_names_of_lmms_evals_own_models(checkpoints):
    given = ",".join(f"{name}={value}" for name, value in GIVEN.items())
    lm = VLMPrune.create_from_arg_string(f"pretrained={checkpoints('qwen2-vl')},method=fastv,k=2,{given}")
    assert_as_given(lm.responder.model, lm.responder.processor)
    with pytest.raises(VLMPruneError, match="flash_attention_2 needs a GPU"):
        VLMPrune(checkpoints("llava"), method="none", use_flash_attention_2=True, device="cpu")
    with pytest.raises(VLMPruneError, match="this one is already loaded"):
        VLMPrune(lm.responder.model, processor=lm.responder.processor, load_in_4bit=True)


@pytest.mark.parametrize(("variant", "bits"), [("llava", 4), ("idefics3", 8), ("qwen3-vl", 4), ("gemma3", 8)])
@pytest.mark.usefixtures("plain_4bit")
def test_only_the_decoder_is_quantised_and_it_answers(checkpoints, capsys, variant, bits):
    checkpoint = Checkpoint.open(checkpoints(variant), options=LoadOptions(**{f"load_in_{bits}bit": True}))
    found = quantised(checkpoint.load(CPU, torch.float32))
    assert len(found) == 4 * 7 and all(name.startswith(checkpoint.family.decoder_path) for name in found)
    assert set(found.values()) == {"Linear4bit" if bits == 4 else "Linear8bitLt"}
    flags = ["--model", checkpoint.name, f"--load-in-{bits}bit", "--method", "fastv+snapkv", "--budget", "20"]
    assert main(["run", "0.png", *ASKING, *flags]) == 0
    assert f"load_in_{bits}bit=True" in capsys.readouterr().out


def test_check_passes_in_8_bits_and_puts_the_outliers_back(checkpoints, capsys, monkeypatch):
    models, load = [], Checkpoint.load
    monkeypatch.setattr(Checkpoint, "load", lambda *given: models.append(load(*given)) or models[0])
    assert main(["check", checkpoints("llava"), "--load-in-8bit", "--device", "cpu"]) == 0
    assert "outliers is turned off" in capsys.readouterr().out
    assert {models[0].get_submodule(name).state.threshold for name in quantised(models[0])} == {6.0}


def test_a_shape_is_loaded_as_told_too(monkeypatch):
    def run_bench(model, *_):
        raise Loaded(model)

    monkeypatch.setattr("vlmprune.apps.bench.run.run_bench", run_bench)
    small = "bench --shape llava-1.5-cpu --width 64 --layers 2 --methods snapkv"
    with pytest.raises(Loaded) as loaded:
        main([*small.split(), *FLAGS[:3]])
    (model,) = loaded.value.args
    assert len(quantised(model)) == 2 * 7 and model.config.text_config._attn_implementation == "eager"


@pytest.mark.parametrize("variant", ["qwen2-vl", "qwen3-vl"])
def test_pixel_bounds_are_those_of_the_stock_processor(checkpoints, variant):
    stock = Checkpoint.open(checkpoints(variant)).processor.image_processor
    for bounds, side in (({"max_pixels": 700, "min_pixels": 64}, 90), ({"min_pixels": 1500}, 20)):
        image, options = Image.new("RGB", (side, side)), LoadOptions(**bounds)
        grid = Checkpoint.open(checkpoints(variant), options=options).inputs([image], "w1")["image_grid_thw"]
        size = {"shortest_edge": options.min_pixels, "longest_edge": options.max_pixels or 48**2}
        expected = stock([image], size=size)["image_grid_thw"]
        assert grid.tolist() == expected.tolist() != stock([image])["image_grid_thw"].tolist()


@pytest.mark.parametrize(
    ("variant", "flags", "message"),
    [
        ("llava", "--max-pixels 999", "max_pixels does not apply to llava models: they choose"),
        ("idefics3", "--min-pixels 999", "min_pixels does not apply to idefics3 models: use longest_edge"),
        ("qwen2-vl", "--max-pixels 999 --longest-edge 32", "not both"),
        ("qwen2-vl", "--max-pixels 63", "max_pixels must be a whole number from 64"),
        ("qwen2-vl", "--min-pixels 99999", "more than max_pixels, which is 2304"),
        ("llava", "--load-in-4bit --load-in-8bit", "not both"),
        ("llava", "--attn-implementation flex_attention", "cannot be pruned"),
        ("llava", "--attn-implementation paged|flash_attention_2", "cannot be pruned"),
        ("llava", "--attn-implementation flash_attention_2 --device cpu", "needs a GPU"),
    ],
)
def test_what_cannot_work_is_refused(checkpoints, capsys, variant, flags, message):
    assert main(["run", "--model", checkpoints(variant), *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_missing_library_is_named(checkpoints, monkeypatch):
    monkeypatch.setattr(arguments, "find_spec", lambda name: None)
    for options, package in (
        (LoadOptions(load_in_4bit=True), "bitsandbytes"),
        (LoadOptions("flash_attention_2"), "flash-attn"),
    ):
        checkpoint = Checkpoint.open(checkpoints("llava"), options=options)
        with pytest.raises(VLMPruneError, match=f"pip install.*{package}"):
            checkpoint.load(torch.device("cuda"), torch.float16)


def test_a_quantised_checkpoint_is_not_quantised_again():
    config = Path(save_checkpoint("model"), "config.json")
    config.write_text(
        json.dumps({**json.loads(config.read_text()), "quantization_config": {"load_in_8bit": True}})
    )
    with pytest.raises(VLMPruneError, match="quantised already"):
        Checkpoint.open("model", options=LoadOptions(load_in_4bit=True))


@pytest.mark.parametrize("flags", [FLAGS[:2], FLAGS[2:3], ["--load-in-4bit"], FLAGS[3:5], FLAGS[5:]])
@pytest.mark.usefixtures("plain_4bit")
def test_a_file_of_answers_is_resumed_only_as_it_was_loaded(checkpoints, capsys, flags):
    name, command = flags[0][2:].replace("-", "_"), ["run", "--each", "0.png", *ASKING]
    command += ["--model", checkpoints("qwen2-vl"), "--out"]
    for out, first, other in (("plain.jsonl", [], flags), ("given.jsonl", flags, [])):
        assert main([*command, out, *first]) == 0
        assert (name in json.loads(Path(out).read_text())["settings"]) == bool(first)
        assert main([*command, out, *other]) == 2
        assert f"another {name}" in capsys.readouterr().err
        assert main([*command, out, *first]) == 0
        assert "1 were answered before" in capsys.readouterr().err


def test_stored_answers_and_features_are_keyed_by_each_option(checkpoints):
    def keys(**options):
        checkpoint = Checkpoint.open(checkpoints("qwen2-vl"), options=LoadOptions(**options))
        measurer = open_measurer(checkpoint.load(CPU, torch.float32), checkpoint, [], Path("stored"))
        return measurer.identity, measurer.features.identity, model_fingerprint(measurer.model)

    found = [keys(), keys(load_in_4bit=True), *(keys(**{name: value}) for name, value in GIVEN.items())]
    # Features are keyed by their pixels as well, so the two bounds on those need not be in their key.
    assert [len(set(kind)) for kind in zip(*found, strict=True)] == [6, 4, 4]
    assert keys(load_in_4bit=True) == found[1]
    stock = AutoModelForImageTextToText.from_pretrained(checkpoints("qwen2-vl"), dtype=torch.float32)
    assert found[0][2] == model_fingerprint(stock)


def test_a_sweeps_config_holds_them_and_flags_override_it(checkpoints):
    command = ["eval", "--tasks", "mine.jsonl", "--limit", "1", "--max-new-tokens", "2", "--out", "out"]
    assert main([*command, "--model", checkpoints("qwen2-vl"), *FLAGS]) == 0
    assert Sweep.build("out/config.yaml", {}, "").loading.given() == GIVEN
    assert "loaded with attn_implementation=eager" in Path("out/results.json").read_text()
    other = Sweep.build("out/config.yaml", {"load_in_4bit": True, "longest_edge": 32}, "")
    assert other.loading == LoadOptions("eager", load_in_4bit=True, min_pixels=64)
    assert not Sweep.build(None, {"tasks": ["pope"]}, "").to_config(Path()).keys() & {*GIVEN, "loading"}
    Path("bad.yaml").write_text("tasks: pope\nload_in_4bit: 'no'\n")
    with pytest.raises(VLMPruneError, match="must be true or false"):
        Sweep.build("bad.yaml", {}, "")


def test_a_process_touches_only_its_own_gpu(monkeypatch):
    touched, state = [], SimpleNamespace(device=torch.device("cuda:3"))
    monkeypatch.setenv("WORLD_SIZE", "4")
    monkeypatch.setattr(processes, "PartialState", lambda **_: state)
    monkeypatch.setattr(torch, "zeros", lambda size, device: touched.append(device) or torch.ones(size))
    assert processes.join_processes("cuda") == (state, state.device)
    assert touched == [state.device]
    state.device = CPU
    with pytest.raises(VLMPruneError, match="was given cpu"):
        processes.join_processes("cuda")
