"""Time several prompts about one page in one `run --each`, beside a separate stock request for each."""

import argparse
import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vlmprune.apps.cli import main

PROMPTS = [f"What is the {x}?" for x in ("total", "date", "company's name", "address", "first item")]


def answer(file: str, prompts: list[str], flags: list[str]) -> tuple[float, list[str]]:
    """The seconds, without loading the model, and the answers."""
    with TemporaryDirectory() as folder, redirect_stdout(io.StringIO()) as printed:
        out = Path(folder, "answers.jsonl")
        asked = [word for prompt in prompts for word in ("--prompt", prompt)]
        if status := main(["run", file, "--each", "--json", "--out", str(out), *asked, *flags]):
            raise SystemExit(status)
        lines: list[Any] = [json.loads(line) for line in out.read_text().splitlines()]
    return json.loads(printed.getvalue())["seconds"], [line["answer"] for line in lines]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to vlmprune run.")
    parser.add_argument("file")
    arguments, others = parser.parse_known_args()
    alone = [answer(arguments.file, [prompt], [*others, "--method", "none"]) for prompt in PROMPTS]
    seconds, answers = answer(arguments.file, PROMPTS, others)
    apart, same = sum(x for x, _ in alone), sum(a == b for (_, [a]), b in zip(alone, answers, strict=True))
    print(
        f"{seconds:.1f} s together and {apart:.1f} s apart: {apart / seconds:.2f}x; {same} answers the same"
    )
