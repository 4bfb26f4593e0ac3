"""The methods. Each decides what survives; the engine does the removing."""

from vlmprune.methods.base import Method
from vlmprune.methods.cache.base import CacheMethod
from vlmprune.methods.cache.h2o import H2O
from vlmprune.methods.cache.lookm import LookM
from vlmprune.methods.cache.snapkv import SnapKV
from vlmprune.methods.cache.window import Window
from vlmprune.methods.tokens.base import ImageTokens, TokenMethod
from vlmprune.methods.tokens.evs import EVS
from vlmprune.methods.tokens.fastv import FastV
from vlmprune.methods.tokens.grid import Grid
from vlmprune.methods.tokens.random import Random

METHODS: dict[str, type[Method]] = {
    method.name: method for method in (FastV, EVS, Random, Grid, LookM, H2O, SnapKV, Window)
}
ALIASES = {"sink": "window"}

__all__ = [
    "ALIASES",
    "EVS",
    "H2O",
    "METHODS",
    "CacheMethod",
    "FastV",
    "Grid",
    "ImageTokens",
    "LookM",
    "Method",
    "Random",
    "SnapKV",
    "TokenMethod",
    "Window",
]
