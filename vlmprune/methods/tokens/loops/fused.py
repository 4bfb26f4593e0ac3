"""The greedy loops of `host` as launches of Triton kernels, for all groups at once.

Steps follow one another, so one program takes many of a group's steps, and reads only a few rows in each.
What needs the whole matrix runs between such launches, across the GPU. No program waits for another.
"""

import torch

from vlmprune.methods.tokens.loops import launcher
from vlmprune.methods.tokens.loops.batched import spread_start
from vlmprune.methods.tokens.loops.problems import SPENT, Choices, Problems

PANEL = 32  # pivots between two updates of the whole matrix
TILE = 64  # the side of a program's share of that update
STRIP_ROWS, STRIP_COLUMNS = 128, 32  # what a program reads at a time, as it sums a cover's gains
MANY_ROWS = 64  # for a step of a cover to change: summing afresh across the GPU is then quicker
MOST_SINGLE_STEPS, LEAST_RUN = 48, 32


def spread(problems: Problems) -> Choices:
    groups, _, tokens = problems.matrix.shape
    picks, gains = problems.no_choices()
    picks[:, 0], gains[:, 0] = spread_start(problems)
    arguments = problems.matrix, picks, gains, tokens, problems.steps
    launcher.launch("spread_steps", (groups,), *arguments, **_block(tokens))
    return picks, gains


def cover(problems: Problems) -> Choices:
    matrix, barred, steps = problems.matrix, problems.barred(), problems.steps
    groups, rows, tokens = matrix.shape
    picks, gains = problems.no_choices()
    worth = torch.ones_like(barred) if problems.worth is None else problems.worth.contiguous()
    covered, totals = matrix.new_zeros(groups, rows), torch.empty_like(barred)
    changed, before = torch.empty_like(covered, dtype=torch.int32), torch.empty_like(covered)
    # Step t changes about rows / t rows. Later sums only keep rounding from building up in float32.
    singles, run = min(rows // MANY_ROWS, MOST_SINGLE_STEPS, steps), max(LEAST_RUN, rows // MANY_ROWS)
    firsts = [*range(singles), *range(singles, steps, run)]
    for first, last in zip(firsts, [*firsts[1:], steps], strict=True):
        grid, strip = (groups, -(-tokens // STRIP_COLUMNS)), {"ROWS": STRIP_ROWS, "COLUMNS": STRIP_COLUMNS}
        launcher.launch("cover_totals", grid, matrix, covered, totals, rows, tokens, **strip)
        tensors = matrix, covered, totals, worth, barred, changed, before, picks, gains
        counts = rows, tokens, steps, first, last
        launcher.launch("cover_steps", (groups,), *tensors, *counts, **_block(max(rows, tokens)))
    return picks, gains


def volume(problems: Problems) -> Choices:
    kernel, steps = problems.matrix, problems.steps
    groups, _, tokens = kernel.shape
    picks, gains = problems.no_choices()
    variances = kernel.diagonal(dim1=1, dim2=2).clone(memory_format=torch.contiguous_format)
    factors, tiles = kernel.new_empty(groups, PANEL, tokens), -(-tokens // TILE)
    for first in range(0, steps, PANEL):
        if first:
            grid = groups, tiles, tiles
            launcher.launch("volume_update", grid, kernel, factors, tokens, PANEL=PANEL, TILE=TILE)
        tensors = kernel, variances, factors, picks, gains
        counts = tokens, steps, first, min(first + PANEL, steps)
        launcher.launch(
            "volume_steps", (groups,), *tensors, *counts, SPENT=SPENT, PANEL=PANEL, **_block(tokens)
        )
    return picks, gains


def _block(length: int) -> dict[str, int]:
    """A program holds a whole row in its registers. Few sizes exist, as each is compiled on first use."""
    block = max(1024, 1 << (length - 1).bit_length())
    return {"BLOCK": block, "num_warps": min(16, block // 256)}
