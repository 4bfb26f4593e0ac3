"""Choosing how many tokens a decoder pass checks, from the measured cost of a pass of each width."""

from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from statistics import median

WIDTHS = (
    1,
    2,
    3,
    4,
    6,
    8,
    12,
    16,
    24,
    32,
    64,
    128,
    256,
    512,
)  # few shapes, since kernels are planned for each
SAMPLES = 6  # the latest times of each width that are kept
# Until a width has been timed: what a second token, and each further one in each row, add to a pass.
SECOND_TOKEN, CPU_TOKEN, DEVICE_TOKEN = 0.1, 0.04, 0.004
MARGIN = 1.05  # drafting must promise this much, because the estimates are noisy and the best is picked


class PassCosts:
    def __init__(self, rows: int, is_cpu: bool) -> None:
        slope = rows * (CPU_TOKEN if is_cpu else DEVICE_TOKEN)
        self._expected = {n: 1 + SECOND_TOKEN * (n > 1) + slope * (n - 1) for n in WIDTHS}
        self._times: dict[int, deque[float]] = {}
        self._costs = dict(self._expected)

    def record(self, width: int, seconds: float) -> None:
        self._times.setdefault(width, deque(maxlen=SAMPLES)).append(seconds)
        # Noise only ever adds time, and so does the first use of a shape.
        timed = {n: min(times) for n, times in self._times.items() if len(times) > 1}
        if not timed:
            return
        scale = median(seconds / self._expected[n] for n, seconds in timed.items())
        least = float("inf")
        for n in reversed(WIDTHS):  # a narrower pass could always be padded to a wider one
            least = self._costs[n] = min(least, timed.get(n, scale * self._expected[n]))

    def forget(self) -> None:
        self._times, self._costs = {}, dict(self._expected)

    def best_width(self, chances: Sequence[Sequence[float]], weights: Sequence[float]) -> int:
        """The width that gives the most tokens a second.

        `chances` has, for each row, the chance that each drafted token is accepted. `weights` say how much
        each row's progress counts.
        """
        longest, total = max(map(len, chances)), sum(weights)
        best, best_rate = 1, MARGIN / self._costs[1]
        for narrower, width in pairwise(WIDTHS):
            if narrower > longest:
                break
            gain = sum(w * sum(row[: width - 1]) for row, w in zip(chances, weights, strict=True)) / total
            if (rate := (1 + gain) / self._costs[width]) > best_rate:
                best, best_rate = width, rate
        return best
