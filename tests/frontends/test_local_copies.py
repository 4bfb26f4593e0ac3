"""The commands know a model by its config, not by its name."""

from argparse import Namespace

import pytest
from support.published import config_of
from support.tiny import save_checkpoint
from transformers import AutoProcessor

from vlmprune.apps.cli import main
from vlmprune.apps.cli.arguments import DEFAULT_MODEL
from vlmprune.apps.cli.request import ChosenModel


@pytest.mark.parametrize(
    ("checkpoint", "given", "small", "edge"),
    [
        ("smolvlm", None, False, 1024),
        ("smolvlm", None, True, 512),
        ("smolvlm", 1536, False, 1536),
        ("smoldocling", None, False, None),
    ],
)
def test_a_local_copy_gets_the_default_edge(tmp_path, checkpoint, given, small, edge):
    save_checkpoint(tmp_path, "idefics3")
    processor = AutoProcessor.from_pretrained(tmp_path)
    processor.image_processor.max_image_size = {"longest_edge": 512}
    processor.save_pretrained(tmp_path)
    config = config_of(checkpoint)
    config.architectures = ["Idefics3ForConditionalGeneration"]
    config.save_pretrained(tmp_path)
    flags = Namespace(model=str(tmp_path), longest_edge=given, device="cpu", device_map=None, dtype="auto")
    chosen = ChosenModel(flags, small=small)
    assert chosen.longest_edge == edge
    assert edge is None or chosen.checkpoint.processor.image_processor.size["longest_edge"] == edge


def test_a_shape_refuses_the_default_model_like_any_other(capsys):
    assert main(["bench", "--shape", "qwen3-vl-cpu", "--model", DEFAULT_MODEL])
    assert "brings its own model" in capsys.readouterr().err
