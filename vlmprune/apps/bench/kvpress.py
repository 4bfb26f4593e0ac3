"""kvpress's presses on a decoder of the same shape, in a process of their own."""

import json
import subprocess
from pathlib import Path
from typing import Any

from vlmprune.apps.bench.measure import Spread, paired_ratio
from vlmprune.apps.bench.run import DECODE_TOKENS
from vlmprune.errors import InputError

SHAPE = (
    "model_type",
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "max_position_embeddings",
)
HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")


def _run(python: str, arguments: list[str], given: str = "") -> str:
    try:
        done = subprocess.run([python, "-I", *arguments], input=given, capture_output=True, text=True)
    except OSError as error:
        raise InputError(f"cannot run {python}: {error.strerror}") from None
    if done.returncode:
        raise InputError(
            f"kvpress failed under {python}: {(done.stderr.strip().splitlines() or ['no output'])[-1]}"
        )
    return done.stdout


def check_kvpress(python: str) -> None:
    _run(python, ["-c", "import importlib.metadata as found; found.version('kvpress')"])


def run_kvpress(
    python: str, model: Any, tokens: int, share: float, rounds: int, decode_rounds: int, eager: bool
) -> dict[str, dict[str, Spread]]:
    config = model.config.text_config
    job = {
        "decoder": {name: getattr(config, name) for name in SHAPE + HEADS if hasattr(config, name)},
        "device": str(model.device),
        "dtype": str(model.dtype).removeprefix("torch."),
        "tokens": tokens,
        "share": share,
        "eager": eager,
        "rounds": rounds,
        "decode_rounds": decode_rounds,
        "decode_tokens": DECODE_TOKENS,
    }
    seconds = json.loads(_run(python, [str(Path(__file__).with_name("kvpress_side.py"))], json.dumps(job)))
    prefill, decode = seconds["prefill"], seconds["decode"]
    return {
        name: {
            "prefill": paired_ratio(prefill["stock"], prefill[name]),
            "per_token": paired_ratio(decode["stock"], decode[name]),
            "decoding_of_limit": paired_ratio(decode["short"], decode[name]),
        }
        for name in prefill
        if name not in ("stock", "short")
    }
