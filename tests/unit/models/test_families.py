"""The list of families, and adding one."""

import re
from textwrap import dedent

import pytest
import transformers
from support.paths import ROOT
from support.processors import tiny_processor
from support.tiny import batch, prompt, tiny_model
from support.zoo import VARIANTS, ZOO, has_frames_with_image_ids, has_video_tokens

import vlmprune
from vlmprune import Family, VLMPruneError, VLMPruneWarning, last_report, prune, register_family
from vlmprune.apps.cli import main
from vlmprune.io.chat import Turn, chat_inputs
from vlmprune.models import BUILT_IN, FAMILIES
from vlmprune.plan.plan import make_plan


def described(family):
    return " ".join(family.__doc__.split())


def test_the_families_say_what_the_suite_runs():
    tested = {f"{ZOO[x][0]}ForConditionalGeneration": x for x in VARIANTS}
    assert set(FAMILIES) - set(tested) == {"LlavaLlamaForCausalLM", "LlavaMistralForCausalLM"}
    for name, variant in tested.items():
        text = described(FAMILIES[name])
        assert ("supported, with video tokens" in text) == has_video_tokens(variant)
        assert ("supported, with image tokens" in text) == has_frames_with_image_ids(variant)


@pytest.mark.parametrize("family", BUILT_IN, ids=lambda x: x.__name__)
def test_a_family_says_what_auto_chooses(family):
    assert f"`auto` chooses `{make_plan('auto', None, {}).fitted(family, 8).name}`" in described(family)


def test_the_page_names_the_checkpoints_that_run_with_real_weights():
    page, tests = ROOT / "docs/reference/models.md", ROOT / "tests/frontends/test_real_weights.py"
    listed, run = (set(re.findall(r"HuggingFaceTB/[\w-]+", x.read_text())) for x in (page, tests))
    assert listed == run


def test_the_family_in_the_docs_prunes_a_model_that_was_refused(monkeypatch):
    monkeypatch.setattr("vlmprune.models.FAMILIES", dict(FAMILIES))
    stock = tiny_model().config
    config = transformers.VipLlavaConfig(
        text_config=stock.text_config,
        vision_config=stock.vision_config,
        image_token_id=1,
        vision_feature_layers=[-2, -1],
    )
    model = transformers.VipLlavaForConditionalGeneration(config).eval()
    with pytest.raises(VLMPruneError, match="register_family"):
        prune(model, "grid")
    exec(dedent(re.search(r"```python\n(.*?)```", Family.__doc__, re.DOTALL)[1]), {})
    prune(model, "grid", keep=4).generate(**batch(prompt("llava", 2, "image", "image", 2)), max_new_tokens=2)
    assert [image.kept_indices for image in last_report(model).rows[0].images] == [(0, 10)] * 2


def test_a_family_that_is_incomplete_is_refused():
    class Nameless(Family):
        def pictures(self, inputs):
            return []

    for family, message in [(Family, "`pictures` method"), (Nameless, "model_classes")]:
        with pytest.raises(VLMPruneError, match=message):
            register_family(family)


def test_too_old_a_transformers_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setattr("importlib.metadata.version", lambda name: "4.36.2")
    with pytest.raises(VLMPruneError, match=r"4\.36\.2 is too old.*--no-deps llava-torch"):
        _ = vlmprune.prune
    assert main(["run"]) == 2
    assert "pip install -U" in capsys.readouterr().err


def test_the_context_limit_follows_rope_scaling_and_only_warns_in_an_evaluation():
    config, processor = tiny_model().config, tiny_processor()
    config.text_config.max_position_embeddings, chats = 10, [(Turn("user", ("w1 " * 20,)),)]
    with pytest.raises(VLMPruneError, match="limit is 10"):
        chat_inputs(processor, config, chats)
    with pytest.warns(VLMPruneWarning, match="limit is 10"):
        chat_inputs(processor, config, chats, may_overrun=True)
    config.text_config.rope_parameters.update(rope_type="linear", factor=2.5)
    assert chat_inputs(processor, config, chats)["input_ids"].shape == (1, 22)
