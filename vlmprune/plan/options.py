"""Checks on option values. Each returns the value in its normal form."""

import math
from contextlib import suppress
from numbers import Integral, Real

from vlmprune.errors import OptionError

NO_METHOD = "none"  # in place of a method's name: the stock model

Amount = int | float | str
"""A count (`128`), a fraction (`0.25`) or a percentage (`"25%"`)."""


def _number(value: object) -> int | float | None:
    if isinstance(value, str) and value.strip().endswith("%"):
        try:
            value = round(float(value.strip()[:-1]) / 100, 12)
        except ValueError:
            return None
    if isinstance(value, bool):
        return None
    if isinstance(value, Integral):
        return int(value)
    return float(value) if isinstance(value, Real) and math.isfinite(value) else None


def amount(name: str, value: object, *, allow_zero: bool = False) -> int | float:
    """An int for a count, or a float for a fraction."""
    number = _number(value)
    if number == 0 and allow_zero:
        return 0
    if isinstance(number, int) and number == 1:
        raise OptionError(f"{name}=1 is ambiguous: write 1.0 for everything, or a count of 2 or more")
    if (isinstance(number, int) and number > 1) or (isinstance(number, float) and 0 < number <= 1):
        return number
    raise OptionError(
        f"{name} must be a fraction in (0, 1], a percentage such as '25%' or a whole count, not {value!r}"
    )


def fraction_below_one(name: str, value: object) -> float:
    number = _number(value)
    if number is None or not 0 <= number < 1:
        raise OptionError(f"{name} must be a fraction in [0, 1) or a percentage below 100%, not {value!r}")
    return float(number)


def share(name: str, value: object, *, allow_zero: bool = False) -> float:
    number = _number(value)
    if number is None or not 0 <= number <= 1 or (number == 0 and not allow_zero):
        span = "[0, 1]" if allow_zero else "(0, 1]"
        raise OptionError(f"{name} must be a fraction in {span} or a percentage such as '25%', not {value!r}")
    return float(number)


def whole_number(name: str, value: object, least: int = 0) -> int:
    number = _number(value)
    if not isinstance(number, int) or not least <= number < 2**31:
        raise OptionError(f"{name} must be a whole number from {least} to {2**31 - 1}, not {value!r}")
    return number


def choice(name: str, value: object, *choices: str) -> str:
    # YAML reads `null` and `off` as None and False.
    if "none" in choices and (value is None or value is False):
        return "none"
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def switch(name: str, value: object) -> bool:
    """A command line gives text, and any text would count as true."""
    if str(value).lower() not in ("true", "false"):
        raise OptionError(f"{name} must be true or false, not {value!r}")
    return str(value).lower() == "true"


def parse_value(text: str) -> int | float | str:
    """An option's value as typed on a command line."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text


def abridged(value: object) -> str:
    """An option's value, shortened for a plan's name, because a calibrated one is a long list of numbers."""
    words = str(value).split()
    return str(value) if len(words) <= 8 else " ".join([*words[:3], "..."])
