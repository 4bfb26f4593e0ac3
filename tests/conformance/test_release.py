"""The released methods keep their logits, the positions in their caches, and their reports."""

import json

import pytest
from support.release_cases import EXPECTED, run_case

RELEASED = [json.loads(line) for line in EXPECTED.read_text().splitlines()]


@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("case", "expected"), RELEASED, ids=[f"{x[0]}-{x[1]['method']}" for x, _ in RELEASED]
)
def test_a_method_gives_what_it_gave_when_it_was_released(case, expected):
    for found, released in zip(run_case(*case), expected, strict=True):
        assert found["logits"] == pytest.approx(released["logits"], abs=1e-4)
        assert (found["positions"], found["report"]) == (released["positions"], released["report"])
        # Between direct forwards, layers with unequal budgets pad their bookkeeping to one width.
        assert found["bytes"] <= released["bytes"] * (1.2 if case[3] != "two turns" else 1)
