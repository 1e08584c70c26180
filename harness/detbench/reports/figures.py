"""How figures are written for people. What was not measured is a dash."""

from collections.abc import Sequence
from typing import Any

from detbench.core.errors import counted

EMPTY = "-"


def is_missing(value: Any) -> bool:
    """`None` or NaN."""
    return value is None or value != value


def points(fraction: Any, signed: bool = False) -> str:
    """A fraction as points, with one decimal."""
    if is_missing(fraction):
        return EMPTY
    return f"{100 * fraction:+z.1f}" if signed else f"{100 * fraction:.1f}"


def figure(value: Any) -> str:
    """About three significant digits, and never an exponent."""
    if is_missing(value):
        return EMPTY
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2}f}"


def bounds(low: Any, high: Any, signed: bool = False) -> str:
    """An interval in points."""
    return EMPTY if is_missing(low) else f"{points(low, signed)} to {points(high, signed)}"


def change(interval: Sequence[Any], unit: str = "") -> str:
    """A difference and its interval, in points or, with `%`, per cent."""
    value, low, high = interval
    if is_missing(value):
        return EMPTY
    text = f"{points(value, True)}{unit}"
    return text if is_missing(low) else f"{text} ({bounds(low, high, True)})"


def with_bounds(interval: Sequence[Any]) -> str:
    """An AP and its interval, in points."""
    value, low, high = interval
    return points(value) if is_missing(low) else f"{points(value)} ({bounds(low, high)})"


def in_groups(count: int, sources: Sequence[str]) -> str:
    return f"in {counted(count, 'group')} ({', '.join(sources)})"


def too_few_groups(count: int) -> str:
    return (
        f"With {counted(count, 'group')} of this size there are too few for an interval. Add other "
        "scenes, or give --group time to speak for these videos alone."
    )


def roughly(count: float) -> str:
    """A count to two significant digits."""
    return f"{float(f'{count:.2g}'):,.0f}"
