"""Options that hold a number for each layer or head. They are text, so that they fit a flag and a config."""

import math
from functools import lru_cache

from vlmprune.errors import OptionError

Weights = tuple[tuple[float, ...], ...]


@lru_cache(maxsize=64)
def parse_weights(name: str, text: str) -> Weights:
    """Spaces separate the numbers, and semicolons separate the rows."""
    try:
        rows = tuple(tuple(map(float, row.split())) for row in text.split(";"))
    except ValueError:
        rows = ()
    numbers = [x for row in rows for x in row]
    if not (all(rows) and any(numbers) and all(0 <= x < math.inf for x in numbers)):
        raise OptionError(
            f"{name} must be numbers, none below 0 and not all 0, as `vlmprune tune` writes them"
        )
    return rows


def weights_text(rows: Weights) -> str:
    return "; ".join(" ".join(f"{x:g}" for x in row) for row in rows)
