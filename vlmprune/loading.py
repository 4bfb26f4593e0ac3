"""Loading a model by name, and building its inputs, for the front ends."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from vlmprune.chat import Turn, chat_inputs
from vlmprune.errors import InputError, OptionError
from vlmprune.models import Family, family_for
from vlmprune.plan import Plan

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else "cpu"
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise OptionError(f"device {name!r} cannot be used: {first_line(error)}") from None
    return device


def pick_dtype(name: str, device: torch.device) -> torch.dtype:
    if name != "auto":
        if name not in DTYPES:
            raise OptionError(f"dtype must be auto or one of {', '.join(DTYPES)}, not {name!r}")
        return DTYPES[name]
    if device.type == "cpu":
        return torch.float32  # most CPUs emulate 16 bits, several times slower
    is_native = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if is_native else torch.float16


def first_line(error: BaseException) -> str:
    return (str(error).strip().splitlines() or [type(error).__name__])[0]


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(f"cannot load model {name!r}: {first_line(error)}") from None


@dataclass
class Checkpoint:
    """A model's config and processor. They are small, so a request is checked before any weights load."""

    name: str
    config: Any
    processor: Any
    family: type[Family]

    @classmethod
    def open(cls, name: str, longest_edge: int | None = None) -> Checkpoint:
        name = os.path.expanduser(name)
        with _reading(name):
            config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        family = family_for(config.architectures or [type(config).__name__])
        with _reading(name):
            processor = AutoProcessor.from_pretrained(name, trust_remote_code=False)
        if getattr(processor, "chat_template", None) is None:
            raise InputError(f"model {name!r} has no chat template to put a question in")
        if longest_edge is not None:
            family.set_longest_edge(processor.image_processor, longest_edge)
        return cls(name, config, processor, family)

    def check(self, plan: Plan) -> None:
        plan.check_depth(self.config.text_config.num_hidden_layers)

    def load(self, device: torch.device, dtype: torch.dtype) -> Any:
        with _reading(self.name):
            model, loaded = AutoModelForImageTextToText.from_pretrained(
                self.name, dtype=dtype, device_map=device, output_loading_info=True
            )
        if missing := sorted(loaded["missing_keys"]):
            raise InputError(f"model {self.name!r} lacks {len(missing)} of its weights, such as {missing[0]}")
        return model

    def inputs(self, pictures: Sequence[Image.Image], question: str) -> Any:
        if self.processor.image_token in question:
            raise InputError(
                f"remove {self.processor.image_token} from the prompt: pictures are placed for you"
            )
        return chat_inputs(self.processor, self.config, [(Turn("user", (*pictures, question)),)])
