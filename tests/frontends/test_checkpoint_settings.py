"""A checkpoint's own settings and tokens, as a document model ships them."""

import json
from pathlib import Path

import pytest
import torch
from support.documents import drawing
from support.processors import tiny_processor
from support.tiny import tiny_model
from transformers import GenerationConfig

from vlmprune import VLMPruneError, VLMPruneWarning, inspect, prune
from vlmprune.apps.cli import main
from vlmprune.io.answers import Decoder


def without_a_cache():
    model = tiny_model()
    model.generation_config.use_cache = model.config.text_config.use_cache = False
    return model


def test_the_library_says_when_the_checkpoint_turns_the_cache_off():
    model, inputs = (
        without_a_cache(),
        tiny_processor()(text="<image> w1", images=[drawing(1)], return_tensors="pt"),
    )
    assert inspect(model, max_new_tokens=2, **inputs).budget
    with pytest.warns(VLMPruneWarning, match="turns the cache off.*pass use_cache=True"):
        prune(model, "fastv").generate(**inputs, max_new_tokens=2)
    for chosen in (True, False):  # the caller knows, so there is no warning
        model.generate(**inputs, max_new_tokens=2, use_cache=chosen)
    with pytest.raises(VLMPruneError, match=r"generation_config turns the cache off.*h2o needs one"):
        prune(model, "h2o").generate(**inputs, max_new_tokens=2)


@pytest.mark.parametrize(
    "setting", [{"use_cache": False}, {"cache_implementation": "static", "prompt_lookup_num_tokens": 3}]
)
def test_commands_use_a_plain_cache_whatever_it_ships_with(tmp_path, capsys, setting):
    model = without_a_cache()
    model.generation_config.update(**{"use_cache": True, **setting})
    for saved in (model, tiny_processor()):
        saved.save_pretrained(tmp_path)
    assert main(["check", str(tmp_path), "--method", "fastv+h2o", "--max-new-tokens", "3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["answers"]["items"] == 1


@pytest.fixture
def tagging():
    """A processor whose markup is made of special tokens."""
    processor = tiny_processor()
    processor.tokenizer.backend_tokenizer.add_special_tokens(["<cell>", "</cell>"])
    return processor


def test_markup_is_kept_and_the_chats_own_tokens_are_not(tagging):
    ids = tagging.tokenizer.convert_tokens_to_ids
    tokens = ids(["<cell>", "w1", "<image>", "</cell>", "<end_of_utterance>", "<pad>", "w2"])
    settings = GenerationConfig(eos_token_id=[ids("<end_of_utterance>")])
    decoder = Decoder(tagging, settings)
    assert (decoder.text(torch.tensor(tokens)), decoder.length(tokens)) == ("<cell> w1 </cell>", 5)
    assert [decoder.was_cut(tokens[:n]) for n in (4, 5)] == [True, False]
    assert Decoder(tagging, settings, keeps_tags=False).text(tokens) == "w1"
    plain = ids(["<global-img>", "w1"])
    assert [Decoder(tiny_processor(), settings, x).text(plain) for x in (None, True)] == [
        "w1",
        "<global-img> w1",
    ]


def test_an_answer_that_ends_by_itself_is_not_marked_as_cut(tmp_path, capsys):
    def run():
        assert main(["run", "--model", str(tmp_path), "--max-new-tokens", "4", "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    for saved in (tiny_model(), processor := tiny_processor()):
        saved.save_pretrained(tmp_path)
    cut, path = run(), Path(tmp_path, "generation_config.json")
    last = processor.tokenizer.convert_tokens_to_ids(cut["answer"].split()[-1])
    path.write_text(json.dumps({**json.loads(path.read_text()), "eos_token_id": last}))
    assert (cut["truncated"], run()["truncated"]) == (True, False)
