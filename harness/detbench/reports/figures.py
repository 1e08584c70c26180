"""Format numbers for people. A value that was not measured is shown as a dash.

Accuracy is stored as a fraction from 0 to 1, and shown in *points* from 0 to 100. An interval is a
sequence of a value, its lower bound and its upper bound.
"""

from collections.abc import Sequence
from typing import Any

from detbench.core.errors import counted

EMPTY = "-"


def is_missing(value: Any) -> bool:
    """Return whether a value is `None` or NaN."""
    return value is None or value != value


def points(fraction: Any, signed: bool = False) -> str:
    """Format a fraction as points with one decimal, so that 0.425 is `42.5`."""
    if is_missing(fraction):
        return EMPTY
    return f"{100 * fraction:+z.1f}" if signed else f"{100 * fraction:.1f}"


def figure(value: Any) -> str:
    """Format a number with about three significant digits, and never with an exponent."""
    if is_missing(value):
        return EMPTY
    decimals = 0 if abs(value) >= 100 else 1 if abs(value) >= 1 else 2
    return f"{value:.{decimals}f}"


def bounds(low: Any, high: Any, signed: bool = False) -> str:
    """Format an interval's bounds in points, as in `41.0 to 44.0`."""
    return EMPTY if is_missing(low) else f"{points(low, signed)} to {points(high, signed)}"


def change(interval: Sequence[Any], unit: str = "") -> str:
    """Format a difference and its interval in points, as in `+1.2 (-0.3 to +2.7)`.

    For a relative change, pass `unit="%"`.
    """
    value, low, high = interval
    if is_missing(value):
        return EMPTY
    text = f"{points(value, True)}{unit}"
    return text if is_missing(low) else f"{text} ({bounds(low, high, True)})"


def with_bounds(interval: Sequence[Any]) -> str:
    """Format a value and its interval in points, as in `42.5 (41.0 to 44.0)`."""
    value, low, high = interval
    return points(value) if is_missing(low) else f"{points(value)} ({bounds(low, high)})"


def in_groups(count: int, sources: Sequence[str]) -> str:
    """Say how many groups of related images there are, and what they were grouped by."""
    return f"in {counted(count, 'group')} ({', '.join(sources)})"


def too_few_groups(count: int) -> str:
    """Explain that the bootstrap, which resamples whole groups of images, has too few of them."""
    return (
        f"With {counted(count, 'group')} of this size there are too few for an interval. Add other "
        "scenes, or give --group time to speak for these videos alone."
    )


def roughly(count: float) -> str:
    """Format a count to two significant digits, so that 1234 is `1,200`."""
    return f"{float(f'{count:.2g}'):,.0f}"
