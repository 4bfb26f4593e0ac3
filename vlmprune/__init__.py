"""Prune image tokens and bound the KV cache of stock vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from vlmprune.errors import VLMPruneError, VLMPruneWarning

if TYPE_CHECKING:
    from vlmprune.api import image_prefix, last_report, prune, pruned, unprune
    from vlmprune.methods import H2O, FastV, Grid, ImageTokens, LookM, Random, SnapKV, TokenMethod, Window
    from vlmprune.pictures import open_picture
    from vlmprune.report import Report
    from vlmprune.viz.overlay import overlay

__version__ = "0.1.0"

__all__ = [
    "H2O",
    "FastV",
    "Grid",
    "ImageTokens",
    "LookM",
    "Random",
    "Report",
    "SnapKV",
    "TokenMethod",
    "VLMPruneError",
    "VLMPruneWarning",
    "Window",
    "image_prefix",
    "last_report",
    "open_picture",
    "overlay",
    "prune",
    "pruned",
    "unprune",
]


def __getattr__(name: str) -> object:
    # transformers takes seconds to import, which `--help` and a bad option should not wait for.
    if name in __all__:
        for home in ("report", "pictures", "methods", "viz.overlay", "api"):
            module = import_module(f"vlmprune.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'vlmprune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
