"""How a model is loaded, beside its device and dtype, under the names that transformers gives these options.

The commands, a sweep's config and the lmms-eval plug-in all take what is listed here.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from vlmprune.errors import OptionError
from vlmprune.plan.options import whole_number

# The last of these is a FlashAttention kernel from the Hub, such as kernels-community/flash-attn2.
PRUNABLE_BACKENDS = re.compile(r"sdpa|eager|flash_attention_\d|[\w.-]+/[^|]*flash[^|]*")


def _option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"help": meaning})


@dataclass(frozen=True)
class LoadOptions:
    """Each of these can change an answer."""

    attn_implementation: str | None = _option(
        None,
        "Use sdpa, eager or flash_attention_2, which needs a GPU and a 16-bit type. The default is sdpa.",
    )
    load_in_4bit: bool = _option(
        False,
        "Quantise the decoder to NF4, with bitsandbytes. The image encoder, the projector and the output "
        "layer are not quantised.",
    )
    load_in_8bit: bool = _option(False, "Quantise the decoder to LLM.int8(), with bitsandbytes.")
    max_pixels: int | None = _option(
        None,
        "Scale down any image or frame that has more pixels than this. It applies to Qwen, GLM, "
        "PaddleOCR-VL and OneVision-1.5, where it replaces the longest edge.",
    )
    min_pixels: int | None = _option(
        None, "Scale up any image or frame that has fewer pixels than this, on the same models."
    )

    def __post_init__(self) -> None:
        backend = self.attn_implementation
        if backend is not None and not (isinstance(backend, str) and PRUNABLE_BACKENDS.fullmatch(backend)):
            raise OptionError(
                f"attn_implementation={backend!r} cannot be pruned: use sdpa, eager or flash_attention_2"
            )
        for name in ("load_in_4bit", "load_in_8bit"):
            if not isinstance(value := getattr(self, name), bool):
                raise OptionError(f"{name} must be true or false, not {value!r}")
        if self.load_in_4bit and self.load_in_8bit:
            raise OptionError("give load_in_4bit or load_in_8bit, not both")
        for name in ("max_pixels", "min_pixels"):
            if (value := getattr(self, name)) is not None:
                whole_number(name, value, least=1)

    @classmethod
    def among(cls, settings: Mapping[str, Any]) -> LoadOptions:
        """From those of the `settings` that are load options. None leaves one unset."""
        return cls(**{name: settings[name] for name in LOAD_OPTIONS if settings.get(name) is not None})

    @property
    def bits(self) -> int | None:
        return 4 if self.load_in_4bit else 8 if self.load_in_8bit else None

    def given(self) -> dict[str, Any]:
        """Without those that are unset, so that what was stored before an option existed stays valid."""
        return {name: value for name, value in vars(self).items() if value}


LOAD_OPTIONS = tuple(option.name for option in fields(LoadOptions))
AS_SHIPPED = LoadOptions()
