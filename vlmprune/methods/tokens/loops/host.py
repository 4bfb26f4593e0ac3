"""The greedy loops in NumPy, a group at a time. There a small step costs a microsecond."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vlmprune.methods.tokens.loops.problems import FIRST, SPENT, Choices, Problems

BLOCK = 32  # rows worked on at a time

Run = tuple[list[int], list[float]]  # one group's choices, and their gains


def spread(problems: Problems) -> Choices:
    """Farthest first, by a matrix of likenesses, starting from the token whose nearest is farthest."""
    matrix = problems.matrix.cpu().numpy()
    return _each(problems, lambda i, size, count: _spread(matrix[i, :size, :size], count))


def cover(problems: Problems) -> Choices:
    """Greedy cover. The matrix at [i, j] is how well j stands in for i, times i's weight."""
    matrix = problems.matrix.cpu().numpy()
    worth = np.ones((len(matrix), 1)) if problems.worth is None else problems.worth.cpu().numpy()
    return _each(problems, lambda i, size, count: _cover(matrix[i, :, :size], worth[i, :size], count))


def volume(problems: Problems) -> Choices:
    """Greedy determinant: Cholesky, pivoting on the greatest variance left. It stops when none is."""
    matrix = problems.matrix.cpu()
    return _each(problems, lambda i, size, count: _volume(matrix[i, :size, :size], count))


def _each(problems: Problems, loop: Callable[[int, int, int], Run]) -> Choices:
    shape, device = (len(problems.sizes), problems.steps), problems.matrix.device
    picks, gains = np.zeros(shape, np.int64), np.full(shape, -np.inf, np.float32)
    for i, size in enumerate(problems.sizes):
        chosen, gained = loop(i, size, min(size, problems.steps))
        picks[i, : len(chosen)], gains[i, : len(chosen)] = chosen, gained
    return torch.from_numpy(picks).to(device), torch.from_numpy(gains).to(device)


def _spread(likeness: np.ndarray, count: int) -> Run:
    np.fill_diagonal(likeness, -np.inf)
    nearest = likeness.max(axis=1)
    chosen, gained = [int(nearest.argmin())], [FIRST - nearest.min()]
    np.fill_diagonal(likeness, np.inf)  # so that none is chosen twice
    nearest = likeness[chosen[0]].copy()
    while len(chosen) < count:
        chosen.append(best := int(nearest.argmin()))
        gained.append(-nearest.item(best))
        np.maximum(nearest, likeness[best], out=nearest)
    return chosen, gained


def _cover(matrix: np.ndarray, worth: np.ndarray, count: int) -> Run:
    """A choice improves the cover of few rows, and only those change the gains."""

    def gains_between(rows: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        total = np.zeros(matrix.shape[1])
        for start in range(0, len(rows), BLOCK):
            own = rows[start : start + BLOCK]
            block, floor = matrix[own], low[own, None]
            np.minimum(block, high[own, None], out=block)
            block -= floor
            total += np.maximum(block, 0, out=block).sum(axis=0)
        return total

    covered, chosen, gained = np.zeros(len(matrix), np.float32), list[int](), list[float]()
    gains, taken = gains_between(np.arange(len(matrix)), covered, covered + np.inf), np.zeros(matrix.shape[1])
    while len(chosen) < count:
        offers = gains * worth - taken
        chosen.append(best := int(offers.argmax()))
        gained.append(offers.item(best))
        better = np.maximum(covered, matrix[:, best])
        gains -= gains_between(np.flatnonzero(better > covered), covered, better)
        covered, taken[best] = better, np.inf
    return chosen, gained


def _volume(kernel: Tensor, count: int) -> Run:
    """The likeliest next pivots are brought up to date together, so the factors are read once for all."""
    variances, chosen, gained = kernel.diagonal().numpy().copy(), list[int](), list[float]()
    factors = kernel.new_empty(count, len(kernel))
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
        chosen.append(best)
        gained.append(variances.item(best))
        rows[step] /= np.sqrt(variances[best])
        variances -= rows[step] ** 2
        variances[best] = -np.inf
    return chosen, gained
