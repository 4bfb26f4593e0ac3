"""The methods to test, from the package's own registry, so that a new one cannot be missed."""

from support.zoo import VARIANTS, ZOO
from vlmprune.methods import METHODS
from vlmprune.models import FAMILIES


def _of_stage(stage):
    return [name for name, method in METHODS.items() if method.stage == stage]


VISION_METHODS, TOKEN_METHODS, CACHE_METHODS = map(_of_stage, ("vision", "tokens", "cache"))


def fits(variant, method):
    """Whether the family's encoder can take these methods, joined by +."""
    family = FAMILIES[f"{ZOO[variant][0]}ForConditionalGeneration"]
    methods = [METHODS[name]() for name in method.split("+")]
    vision = [x for x in methods if x.stage == "vision"]
    if not family.has_encoder:
        return not vision and not any(x.reads_encoder for x in methods if x.stage == "tokens")
    if not family.encodes_tiles:
        return all(x.drops_in_whole_images for x in vision)
    return all(family.tiled or not x.needs_tiles for x in vision)


PACKED = [x for x in VARIANTS if fits(x, "pixelprune") and not fits(x, "tome")]
"""The variants whose encoder takes whole images."""


def removing(method):
    """`prune`'s arguments for these methods, at which each removes something from a tiny prompt."""
    by_stage = {"tokens": {"keep": 0.25}, "cache": {"budget": 20}}
    options = {k: v for name in method.split("+") for k, v in by_stage.get(METHODS[name].stage, {}).items()}
    return {"method": method, **options, **({"k": 2} if "fastv" in method else {})}
