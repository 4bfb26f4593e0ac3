"""What `vlmprune run --each` costs beside the model's own work, on a PDF's pages, repeated as needed.

python benchmarks/each_cost.py speed report.pdf   # against generate on ready tensors, in alternating rounds
python benchmarks/each_cost.py memory report.pdf  # the peak at 100 and 1,000 pages, with a tiny random model
"""

import argparse
import io
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

import pypdfium2 as pdfium
import torch
from transformers import AutoModelForImageTextToText

from vlmprune import open_pages, prune
from vlmprune.apps.cli import main as vlmprune
from vlmprune.apps.cli.arguments import DEFAULT_MODEL
from vlmprune.io.chat import Turn, chat_inputs
from vlmprune.io.loading import Checkpoint

PROMPT, EDGE, BATCH, TOKENS = "What is the title?", 512, 2, 12


def command(source: str, pages: int, model: str, folder: Path) -> list[str]:
    original, copy = pdfium.PdfDocument(source), pdfium.PdfDocument.new()
    copy.import_pages(original, [number % len(original) for number in range(pages)])
    copy.save(folder / "pages.pdf")
    (folder / "answers.jsonl").unlink(missing_ok=True)
    settings = {"model": model, "prompt": PROMPT, "longest-edge": EDGE, "batch-size": BATCH}
    settings |= {"max-new-tokens": TOKENS, "device": "cpu", "out": folder / "answers.jsonl"}
    return [
        "run",
        str(folder / "pages.pdf"),
        "--each",
        "--json",
        *(f"--{k}={v}" for k, v in settings.items()),
    ]


def speed(source: str, folder: Path, pages: int = 8, rounds: int = 4) -> None:
    checkpoint = Checkpoint.open(DEFAULT_MODEL, EDGE)
    model = prune(checkpoint.load(torch.device("cpu"), torch.float32), "fastv")
    command(source, pages, DEFAULT_MODEL, folder)
    chats = [(Turn("user", (page, PROMPT)),) for page in open_pages(folder / "pages.pdf")]
    batches = [chats[i : i + BATCH] for i in range(0, pages, BATCH)]
    ready = [chat_inputs(checkpoint.processor, checkpoint.config, batch) for batch in batches]
    model.generate(**ready[0], max_new_tokens=2)
    for _ in range(rounds):
        began = time.perf_counter()
        for inputs in ready:
            model.generate(**inputs, max_new_tokens=TOKENS)
        alone = pages / (time.perf_counter() - began)
        with redirect_stdout(io.StringIO()) as printed:
            vlmprune(command(source, pages, DEFAULT_MODEL, folder))
        each = pages / json.loads(printed.getvalue())["seconds"]
        print(f"pages a second: generate {alone:.3f}, --each {each:.3f} ({each / alone:.0%})")


def memory(source: str, folder: Path) -> None:
    checkpoint = Checkpoint.open(DEFAULT_MODEL)
    config = checkpoint.config
    narrow = {"hidden_size": 24, "intermediate_size": 24, "num_attention_heads": 1}
    config.vision_config.update({**narrow, "num_hidden_layers": 1})
    config.text_config.update({**narrow, "num_key_value_heads": 1, "num_hidden_layers": 4})
    for part in (AutoModelForImageTextToText.from_config(config), checkpoint.processor):
        part.save_pretrained(folder / "tiny")
    for pages in (100, 1000):
        words = command(source, pages, str(folder / "tiny"), folder)
        child = subprocess.Popen([sys.executable, "-m", "vlmprune", *words], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        print(
            f"{pages} pages: exit status {status}, peak {usage.ru_maxrss / 1024:.0f} MiB"
        )  # Linux counts KiB


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("measure", choices=["speed", "memory"])
    parser.add_argument("pdf")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        {"speed": speed, "memory": memory}[arguments.measure](arguments.pdf, Path(name))
