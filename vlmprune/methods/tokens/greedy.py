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
BLOCK = 32  # rows worked on at a time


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
    """Greedy cover. `stands_in[i, j]` is how well j stands in for i, times i's weight; `worth` scales gains.

    A choice improves the cover of few rows, and only those change the gains.
    """
    matrix = stands_in.cpu().contiguous().numpy()
    scale = 1.0 if worth is None else worth.cpu().numpy()

    def gains_between(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        total = np.zeros(matrix.shape[1])
        for start in range(0, len(rows), BLOCK):
            own = rows[start : start + BLOCK]
            block, floor = matrix[own], low[own, None]
            np.minimum(block, high[own, None], out=block)
            block -= floor
            total += np.maximum(block, 0, out=block).sum(axis=0)
        return total

    covered, chosen = np.zeros(len(matrix), np.float32), list[int]()
    gains, taken = gains_between(np.arange(len(matrix)), covered, covered + np.inf), np.zeros(matrix.shape[1])
    while len(chosen) < count:
        chosen.append(best := int((gains * scale - taken).argmax()))
        better = np.maximum(covered, matrix[:, best])
        gains -= gains_between(np.flatnonzero(better > covered), covered, better)
        covered, taken[best] = better, np.inf
    return chosen


def greatest_volume(kernel: Tensor, count: int) -> list[int]:
    """Greedy determinant: Cholesky, pivoting on the greatest variance left. It stops when none is.

    The likeliest next pivots are brought up to date together, so that the factors are read once for all.
    """
    kernel = kernel.cpu()
    variances, chosen = kernel.diagonal().numpy().copy(), list[int]()
    factors = torch.empty(count, len(kernel))
    rows, ready, since = factors.numpy(), dict[int, Tensor](), 0
    while len(chosen) < count and variances[best := int(variances.argmax())] > SPENT:
        step = len(chosen)
        if best not in ready:
            likely = [best, *torch.from_numpy(variances).topk(min(BLOCK, len(kernel))).indices.tolist()]
            left = kernel[likely].addmm_(factors[:step, likely].T, factors[:step], alpha=-1)
            ready, since = dict(zip(likely, left, strict=True)), step
        torch.addmv(
            ready[best], factors[since:step].T, factors[since:step, best], alpha=-1, out=factors[step]
        )
        rows[step] /= np.sqrt(variances[best])
        variances -= rows[step] ** 2
        variances[best] = -np.inf
        chosen.append(best)
    return chosen
