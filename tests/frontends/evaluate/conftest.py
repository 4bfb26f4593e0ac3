import json
from functools import cache

import pytest
from PIL import Image
from support.tiny import save_checkpoint

from vlmprune.apps.evaluate.extra import require_lmms_eval

require_lmms_eval()


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return cache(lambda variant: save_checkpoint(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture
def questions(tmp_path, monkeypatch):
    """Seven questions on four images, with none, one or two each."""
    monkeypatch.chdir(tmp_path)
    for i in range(4):
        Image.effect_mandelbrot((90, 60), (-2 + i / 3, -1, 1, 1 - i / 4), 9 + i).convert("RGB").save(
            f"{i}.png"
        )
    images = ["0.png", "1.png", ["2.png", "0.png"], "3.png", [], "1.png", "2.png"]
    words = [f"w{i}" for i in range(0, 66, 3)]
    rows = [
        {"image": image, "question": " ".join(words[i : 2 * i + 1]), "answers": words, "metric": "contains"}
        for i, image in enumerate(images)
    ]
    (tmp_path / "mine.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return tmp_path / "mine.jsonl"
