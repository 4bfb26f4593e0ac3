"""The helper that thins out the other tests drops no pair."""

from itertools import combinations, product

from support.pairwise import pairwise


def test_every_allowed_pair_occurs_in_far_fewer_cases():
    axes = ["abcde", range(4), "xyz", [None, True]]

    def allowed(letter, number, *_):
        return (letter, number) != ("a", 0)

    def pairs(cases):
        return {pair for case in cases for pair in combinations(enumerate(case), 2)}

    cases, every = pairwise(*axes, allowed=allowed), [x for x in product(*axes) if allowed(*x)]
    assert pairs(cases) == pairs(every)
    assert len(cases) < len(every) / 4
