"""A share and its interval, as tables show them."""

from collections.abc import Mapping


def with_interval(kept: Mapping[str, float | None]) -> str:
    if kept["value"] is None:
        return "-"
    interval = (
        ""
        if kept["low"] is None or kept["high"] is None
        else f" ({kept['low'] * 100:.0f} to {kept['high'] * 100:.0f})"
    )
    return f"{kept['value']:.0%}{interval}"
