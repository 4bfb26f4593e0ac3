"""KIVI's decoding step as one kernel, compiled by Numba. It unpacks one block at a time.

Sizes are left to run time where a loop should be vectorised, as a short fixed one is unrolled instead.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

import numpy as np
import torch
from numba import njit
from numpy.typing import NDArray
from torch import Tensor

from vlmprune.methods.cache.bits import WIDTHS
from vlmprune.methods.cache.quantising import BLOCK, Blocks

Array = NDArray[Any]
PRODUCTS_TO_A_THREAD = 2**22  # with fewer, starting a thread costs more than it saves
LANES = 32  # loops are padded to a multiple of this, as a remainder is not vectorised
LOWEST = np.finfo(np.float32).min
# Numba has no 16-bit floats, so each is looked up by its bits.
HALVES = {
    torch.float16: np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32),
    torch.bfloat16: (np.arange(2**16, dtype=np.uint32) << 16).view(np.float32),
}
_compiled = njit(nogil=True, fastmath={"reassoc", "contract", "nsz"}, error_model="numpy")


def attend(
    blocks: Blocks,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    visible: Tensor | None,
    scale: float,
    *,
    bits: int,
    read: float,
    channels: int,
) -> Tensor:
    """As `Quantiser.attend_fused`. `channels` is how many key channels rank the blocks."""
    rows, heads, count, width = queries.shape
    packed, whole = blocks[0].shape[2] * BLOCK, keys.shape[2]
    codes, *ranges = blocks
    stored = [codes.numpy(), *(x.view(torch.uint16).numpy() for x in ranges)]
    floats = [x.float().numpy() for x in (queries, keys, values)]
    arrays = [np.ascontiguousarray(x).reshape(rows * heads, *x.shape[2:]) for x in floats + stored]
    is_seen = np.ones((rows, packed + whole), bool) if visible is None else visible.cpu().contiguous().numpy()
    assert is_seen.shape == (rows, packed + whole)  # the kernels check no index
    output = np.zeros((rows * heads, count, width), np.float32)
    present = is_seen[:, :packed].reshape(rows, -1, BLOCK).any(axis=2)
    halves = [HALVES[x.dtype] for x in ranges[::2]]  # under autocast, keys and values may differ
    absorb_all, choose = _attender(bits), None if read == 1 else _chooser(bits, channels)

    def work(start: int, end: int) -> None:
        chosen = present.repeat(heads, axis=0)
        if choose is not None:
            choose(start, end, read, chosen, halves[0], arrays[0], *arrays[3:6])
        absorb_all(start, end, scale, chosen, is_seen, output, *halves, *arrays)

    _share_out(work, len(output), int(2 * output.size * (packed * read + whole)))
    return torch.from_numpy(output.reshape(queries.shape)).to(queries.dtype)


def _share_out(work: Callable[[int, int], None], heads: int, products: int) -> None:
    """Numba's own threads are not safe in a server that forks, or that has threads too."""
    threads = min(torch.get_num_threads(), heads, products // PRODUCTS_TO_A_THREAD)
    if threads < 2:
        return work(0, heads)
    ends = [heads * i // threads for i in range(threads + 1)]
    with ThreadPoolExecutor(threads - 1) as pool:
        others = pool.map(work, ends[1:-1], ends[2:])
        work(0, ends[1])
        list(others)


@cache
def _code_reader(bits: int) -> Any:
    """A compiled function that undoes `pack_bits` for one number."""
    low, high = WIDTHS[bits][0], bits - WIDTHS[bits][0]
    rows, high_rows, mask = BLOCK * low // 8, BLOCK * high // 8, 2**low - 1

    @_compiled
    def code(packed: Array, entry: int, column: int) -> np.float32:
        found = np.uint8(packed[entry % rows, column] >> (entry // rows * low & 7)) & mask
        if high:
            top = np.uint8(packed[rows + entry % high_rows, column] >> (entry // high_rows & 7))
            found |= (top & 1) << low
        return np.float32(np.int32(found))

    return code


@_compiled
def _highest_first(numbers: Array) -> Array:
    return np.argsort(-numbers, kind="mergesort")


@_compiled
def _swaying(queries: Array, steps: Array, present: Array, count: int) -> Array:
    """The channels that affect the logits most."""
    sway = np.zeros(steps.shape[1], np.float32)
    for block in range(len(steps)):
        if present[block]:
            for c in range(len(sway)):
                sway[c] += steps[block, c] * steps[block, c]
    for c in range(len(sway)):
        squares = np.float32(0)
        for query in range(len(queries)):
            squares += queries[query, c] * queries[query, c]
        sway[c] *= squares
    return _highest_first(sway)[:count]


@cache
def _ranker(bits: int, read: int) -> Any:
    """`KIVI.highest_logits` for one head, from `read` channels."""
    code, rows, middle = _code_reader(bits), BLOCK * bits // 8, np.float32((2**bits - 1) / 2)

    @_compiled
    def highest_logits(
        queries: Array, present: Array, halves: Array, codes: Array, low: Array, step: Array
    ) -> Array:
        count, width = len(codes), queries.shape[1]
        steps = np.empty((count, width), np.float32)
        for block in range(count):
            for c in range(width):
                steps[block, c] = halves[step[block, 0, c]]
        channels, middles = _swaying(queries, steps, present, read), np.full(width, middle, np.float32)
        padded = -(-count // LANES) * LANES
        weights, strides = np.empty((len(queries), read), np.float32), np.zeros((read, padded), np.float32)
        for i in range(read):
            middles[channels[i]] = 0
            for query in range(len(queries)):
                weights[query, i] = queries[query, channels[i]]
        packed = np.empty((read, rows, padded), np.uint8)  # blocks side by side make long inner loops
        for block in range(count):
            for i in range(read):
                channel = np.uint64(channels[i])
                strides[i, block] = steps[block, channel]
                for row in range(rows):
                    packed[i, row, block] = codes[block, 0, row, channel]
        logits, scaled = np.full((len(queries), padded), -np.inf, np.float32), np.empty_like(strides)
        for entry in range(BLOCK):
            for i in range(read):
                own = packed[i]
                for block in range(padded):
                    scaled[i, block] = strides[i, block] * code(own, entry, block)
            for query in range(len(queries)):
                for block in range(padded):
                    logit = np.float32(0)
                    for i in range(read):
                        logit += weights[query, i] * scaled[i, block]
                    logits[query, block] = max(logits[query, block], logit)
        centre = np.empty(width, np.float32)
        for block in range(count):
            for c in range(width):
                centre[c] = halves[low[block, 0, c]] + steps[block, c] * middles[c]
            for query in range(len(queries)):
                base = np.float32(0)
                for c in range(width):
                    base += queries[query, c] * centre[c]
                logits[query, block] += base
        return logits

    return highest_logits


@cache
def _chooser(bits: int, channels: int) -> Any:
    """A compiled function that leaves only the best `read` share of each head's blocks in `chosen`."""
    highest_logits = _ranker(bits, channels)

    @_compiled
    def choose(start: int, end: int, read: float, chosen: Array, halves: Array, *arrays: Array) -> None:
        queries, codes, low, step = arrays
        for head in range(start, end):
            own = chosen[head]
            logits = highest_logits(queries[head], own, halves, codes[head], low[head], step[head])
            worth = np.full(len(own), -np.inf, np.float32)
            for query in range(len(logits)):
                best = np.float32(-np.inf)
                for block in range(len(own)):
                    best = max(best, logits[query, block]) if own[block] else best
                for block in range(len(own)):
                    worth[block] = max(worth[block], logits[query, block] - best) if own[block] else -np.inf
            order = _highest_first(worth)
            for place in range(math.ceil(own.sum() * read - 1e-4), len(own)):
                own[order[place]] = False

    return choose


@_compiled
def _absorb(
    queries: Array, tile: Array, seen: Array, scale: float, sums: Array, weights: Array, output: Array
) -> None:
    """Add one block's keys and values to a running softmax. `sums` holds each query's peak and total."""
    width = queries.shape[1]
    for query in range(len(queries)):
        for entry in range(0, BLOCK, 4):  # four entries share each load of the query
            first = second = third = fourth = np.float32(0)
            for c in range(width):
                first += queries[query, c] * tile[0, entry, c]
                second += queries[query, c] * tile[0, entry + 1, c]
                third += queries[query, c] * tile[0, entry + 2, c]
                fourth += queries[query, c] * tile[0, entry + 3, c]
            weights[entry], weights[entry + 1], weights[entry + 2], weights[entry + 3] = (
                first,
                second,
                third,
                fourth,
            )
        peak = sums[query, 0]
        for entry in range(BLOCK):
            weights[entry] = weights[entry] * scale if entry < len(seen) and seen[entry] else -np.inf
            peak = max(peak, weights[entry])
        fade, total = math.exp(sums[query, 0] - peak), np.float32(0)
        for entry in range(BLOCK):
            weights[entry] = math.exp(weights[entry] - peak)
            total += weights[entry]
        sums[query, 0], sums[query, 1] = peak, sums[query, 1] * fade + total
        for c in range(width):
            total = output[query, c] * fade
            for entry in range(BLOCK):
                total += weights[entry] * tile[1, entry, c]
            output[query, c] = total


@cache
def _attender(bits: int) -> Any:
    code = _code_reader(bits)

    @_compiled
    def absorb_all(
        start: int, end: int, scale: float, chosen: Array, is_seen: Array, output: Array, *arrays: Array
    ) -> None:
        key_halves, value_halves, queries, keys, values, codes, key_low, key_step, value_low, value_step = (
            arrays
        )
        count, width, groups = codes.shape[1], keys.shape[2], np.uint64(value_low.shape[3])
        size = np.uint64(width) // groups  # an unsigned index skips the check for a negative one
        tile, weights = np.zeros((2, BLOCK, width), np.float32), np.empty(BLOCK, np.float32)
        low, stride = np.empty(width, np.float32), np.empty(width, np.float32)
        for head in range(start, end):
            seen, own = is_seen[head * len(is_seen) // len(codes)], queries[head]
            sums = np.zeros((len(own), 2), np.float32)
            for query in range(len(own)):
                sums[query, 0] = LOWEST
            for block in range(count):
                if not chosen[head, block]:
                    continue
                key_codes, value_codes = codes[head, block, 0], codes[head, block, 1]
                for c in range(width):
                    low[c] = key_halves[key_low[head, block, 0, c]]
                    stride[c] = key_halves[key_step[head, block, 0, c]]
                for entry in range(BLOCK):
                    for c in range(width):
                        tile[0, entry, c] = low[c] + stride[c] * code(key_codes, entry, c)
                    for group in range(groups):
                        least = value_halves[value_low[head, block, entry, group, 0]]
                        rise = value_halves[value_step[head, block, entry, group, 0]]
                        for c in range(size):
                            column = group * size + c
                            tile[1, entry, column] = least + rise * code(value_codes, entry, column)
                _absorb(own, tile, seen[block * BLOCK :], scale, sums, weights, output[head])
            for first in range(0, keys.shape[1], BLOCK):
                for entry in range(min(BLOCK, keys.shape[1] - first)):
                    for c in range(width):
                        tile[0, entry, c] = keys[head, first + entry, c]
                    for c in range(width):
                        tile[1, entry, c] = values[head, first + entry, c]
                _absorb(own, tile, seen[count * BLOCK + first :], scale, sums, weights, output[head])
            for query in range(len(own)):
                for c in range(width):
                    output[head, query, c] /= sums[query, 1]

    return absorb_all
