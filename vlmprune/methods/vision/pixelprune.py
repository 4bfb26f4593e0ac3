"""PixelPrune (arXiv:2604.00886)."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from vlmprune.devices import upload
from vlmprune.methods.vision.base import VisionMethod
from vlmprune.methods.vision.content import value_range
from vlmprune.methods.vision.thinning import share_of, thinned
from vlmprune.plan.options import fraction_below_one, share


@dataclass(frozen=True, kw_only=True)
class PixelPrune(VisionMethod):
    """Before the encoder, drop each token whose pixels repeat those of its neighbour.

    Paper: [PixelPrune, arXiv:2604.00886](https://arxiv.org/abs/2604.00886).

    Each block (the pixels of one token) is predicted from the block to its left. The block above is used
    instead in the first column, and wherever the upper left block equals the left one but not the one above.
    A block that equals its prediction is dropped. It is meant for rendered pages and screenshots, and finds
    almost nothing in a photograph or a noisy scan.

    In a tiled encoder it works within each tile and thumbnail. It does not change tiles whose tokens are
    resampled and therefore share patches.

    Args:
        tolerance: The largest error allowed in a pixel, as a share of the image's range of values. At 0,
            blocks must be equal. Later blocks are compared with a dropped block's prediction, so errors
            cannot add up.
        repeats: The share of the repeating blocks to keep, evenly spaced. This option is our addition, and 0
            is the published method.
    """

    sized_by, drops_in_whole_images, drops_in_tiles = "repeats", True, True

    tolerance: float | str = 0.0
    repeats: float | str = 0.0

    def __post_init__(self) -> None:
        self._normalise(
            tolerance=fraction_below_one("tolerance", self.tolerance),
            repeats=share("repeats", self.repeats, allow_zero=True),
        )

    def dropped(self, pixels: Tensor, size: int) -> Tensor:
        # [images, tiles, rows, columns, values]
        blocks = pixels.unfold(3, size, size).unfold(4, size, size).movedim(2, 4).flatten(4)
        if self.tolerance:
            repeats = _near_repeats(blocks, float(self.tolerance) * value_range(pixels).float())
        else:
            repeats = _exact_repeats(blocks)
        return thinned(repeats, share_of(repeats, float(self.repeats))) if self.repeats else repeats

    def why_idle(self) -> str:
        if self.repeats == 1:
            return "repeats=1.0 keeps every block"
        return "no token's own pixels repeat its neighbour's: for a scan or a JPEG, try ink or a tolerance"


def _exact_repeats(blocks: Tensor) -> Tensor:
    def same(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs_().amax(dim=4) == 0  # twice as fast on a CPU as `all`

    as_left = pad(same(blocks[:, :, :, 1:], blocks[:, :, :, :-1]), (1, 0))
    as_above = pad(same(blocks[:, :, 1:], blocks[:, :, :-1]), (0, 0, 1, 0))
    # The upper left equals the left block, and not the one above: an edge runs down between the columns.
    looks_up = pad(as_above[..., :-1], (1, 0)) & ~pad(as_left[:, :, :-1], (0, 0, 1, 0))
    looks_up[..., 0] = True
    return torch.where(looks_up, as_above, as_left)


def _near_repeats(blocks: Tensor, limits: Tensor) -> Tensor:
    """A dropped block stands as its prediction from then on, so that errors cannot add up.

    A block depends only on the two diagonals before its own, so a whole diagonal is decided at a time.
    """
    rows, columns = blocks.shape[2:4]
    # Copied even if it is laid out so already, as it is written to.
    seen = blocks.to(torch.float32, copy=True, memory_format=torch.contiguous_format).flatten(2, 3)
    repeats = torch.zeros(seen.shape[:3], dtype=torch.bool, device=seen.device)

    def near(first: Tensor, second: Tensor) -> Tensor:
        return (first - second).abs_().amax(dim=3, keepdim=True) <= limits[:, None, None, None]

    cells = torch.arange(rows * columns)
    row, column = cells // columns, cells % columns
    # On the top and left edges, both neighbours are the one that exists.
    left, above = (
        torch.where(column > 0, cells - 1, cells - columns),
        torch.where(row > 0, cells - columns, cells - 1),
    )
    corner = torch.where((row > 0) & (column > 0), cells - columns - 1, left)
    order = (row + column).argsort(stable=True)
    places = upload(torch.stack([cells, left, above, corner])[:, order], seen.device)
    for diagonal in places.split((row + column).bincount().tolist(), dim=1)[1:]:
        own, beside, over, between = seen[:, :, diagonal].unbind(dim=2)
        predicted = torch.where(near(between, beside) & ~near(between, over), over, beside)
        is_repeat = near(own, predicted)
        seen.index_copy_(2, diagonal[0], torch.where(is_repeat, predicted, own))
        repeats.index_copy_(2, diagonal[0], is_repeat[..., 0])
    return repeats.unflatten(2, (rows, columns))
