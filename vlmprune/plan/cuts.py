"""Where a token method cuts in a given decoder, and whose attention it reads there."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from vlmprune.errors import OptionError
from vlmprune.methods import TokenMethod
from vlmprune.models.layers import LayerSpec, depth_of_keys


class PlacedCut(NamedTuple):
    layer: int  # tokens are dropped before this layer
    reads: int | None  # the layer whose attention the method gets
    asked: int  # where it would be if every layer had attention


def place_cuts(method: TokenMethod | None, layers: Sequence[LayerSpec]) -> tuple[PlacedCut, ...]:
    """Place each cut. It reads the nearest layer that has attention, and moves if that layer is later."""
    placed: list[PlacedCut] = []
    for asked in () if method is None else _checked_cuts(method, depth_of_keys(layers)):
        assert method is not None
        # A layer's keys must be those of the tokens that the cut chooses among.
        start, moves = placed[-1].layer if placed else 0, method.reads_attention and asked > 0
        end = len(layers) - 1 if moves else asked
        readable = [x.index for x in layers[start:end] if x.source is not None and x.source >= start]
        reads = min(readable, key=lambda x: abs(x - asked + 1), default=None)
        if reads is not None or not moves:
            placed.append(PlacedCut(asked if reads is None else max(asked, reads + 1), reads, asked))
        elif not placed:
            raise OptionError(
                f"{method.name} scores by attention, and in this decoder only the last layer has any: "
                "use a method that needs none, such as divprune"
            )
    return tuple(placed)


def sized_for(method: TokenMethod, average: int, total: int, layers: Sequence[LayerSpec]) -> TokenMethod:
    """The method with the `keep` at which a layer gets about `average` of `total` image tokens."""
    if method.per is not None:
        raise OptionError(f"tokens is for a whole prompt, and per={method.per} is not: give keep instead")
    depth, cuts = len(layers), [cut.layer for cut in place_cuts(method, layers)]

    def sized(count: int) -> TokenMethod:
        return method.with_options({"keep": as_keep(count)})

    above = bisect_left(
        range(total), float(average), key=lambda n: sized(n).layer_average(total, depth, cuts)
    )
    candidates = map(sized, (above, above - 1))
    return min(candidates, key=lambda x: abs(x.layer_average(total or 1, depth, cuts) - average))


def as_keep(count: int) -> int | float:
    return count if count > 1 else 1e-9  # a fraction keeps at least one token, and the int 1 is refused


def _checked_cuts(method: TokenMethod, layers: int) -> tuple[int, ...]:
    cuts = tuple(method.cuts(layers))
    if not cuts or any(not isinstance(x, int) or x < 0 for x in cuts) or cuts != tuple(sorted(set(cuts))):
        raise OptionError(f"{type(method).__name__}.cuts must return layer numbers that rise, not {cuts}")
    if "keys" in method.needs and not cuts[0]:
        raise OptionError(f"{method.name} reads the keys of layer k-1, so k must be 1 or more")
    return cuts
