"""Scores, their 95% intervals, and the rule by which a plan is called safe.

`estimate` is approximate, and takes any metric. `bounded_share` takes means of scores from 0 to 1, and holds
at every sample size, so it alone decides what is safe.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import binom
from scipy.stats import t as student

Estimate = dict[str, float | None]
"""A `value`, and the `low` and `high` ends of its 95% interval. Each is None where it is unknown."""

TAIL = 0.025  # the chance that the truth lies beyond one end of an interval
# The bets of `_evidence`. The largest has half of the weight, as it is the best when no answer is ruined.
STAKES, STAKE_WEIGHTS = np.linspace(0.05, 1, 20), np.array([0.5 / 19] * 19 + [0.5])
MOST_IMAGES = 1_000_000


@dataclass(frozen=True)
class Score:
    value: float
    left_out: np.ndarray  # the value with each group of images left out in turn
    images: float = 0  # the number of separate images, or of sets of images that are shown together


def jackknife(
    items: Sequence[Any],
    images: Sequence[Hashable],
    aggregate: Callable[[list[Any]], float],
    most_groups: int | None = None,
) -> Score:
    """Aggregate the items' scores. Items with equal `images` are not independent, so they leave together."""
    numbers = {key: number for number, key in enumerate(dict.fromkeys(images))}
    groups = len(numbers) if most_groups is None else min(len(numbers), most_groups)
    left_out = [
        aggregate([item for item, key in zip(items, images, strict=True) if numbers[key] % groups != group])
        for group in range(groups if groups > 1 else 0)  # one group gives no interval
    ]
    # The whole set is aggregated last, because some metrics also write the file that a leaderboard wants.
    return Score(aggregate(list(items)), np.array(left_out), len(numbers))


def mean_score(scores: Sequence[Score]) -> Score:
    """The mean of several runs on the same items."""
    value, left_out = np.mean([x.value for x in scores]), np.mean([x.left_out for x in scores], axis=0)
    return Score(float(value), left_out, scores[0].images)


def difference(score: Score, other: Score) -> Score:
    """How far one score is above another on the same items."""
    return Score(score.value - other.value, score.left_out - other.left_out, score.images)


def share_of(score: Score, unpruned: Score) -> Score:
    """A score as a share of the unpruned model's on the same items."""
    with np.errstate(divide="ignore", invalid="ignore"):
        value, left_out = np.divide(score.value, unpruned.value), score.left_out / unpruned.left_out
    images = score.images
    if images and unpruned.value and len(unpruned.left_out):
        # Only what the unpruned model gets right can be lost. For scores of 0 or 1, this counts those images.
        variance = (len(unpruned.left_out) - 1) * float(unpruned.left_out.var())
        images = 1 / (1 / images + variance / unpruned.value**2)
    return Score(float(value), left_out, images)


def estimate(parts: Sequence[Score], scale: float = 1.0) -> Estimate:
    """The mean of independent scores, and its 95% interval, from the jackknife values of each.

    A jackknife knows nothing of failures that the sample happened to miss: on a few images that all
    agree, it has no width. So the margin grows by the share of `scale` that so many could have missed, in
    the way of Wilson's interval, which keeps its coverage when failures are rare.
    """
    value = sum(x.value for x in parts) / len(parts)
    if not math.isfinite(value):
        return {"value": None, "low": None, "high": None}
    if not all(len(x.left_out) and np.isfinite(x.left_out).all() for x in parts):
        return {"value": value, "low": None, "high": None}
    freedoms = np.array([len(x.left_out) - 1 for x in parts])
    variances = freedoms * np.array([x.left_out.var() for x in parts]) / len(parts) ** 2
    margin = 0.0
    if variances.sum() > 1e-24:
        freedom = variances.sum() ** 2 / (variances**2 / freedoms).sum()  # Welch and Satterthwaite's
        margin = float(student.ppf(0.975, freedom) * math.sqrt(variances.sum()))
    if images := len(parts) * min(x.images for x in parts):  # the smallest part weighs as much as any
        missed = scale * (1 - TAIL ** (1 / images))
        margin = missed / 2 + math.hypot(margin, missed / 2)
    return {"value": value, "low": value - margin, "high": value + margin}


def quality_kept(pairs: Sequence[tuple[Score, Score]], is_agreement: bool) -> Estimate:
    """The mean share of the unpruned score that a plan keeps, given both scores for each task.

    A share cannot be negative, and agreement cannot exceed 1.
    """
    kept, most = estimate([share_of(*pair) for pair in pairs]), 1.0 if is_agreement else math.inf
    return {end: x and min(max(x, 0.0), most) for end, x in kept.items()}


def _evidence(own: np.ndarray, unpruned: np.ndarray, share: float, images: int) -> float:
    """What a bet of 1 that more than `share` is kept has grown to, after so many images like these.

    Each image multiplies it by 1 + stake * (own / share - unpruned). That is never negative, and its mean is
    at most 1 if the bet is wrong. So by Markov's inequality, a wrong bet reaches 1 / TAIL with a chance of at
    most TAIL, for any number of images and any distribution of scores.
    """
    with np.errstate(divide="ignore", over="ignore"):
        growth = np.log1p(STAKES[:, None] * (own / share - unpruned)).mean(axis=1)
        return float(STAKE_WEIGHTS @ np.exp(images * growth))


def _least_share(own: np.ndarray, unpruned: np.ndarray) -> float:
    low, high = 0.0, float(own.sum() / unpruned.sum())
    for _ in range(24 if high else 0):
        middle = (low + high) / 2
        low, high = (
            (middle, high) if _evidence(own, unpruned, middle, len(own)) >= 1 / TAIL else (low, middle)
        )
    return low


def bounded_share(own: np.ndarray, unpruned: np.ndarray) -> Estimate:
    """The mean of `own` over that of `unpruned`. Each has a score from 0 to 1 for each independent image."""
    # The upper end is the inverse of the least inverse share. Raising `own` from 0 can only raise that end.
    inverse = _least_share(unpruned, own if own.any() else own + 1e-3)
    high = 1 / inverse if inverse else None
    return {"value": float(own.sum() / unpruned.sum()), "low": _least_share(own, unpruned), "high": high}


def bounded_mean(scores: np.ndarray) -> Estimate:
    """The same for a share of a perfect score, which cannot exceed 1."""
    perfect = np.ones(len(scores))
    low, high = _least_share(scores, perfect), 1 - _least_share(1 - scores, perfect)
    return {"value": float(scores.mean()), "low": low, "high": high}


def more_images(own: np.ndarray, unpruned: np.ndarray, floor: float) -> int | None:
    """How many more images like these would lift the interval to the floor; None if no number would."""
    counts = range(len(own), MOST_IMAGES)
    more = bisect_left(counts, True, key=lambda n: _evidence(own, unpruned, floor, n) >= 1 / TAIL)
    return more if more < len(counts) else None


def verdict(kept: Mapping[str, Any], floor: float) -> str:
    """A plan is "safe" if its whole interval meets the floor, and "unsure" if only the estimate does."""
    if kept["value"] < floor - 1e-9:
        return "unsafe"
    return "unsure" if kept.get("low") is None or kept["low"] < floor else "safe"


def paired_p_value(first: Sequence[bool], second: Sequence[bool]) -> float:
    """McNemar's exact two-sided test of whether two events are equally likely on the same images."""
    differing = [a for a, b in zip(first, second, strict=True) if a != b]
    fewer = min(sum(differing), len(differing) - sum(differing))
    return min(1.0, 2 * float(binom.cdf(fewer, len(differing), 0.5))) if differing else 1.0
