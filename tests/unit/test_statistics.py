"""Seeded simulations of every interval that a command prints, and of the search for a safe plan."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

from vlmprune.apps.bench.describe import advice
from vlmprune.apps.bench.measure import spread
from vlmprune.apps.tune.describe import changes
from vlmprune.apps.tune.search import Search
from vlmprune.measure.changes import rate_interval
from vlmprune.measure.comparison import Comparison, Item, Outcome
from vlmprune.measure.measurer import Treatment, _shifted
from vlmprune.measure.statistics import (
    Score,
    bounded_mean,
    bounded_share,
    difference,
    estimate,
    more_images,
    paired_p_value,
    quality_kept,
    verdict,
)
from vlmprune.plan.plan import make_plan


def coverage(trial, truth, trials):
    generator = np.random.default_rng(0)
    intervals = (trial(generator) for _ in range(trials))
    return np.mean([x["low"] is None or x["low"] <= truth <= x["high"] for x in intervals])


def scores(generator, images, accuracy, survives):
    """A plan's and stock's, where the plan loses some of the answers that stock gets right."""
    right = generator.random(images) < accuracy
    right[0] |= not right.any()
    return 1.0 * (right & (generator.random(images) < survives)), 1.0 * right


@pytest.mark.parametrize("rounds", [1, 3, 5, 6, 15, 40])
def test_a_benchmarks_interval_has_the_coverage_that_it_states(rounds):
    stated = spread(range(rounds))["coverage"]
    assert (stated >= 0.95) == (rounds >= 6)
    assert coverage(lambda x: spread(x.lognormal(size=rounds)), 1, 2000) == pytest.approx(stated, abs=0.02)


def test_a_benchmark_says_when_its_rounds_are_too_few_for_95_percent():
    seconds = {"encoder": spread([1] * 3), "prefill": spread([1] * 3), "per_token": spread([1] * 6)}
    arm = {"seconds": seconds, "speed_up": dict.fromkeys(("first_token", "per_token"), spread([1]))}
    said = [x for x in advice({"arms": [arm, arm]}, 8) if "cover" in x]
    assert said == ["The intervals for the prompt cover only 75%: 95% needs --rounds 6 or more."]


@pytest.mark.parametrize("images", [8, 100])
@pytest.mark.parametrize(("accuracy", "survives"), [(1, 0.949), (0.3, 0.88), (0.7, 0.5), (0.7, 0.05)])
def test_the_interval_of_check_and_tune_covers_a_share_of_the_score(images, accuracy, survives):
    assert coverage(lambda x: bounded_share(*scores(x, images, accuracy, survives)), survives, 200) >= 0.95


@pytest.mark.parametrize("images", [8, 100])
@pytest.mark.parametrize("ruined", [0, 0.03, 0.5])
def test_the_interval_of_check_and_tune_covers_agreement_where_a_few_pages_are_ruined(images, ruined):
    def trial(generator):
        return bounded_mean(generator.uniform(0.96, 1, images) * (generator.random(images) >= ruined))

    assert coverage(trial, 0.98 * (1 - ruined), 200) >= 0.95


@pytest.mark.parametrize("images", [8, 60])
def test_the_interval_of_changed_answers_covers_every_rate(images):
    intervals = np.array([rate_interval(count, images) for count in range(images + 1)])
    for rate in np.linspace(0.01, 0.99, 50):
        covers = (intervals[:, 0] <= rate) & (rate <= intervals[:, 1])
        assert stats.binom.pmf(np.arange(images + 1), images, rate) @ covers >= 0.95


def mean_of(values):
    """What `jackknife` gives for a mean, only faster."""
    return Score(values.mean(), (values.sum() - values) / (len(values) - 1), len(values))


@pytest.mark.parametrize(
    ("sizes", "accuracy", "survives"),
    [([50], 0.3, 0.88), ([100], 1, 0.93), ([20], 0.7, 0.8), ([200], 0.7, 0.5), ([10, 300], 0.8, 0.85)],
)
def test_the_intervals_of_eval_cover_the_score_kept_and_its_change(sizes, accuracy, survives):
    def pairs(generator):
        return [tuple(map(mean_of, scores(generator, n, accuracy, survives))) for n in sizes]

    assert coverage(lambda x: quality_kept(pairs(x), False), survives, 1000) >= 0.95
    assert coverage(lambda x: estimate([difference(*pairs(x)[0])]), accuracy * (survives - 1), 1000) >= 0.95


LADDERS = [
    [make_plan(method, None, {option: size}) for size in (0.8, 0.7, 0.6, 0.5)]
    for method, option in [("tome", "patches"), ("grid", "keep"), ("fastv", "keep"), ("h2o", "budget")]
]


def share_recommended(draw, trials):
    """Of searches on 200 images, where `draw` gives the agreement on each of them under any treatment."""
    generator = np.random.default_rng(0)

    def judging(images):
        def judge(treatment):
            speed_up = generator.uniform(1.1, 3)
            return Outcome(speed_up, bounded_mean(draw(generator, images)))

        return judge

    searches = (Search(judging(50), lambda _: judging(150), 0.95) for _ in range(trials))
    return np.mean([any(search.best(LADDERS, [512, 384, 256])) for search in searches])


@pytest.mark.parametrize("loss", [1, 0.5, 0.1])
def test_a_search_seldom_recommends_anything_when_all_is_just_below_the_floor(loss):
    assert share_recommended(lambda x, n: 1 - loss * (x.random(n) < 0.051 / loss), 150) <= 0.05


def test_a_search_does_recommend_a_plan_that_is_well_above_the_floor():
    assert share_recommended(lambda x, n: 1 - 0.1 * (x.random(n) < 0.1), 20) >= 0.9


@pytest.mark.parametrize(("floor", "needed"), [(0.95, 82), (0.9, 40), (0.8, 19)])
def test_the_images_that_a_perfect_plan_needs(floor, needed):
    assert more_images(np.ones(8), np.ones(8), floor) == needed - 8
    assert [verdict(bounded_mean(np.ones(n)), floor) for n in (needed - 1, needed)] == ["unsure", "safe"]


def test_no_number_of_images_settles_a_plan_that_is_on_the_floor():
    assert more_images(np.ones(8), np.ones(8), 1.0) is None
    assert more_images(np.array([1.0, 0.0]), np.ones(2), 0.5) is None


@pytest.mark.parametrize(("first", "second"), [(0, 6), (9, 2), (4, 4)])
def test_the_paired_test_is_the_binomial_test_of_the_images_that_differ(first, second):
    pairs = [(True, False)] * first + [(False, True)] * second + [(True, True), (False, False)] * 5
    expected = stats.binomtest(first, first + second).pvalue
    assert paired_p_value(*zip(*pairs, strict=True)) == pytest.approx(expected)


def test_changes_are_counted_by_image_and_compared_with_the_noise_floor():
    def measure(number, treatment, settings):
        """The plan changes a number on eight images, and moving the image changes a word on nine."""
        word = "Sum" if treatment.shifted and number < 9 else "Total"
        return SimpleNamespace(response=f"{word} {13 if treatment.plan and number < 8 else 12}", seconds=1)

    groups = [[Item("", [], "", [], lambda n=n: n, {}, None)] * 3 for n in range(10)]
    comparison = Comparison(SimpleNamespace(measure=measure, next_question=lambda: None), groups, False, "")
    found = comparison.evidence(Treatment(LADDERS[1][0]), 0.5)
    assert [found[x] for x in ("items", "images", "answers_changed", "numbers_changed")] == [30, 10, 24, 24]
    assert (found["kept"]["value"], found["noise_floor"]["value"]) == pytest.approx((0.6, 0.55))
    own, noise, test = changes("It", found, "agreement")
    assert "an answer on 8 of 10 images (44% to 97%), and a number on 8 of 10" in own
    assert "an answer on 9 of 10 images (55% to 100%), and a number on 0 of 10" in noise
    assert "it changes more numbers (p = 1 for answers, p = 0.0078 for numbers)" in test


def test_the_noise_floor_moves_a_copy_of_the_image_by_two_pixels():
    pixels = np.random.default_rng(0).integers(256, size=(9, 12, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    assert (np.array(_shifted(image))[2:, 2:] == pixels[:-2, :-2]).all() and (np.array(image) == pixels).all()
