"""One pass through the image encoder, under a plan that acts in it or reads it."""

from collections.abc import Mapping, Sequence
from typing import Any

from vlmprune.engine.vision.base import EncoderPass
from vlmprune.engine.vision.packed import PackedPass
from vlmprune.engine.vision.tiled import TiledPass
from vlmprune.models.towers import Tower
from vlmprune.plan.plan import EncoderPlan
from vlmprune.spans import ImageSpan


def encoder_pass(
    plan: EncoderPlan, tower: Tower, images: Sequence[ImageSpan], arguments: Mapping[str, Any]
) -> EncoderPass:
    """`arguments` are those of the tower's entry."""
    return (TiledPass if tower.layout is None else PackedPass)(plan, tower, images, arguments)
