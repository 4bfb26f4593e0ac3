"""Names, objects, options and YAML files become plans, or clear errors."""

import pytest
import yaml
from support.paths import ROOT

from vlmprune import FastV, LookM, SnapKV, VLMPruneError, Window
from vlmprune.methods import METHODS
from vlmprune.models import FAMILIES
from vlmprune.plan.plan import Plan, make_plan

PRESETS = ROOT / "configs"


def plan(method=None, config=None, **options):
    return make_plan(method, config, options)


def test_every_spelling_gives_the_same_plan():
    expected = Plan(FastV(k=2, keep=0.25), LookM(budget=128))
    assert plan("fastv+lookm", k=2, keep=0.25, budget=128) == expected
    assert plan("LookM + FastV", k=2, r="75%", **{"lookm.budget": 128}) == expected
    assert plan([FastV(k=2), "lookm"], r=0.75, budget=128) == expected
    assert plan("fastv+sink", **{"sink.positions": "compact"}) == Plan(FastV(), Window(positions="compact"))
    assert plan("snapkv", window=8) == Plan(cache=SnapKV(window=8))


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("fastv", {"kep": 0.5}, "did you mean 'keep'"),
        ("fastv", {"budget": 0.5}, "belongs to lookm"),
        ("fast", {}, "did you mean 'fastv'"),
        ("fastv+", {}, "unknown method ''"),
        ("fastv+random", {}, "same stage"),
        ("fastv+window", {"positions": "compact"}, "fastv.positions or window.positions"),
        ("fastv", {"window.sinks": 2}, "the plan is fastv"),
        ("fastv", {"k": 2, "fastv.k": 3}, "twice"),
        ("fastv", {"keep": 1}, "ambiguous"),
        ("fastv", {"keep": 0.5, "r": 0.5}, "not both"),
        *[
            ("fastv", {"keep": bad}, "keep must be")
            for bad in (0, -3, 1.5, 64.0, True, "half", "120%", float("nan"))
        ],
        *[("fastv", {"r": bad}, "r must be") for bad in (1.0, 50, -0.1)],
        *[("fastv", {"k": bad}, "k must be") for bad in (-1, 2.5, "3", True)],
        ("fastv", {"query": "first"}, "last, all, text"),
        ("lookm", {"budget": 1}, "ambiguous"),
        ("lookm", {"budget": 16, "recent": 16}, "at least 17"),
        ("window", {"budget": 4}, "sinks=4"),
        ("snapkv", {"kernel": 4}, "odd"),
        (FastV, {}, r"FastV\(\)"),
        ([], {}, "empty"),
        (None, {"k": 3}, "name a method"),
        ("fastv", {"config": "plan.yaml"}, "not both"),
    ],
)
def test_bad_options(method, options, message):
    with pytest.raises(VLMPruneError, match=message) as raised:
        plan(method, **options)
    assert isinstance(raised.value, ValueError)


@pytest.mark.parametrize("preset", sorted(PRESETS.glob("*.yaml")), ids=lambda path: path.stem)
def test_each_preset_states_its_version_and_holds_the_methods_in_its_name(preset):
    assert "version: 1" in preset.read_text()
    assert all(method.name in preset.stem for method in plan(config=preset).methods)


@pytest.mark.parametrize("method", [*METHODS, "ink+feather+window"])
def test_a_plan_written_as_a_config_reads_back_the_same(tmp_path, method):
    (tmp_path / "plan.yaml").write_text(yaml.safe_dump(plan(method).to_config()))
    assert plan(config=tmp_path / "plan.yaml") == plan(method)


def test_loose_options_override_a_config():
    assert plan(config=PRESETS / "fastv.yaml") == Plan(FastV(k=3, keep=0.5))
    assert plan(config=PRESETS / "fastv.yaml", r=0.9) == Plan(FastV(k=3, keep=0.1))
    assert plan(config=PRESETS / "fastv-k2-r50.yaml", keep=64) == Plan(FastV(k=2, keep=64))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_config_as_editors_save_it(tmp_path, encoding, newline):
    lines = ["---", "# café", "method: [fastv, snapkv]", "keep:\t25%  ", "", "pooling: off", "fastv.k: 2"]
    (tmp_path / "plan.yaml").write_bytes(newline.join(lines).encode(encoding))
    assert plan(config=tmp_path / "plan.yaml") == Plan(FastV(k=2, keep=0.25), SnapKV(pooling="none"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("method: fastv\nkep: 0.5", "did you mean 'keep'"),
        ("method: fastv\nk: [3", "not valid YAML at line 2"),
        ("method: fastv\nk: 2\nk: 3", "line 3: k is set twice"),
        ("method: fastv\nfastv:\n  k: 3", "line 2: options are not nested"),
        ("method: !!python/name:os.system", "not valid YAML"),
        ("method: fastv\nversion: 2", "version 2"),
        ("k: 3", "no method"),
        ("", "name: value"),
        ("\x00\x01", "not valid YAML"),
        pytest.param("[" * 5000, "not valid YAML", id="deep"),
        pytest.param("#" * 200_000, "bytes at most", id="huge"),
    ],
)
def test_a_bad_config_is_named(tmp_path, text, message):
    (tmp_path / "plan.yaml").write_text(text)
    with pytest.raises(VLMPruneError, match=f"plan.yaml.*{message}"):
        plan(config=tmp_path / "plan.yaml")


@pytest.mark.parametrize(
    ("model_class", "expected"),
    [
        ("Qwen2_5_VL", "novel"),
        ("Qwen3VL", "pixelprune+novel"),
        ("Qwen3_5Moe", "pixelprune+novel"),
        ("GlmOcr", "ink"),
        ("Gemma4Unified", "divprune"),
        ("SmolVLM", "ink"),
    ],
)
def test_what_auto_chooses(model_class, expected):
    family = FAMILIES[f"{model_class}ForConditionalGeneration"]
    fitted = plan("auto+snapkv", effort=0.3).fitted(family, 32)
    assert fitted.name == f"{expected}+snapkv"
    assert fitted.cuts(32) == ((8,) if model_class == "Gemma4Unified" else (0,))
    assert any(x.caveat for x in fitted.methods)
    assert not any(x.caveat for x in plan(expected).fitted(family, 32).methods)
