"""Counting the answers that a plan changed."""

import re

from vlmprune.measure.agreement import TAG

NUMBER = re.compile(r"(?:(?<![\w)])[-\u2212])?\d+(?:[.,]\d+)*|[\u00bc-\u00be\u2150-\u215e]")


def numbers_differ(answer: str, other: str) -> bool:
    """Whether a number was changed, lost, added or moved. Coordinates in tags do not count."""
    first, second = (NUMBER.findall(TAG.sub(" ", text)) for text in (answer, other))
    return first != second


def rate_interval(count: int, total: int) -> tuple[float, float]:
    """The exact (Clopper-Pearson) 95% interval of a rate, which was `count` in `total` independent trials."""
    from scipy.stats import beta

    low = float(beta.ppf(0.025, count, total - count + 1)) if count else 0.0
    return low, float(beta.ppf(0.975, count + 1, total - count)) if count < total else 1.0
