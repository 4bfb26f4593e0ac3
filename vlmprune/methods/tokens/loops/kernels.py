# mypy: ignore-errors
# Triton reads annotations as its own types, so only constants carry one.
"""The Triton kernels that `fused` launches. Every tensor is contiguous, and its first axis is the group.

A NaN can make any lane win a reduction, so each winner is clamped before it becomes an address.
"""

import triton
import triton.language as tl

UNROLL = tl.constexpr(4)  # rows that are loaded together, so that their latencies overlap


@triton.jit(do_not_specialize=["tokens", "steps"])
def spread_steps(likeness, picks, gains, tokens, steps, BLOCK: tl.constexpr):
    """Every step after the first. Each reads one row."""
    group = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    best = tl.load(picks + group * steps).to(tl.int32)
    nearest = tl.full([BLOCK], -float("inf"), tl.float32)
    step = tl.full([], 1, tl.int32)
    while step < steps:
        row = tl.load(likeness + (group * tokens + best) * tokens + at, at < tokens, float("inf"))
        nearest = tl.maximum(nearest, row)
        loss, best = tl.min(nearest, 0, return_indices=True)
        best = tl.minimum(best, tokens - 1)
        tl.store(picks + group * steps + step, best)
        tl.store(gains + group * steps + step, -loss)
        step += 1


@triton.jit(do_not_specialize=["rows", "tokens"])
def cover_totals(matrix, covered, totals, rows, tokens, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """What each token of a strip would add to the cover."""
    group = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    start = tl.full([], 0, tl.int32)
    while start < rows:
        own = start + tl.arange(0, ROWS)
        inside = (own < rows)[:, None] & (columns < tokens)[None, :]
        block = tl.load(matrix + (group * rows + own)[:, None] * tokens + columns[None, :], inside, 0.0)
        floor = tl.load(covered + group * rows + own, own < rows, 0.0)
        total += tl.maximum(block - floor[:, None], 0.0)
        start += ROWS
    tl.store(totals + group * tokens + columns, tl.sum(total, 0), columns < tokens)


@triton.jit(do_not_specialize=["rows", "tokens", "steps", "first", "last"])
def cover_steps(
    matrix, covered, totals, worth, barred, changed, before, picks, gains,
    rows, tokens, steps, first, last, BLOCK: tl.constexpr,
):  # fmt: skip
    """Steps `first` to `last`. Each reads one column, and the rows whose cover it improves."""
    group = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    is_row, is_token = at < rows, at < tokens
    matrix += group * rows * tokens
    changed += group * rows
    before += group * rows
    cover = tl.load(covered + group * rows + at, is_row, 0.0)
    total = tl.load(totals + group * tokens + at, is_token, 0.0)
    scale = tl.load(worth + group * tokens + at, is_token, 0.0)
    bar = tl.load(barred + group * tokens + at, is_token, float("inf"))
    step = first
    while step < last:
        gain, best = tl.max(total * scale - bar, 0, return_indices=True)
        best = tl.minimum(best, tokens - 1)
        tl.store(picks + group * steps + step, best)
        tl.store(gains + group * steps + step, gain)
        bar = tl.where(at == best, float("inf"), bar)
        column = tl.load(matrix + at.to(tl.int64) * tokens + best, is_row, 0.0)
        step += 1
        if step < last:  # after the last step, the totals are summed afresh
            improves = column > cover
            place = tl.cumsum(improves.to(tl.int32), 0) - 1
            tl.store(changed + place, at, improves)
            tl.store(before + place, cover, improves)
            count = tl.sum(improves.to(tl.int32), 0)
            tl.debug_barrier()  # every thread reads that list
            lost = tl.zeros([BLOCK], tl.float32)
            done = tl.full([], 0, tl.int32)
            while done < count:
                for i in tl.static_range(UNROLL):
                    exists = done + i < count
                    row = matrix + tl.load(changed + done + i, exists, 0).to(tl.int64) * tokens
                    low, high = tl.load(before + done + i, exists, 0.0), tl.load(row + best, exists, 0.0)
                    values = tl.load(row + at, is_token & exists, 0.0)
                    lost += tl.maximum(tl.minimum(values, high) - low, 0.0)
                done += UNROLL
            total -= lost
            tl.debug_barrier()  # the next step overwrites the list
        cover = tl.maximum(cover, column)
    tl.store(covered + group * rows + at, cover, is_row)
    tl.store(barred + group * tokens + at, bar, is_token)


@triton.jit(do_not_specialize=["tokens", "steps", "first", "last"])
def volume_steps(
    kernel, variances, factors, picks, gains,
    tokens, steps, first, last, SPENT: tl.constexpr, PANEL: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """One panel of pivots. Each reads its own row, and the factors of this panel alone."""
    group = tl.program_id(0).to(tl.int64)
    at = tl.arange(0, BLOCK)
    is_token = at < tokens
    factors += group * PANEL * tokens
    left = tl.load(variances + group * tokens + at, is_token, -float("inf"))
    step = first
    while step < last:
        variance, best = tl.max(left, 0, return_indices=True)
        best = tl.minimum(best, tokens - 1)
        row = tl.load(kernel + (group * tokens + best) * tokens + at, is_token, 0.0)
        done = tl.full([], 0, tl.int32)
        while done < step - first:
            for i in tl.static_range(UNROLL):
                exists, earlier = done + i < step - first, factors + (done + i) * tokens
                row -= tl.load(earlier + best, exists, 0.0) * tl.load(earlier + at, is_token & exists, 0.0)
            done += UNROLL
        row = tl.where(variance > SPENT, tl.div_rn(row, tl.sqrt_rn(tl.maximum(variance, SPENT))), 0.0)
        tl.store(factors + (step - first) * tokens + at, row, is_token)
        left = tl.where(at == best, -float("inf"), left - row * row)
        tl.store(picks + group * steps + step, best)
        tl.store(gains + group * steps + step, tl.where(variance > SPENT, variance, -float("inf")))
        tl.debug_barrier()  # every thread reads the next pivot's entry in this factor
        step += 1
    tl.store(variances + group * tokens + at, left, is_token)


@triton.jit(do_not_specialize=["tokens"])
def volume_update(kernel, factors, tokens, PANEL: tl.constexpr, TILE: tl.constexpr):
    """Take a full panel's factors out of one tile of the kernel, in true float32 whatever torch allows."""
    group = tl.program_id(0).to(tl.int64)
    rows = tl.program_id(1) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    panel = (group * PANEL + tl.arange(0, PANEL)) * tokens
    left = tl.load(factors + panel[None, :] + rows[:, None], (rows < tokens)[:, None], 0.0)
    right = tl.load(factors + panel[:, None] + columns[None, :], (columns < tokens)[None, :], 0.0)
    tile = kernel + (group * tokens + rows)[:, None] * tokens + columns[None, :]
    inside = (rows < tokens)[:, None] & (columns < tokens)[None, :]
    tl.store(tile, tl.load(tile, inside, 0.0) - tl.dot(left, right, input_precision="ieee"), inside)
