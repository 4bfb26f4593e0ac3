"""Prune image tokens and bound the KV cache of stock vision-language models."""

from importlib import import_module
from typing import TYPE_CHECKING

from vlmprune.errors import VLMPruneError, VLMPruneWarning
from vlmprune.requirements import check_transformers

if TYPE_CHECKING:
    from vlmprune.api import image_prefix, last_report, prune, pruned, unprune
    from vlmprune.apps.inspection import Inspection, inspect
    from vlmprune.apps.viz.overlay import overlay
    from vlmprune.io.documents import open_pages, open_picture
    from vlmprune.methods import (
        DART,
        EVS,
        H2O,
        KIVI,
        SCOPE,
        Auto,
        CacheMethod,
        CDPruner,
        DivPrune,
        Entries,
        Exact,
        FastV,
        Feather,
        Focus,
        Grid,
        ImageTokens,
        Ink,
        LookM,
        MixKV,
        MMTok,
        Novel,
        PixelPrune,
        PyramidDrop,
        Random,
        SnapKV,
        SparseVLM,
        Tiles,
        TokenMethod,
        ToMe,
        VidCom2,
        VisionZip,
        VisPruner,
        Window,
    )
    from vlmprune.models import Family, register_family
    from vlmprune.plan.plugins import register_method
    from vlmprune.report import Report
    from vlmprune.spans import Tile

__version__ = "0.2.0"

__all__ = [
    "DART",
    "EVS",
    "H2O",
    "KIVI",
    "SCOPE",
    "Auto",
    "CDPruner",
    "CacheMethod",
    "DivPrune",
    "Entries",
    "Exact",
    "Family",
    "FastV",
    "Feather",
    "Focus",
    "Grid",
    "ImageTokens",
    "Ink",
    "Inspection",
    "LookM",
    "MMTok",
    "MixKV",
    "Novel",
    "PixelPrune",
    "PyramidDrop",
    "Random",
    "Report",
    "SnapKV",
    "SparseVLM",
    "Tile",
    "Tiles",
    "ToMe",
    "TokenMethod",
    "VLMPruneError",
    "VLMPruneWarning",
    "VidCom2",
    "VisPruner",
    "VisionZip",
    "Window",
    "image_prefix",
    "inspect",
    "last_report",
    "open_pages",
    "open_picture",
    "overlay",
    "prune",
    "pruned",
    "register_family",
    "register_method",
    "unprune",
]


def __getattr__(name: str) -> object:
    # transformers takes seconds to import, which `--help` and a bad option should not wait for.
    if name in __all__:
        check_transformers()
        for home in (
            "report",
            "io.documents",
            "spans",
            "methods",
            "plan.plugins",
            "apps.viz.overlay",
            "models",
            "api",
            "apps.inspection",
        ):
            module = import_module(f"vlmprune.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'vlmprune' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
