"""The methods to test, from the package's own registry, so that a new one cannot be missed."""

from support.zoo import VARIANTS, ZOO
from vlmprune.methods import METHODS, CacheMethod
from vlmprune.models import FAMILIES


def _of_stage(stage):
    return [name for name, method in METHODS.items() if method.stage == stage]


VISION_METHODS, TOKEN_METHODS = map(_of_stage, ("vision", "tokens"))
CACHE_METHODS = [name for name, method in METHODS.items() if issubclass(method, CacheMethod)]  # they evict
QUANTISERS = [name for name in _of_stage("cache") if name not in CACHE_METHODS]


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
    sizes = {METHODS[name].sized_by for name in method.split("+")}
    options = {name: size for name, size in {"keep": 0.25, "budget": 20}.items() if name in sizes}
    return {"method": method, **options, **({"k": 2} if "fastv" in method else {})}
