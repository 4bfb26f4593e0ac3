"""Scores, their 95% intervals, and the rule by which a plan is called safe."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.stats import t as student

Estimate = dict[str, float | None]
"""A `value`, and the `low` and `high` ends of its 95% interval. Each is None where it is unknown."""


@dataclass(frozen=True)
class Score:
    value: float
    left_out: np.ndarray  # the value with each group of images left out in turn
    images: int = 0  # the number of separate images, or of sets of images that are shown together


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
    return Score(float(value), left_out, score.images)


def estimate(parts: Sequence[Score], scale: float = 1.0) -> Estimate:
    """The mean of independent scores, and its 95% interval, from the jackknife values of each.

    A jackknife knows nothing of failures that the sample happened to miss: on a few images that all
    agree, it has no width. So the margin is at least the share of `scale` that so many could have missed.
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
    if images := sum(x.images for x in parts):
        margin = max(margin, scale * (1 - 0.025 ** (1 / images)))
    return {"value": value, "low": value - margin, "high": value + margin}


def quality_kept(pairs: Sequence[tuple[Score, Score]], is_agreement: bool) -> Estimate:
    """The mean share of the unpruned score that a plan keeps, given both scores for each task.

    A share cannot be negative, and agreement cannot exceed 1.
    """
    kept, most = estimate([share_of(*pair) for pair in pairs]), 1.0 if is_agreement else math.inf
    return {end: x and min(max(x, 0.0), most) for end, x in kept.items()}


def verdict(kept: Mapping[str, Any], floor: float) -> str:
    """A plan is "safe" if its whole interval meets the floor, and "unsure" if only the estimate does."""
    if kept["value"] < floor - 1e-9:
        return "unsafe"
    return "unsure" if kept.get("low") is None or kept["low"] < floor else "safe"
