"""What the methods that choose one token at a time share.

Their loops run on the CPU in NumPy, where a small step costs a microsecond and waits for no device.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from vlmprune.errors import InputError

MOST_TOKENS = 32_768  # all pairs of these take 4 GiB
SPENT = 1e-6  # a variance, where the greatest is 1
REFRESHED = 16  # the stale gains that are worked out again at a time


def cosines(left: Tensor, right: Tensor | None = None) -> Tensor:
    if right is None and len(left) > MOST_TOKENS:
        raise InputError(
            f"this method compares all pairs of image tokens, and takes {MOST_TOKENS:,} in a row at most, "
            f"not {len(left):,}: use fewer frames, or evs"
        )
    with torch.autocast(left.device.type, enabled=False):
        left = normalize(left, dim=1)
        return left @ (left if right is None else normalize(right, dim=1)).T


def as_scores(chosen: Sequence[int], like: Tensor) -> Tensor:
    """Scores that rank the `chosen` first, in order; NaN if `like`, [N, ...], holds one."""
    scores = torch.zeros(len(like))
    scores[list(chosen)] = torch.arange(len(chosen), 0, -1.0)
    return scores if like.isfinite().all() else scores.fill_(torch.nan)


def cover(stands_in: Tensor, worth: Tensor | None, count: int) -> list[int]:
    """Greedy cover. `stands_in[j, i]` is how well j stands in for i, times i's weight; `worth` scales gains.

    A gain can only fall, so an old one is an upper bound, and only the best few are worked out again.
    """
    matrix = stands_in.cpu().contiguous().numpy()
    scale = np.ones(len(matrix), np.float32) if worth is None else worth.cpu().numpy()
    covered = np.zeros(matrix.shape[1], np.float32)
    gains, chosen = np.full(len(matrix), np.inf, np.float32), list[int]()
    fresh = np.zeros(len(matrix), bool)
    while len(chosen) < count:
        best = int(gains.argmax())
        if fresh[best]:
            chosen.append(best)
            np.maximum(covered, matrix[best], out=covered)
            gains[best] = -np.inf
            fresh[:] = False
            continue
        bounds = np.where(fresh, -np.inf, gains)
        stale = np.argpartition(bounds, -min(REFRESHED, len(bounds)))[-REFRESHED:]
        stale = np.append(stale[bounds[stale] > -np.inf], best)
        rows = matrix[stale]
        rows -= covered
        gains[stale], fresh[stale] = np.maximum(rows, 0, out=rows).sum(axis=1) * scale[stale], True
    return chosen


def greatest_volume(kernel: Tensor, count: int) -> list[int]:
    """Greedy determinant: Cholesky, pivoting on the greatest variance left. It stops when none is."""
    kernel = kernel.cpu()
    variances, chosen = kernel.diagonal().numpy().copy(), list[int]()
    factors = torch.empty(count, len(kernel))
    rows = factors.numpy()
    while len(chosen) < count and variances[best := int(variances.argmax())] > SPENT:
        step = len(chosen)
        torch.addmv(kernel[best], factors[:step].T, factors[:step, best], alpha=-1, out=factors[step])
        rows[step] /= np.sqrt(variances[best])
        variances -= rows[step] ** 2
        variances[best] = -np.inf
        chosen.append(best)
    return chosen
