"""The methods. Each decides what survives; the engine does the removing."""

from vlmprune.methods.auto import Auto
from vlmprune.methods.base import Method
from vlmprune.methods.cache.base import CacheMethod, Entries
from vlmprune.methods.cache.focus import Focus
from vlmprune.methods.cache.h2o import H2O
from vlmprune.methods.cache.kivi import KIVI
from vlmprune.methods.cache.lookm import LookM
from vlmprune.methods.cache.mixkv import MixKV
from vlmprune.methods.cache.snapkv import SnapKV
from vlmprune.methods.cache.window import Window
from vlmprune.methods.exact import Exact
from vlmprune.methods.selection import select
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.cdpruner import CDPruner
from vlmprune.methods.tokens.dart import DART
from vlmprune.methods.tokens.divprune import DivPrune
from vlmprune.methods.tokens.evs import EVS
from vlmprune.methods.tokens.fastv import FastV
from vlmprune.methods.tokens.feather import Feather
from vlmprune.methods.tokens.grid import Grid
from vlmprune.methods.tokens.mmtok import MMTok
from vlmprune.methods.tokens.novel import Novel
from vlmprune.methods.tokens.pyramiddrop import PyramidDrop
from vlmprune.methods.tokens.random import Random
from vlmprune.methods.tokens.scope import SCOPE
from vlmprune.methods.tokens.sparsevlm import SparseVLM
from vlmprune.methods.tokens.vidcom2 import VidCom2
from vlmprune.methods.tokens.visionzip import VisionZip
from vlmprune.methods.tokens.vispruner import VisPruner
from vlmprune.methods.vision.base import VisionMethod
from vlmprune.methods.vision.ink import Ink
from vlmprune.methods.vision.pixelprune import PixelPrune
from vlmprune.methods.vision.tiles import Tiles
from vlmprune.methods.vision.tome import ToMe

_VISION = (Ink, PixelPrune, Tiles, ToMe)
_TOKENS = (
    Novel,
    FastV,
    DivPrune,
    SCOPE,
    MMTok,
    CDPruner,
    PyramidDrop,
    Feather,
    SparseVLM,
    VisionZip,
    DART,
    VisPruner,
    EVS,
    VidCom2,
    Random,
    Grid,
)
_CACHE = (LookM, H2O, SnapKV, MixKV, Window, Focus, KIVI)
METHODS: dict[str, type[Method]] = {
    method.name: method for method in (Exact, Auto, *_VISION, *_TOKENS, *_CACHE)
}
ALIASES = {"sink": "window"}

__all__ = [
    "ALIASES",
    "DART",
    "EVS",
    "H2O",
    "KIVI",
    "METHODS",
    "SCOPE",
    "Auto",
    "CDPruner",
    "CacheMethod",
    "DivPrune",
    "Entries",
    "Exact",
    "FastV",
    "Feather",
    "Focus",
    "Grid",
    "ImageTokens",
    "Ink",
    "LookM",
    "MMTok",
    "Method",
    "MixKV",
    "Novel",
    "PixelPrune",
    "PyramidDrop",
    "Random",
    "SnapKV",
    "SparseVLM",
    "Tiles",
    "ToMe",
    "TokenMethod",
    "VidCom2",
    "VisPruner",
    "VisionMethod",
    "VisionZip",
    "Window",
    "select",
]
