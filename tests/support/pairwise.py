"""Few test cases that still hold every pair of parameter values."""

from itertools import combinations, product


def pairwise(*axes, allowed=lambda *case: True):
    """Cases, one value from each axis, in which every pair of values that `allowed` admits occurs."""
    axes = [list(axis) for axis in axes]

    def values(case):
        return tuple(axis[i] for axis, i in zip(axes, case, strict=True))

    pairs = {
        case: set(combinations(enumerate(case), 2))
        for case in product(*(range(len(axis)) for axis in axes))
        if allowed(*values(case))
    }
    missing, chosen = set().union(*pairs.values()), []
    while missing:
        best = max(pairs, key=lambda case: len(pairs[case] & missing))
        missing -= pairs.pop(best)
        chosen.append(best)
    return [values(case) for case in sorted(chosen)]
