"""LLM.int8()'s outliers, which it picks from all the tokens of a call."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_outliers(model: Any) -> Iterator[bool]:
    """Within this each token is rounded by itself. It gives whether the model did otherwise."""
    states = [x.state for x in model.modules() if type(x).__name__ == "Linear8bitLt"]
    thresholds = [state.threshold for state in states]
    for state in states:
        state.threshold = 0.0
    try:
        yield any(thresholds)
    finally:
        for state, threshold in zip(states, thresholds, strict=True):
            state.threshold = threshold
