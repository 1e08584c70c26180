"""Orders of rows, and the rows that nothing beats."""

import math
from collections.abc import Sequence

from detbench.core.interval import Interval
from detbench.results.row import Row


def slowness(row: Row) -> float:
    """Milliseconds per call; infinite if the row was not timed."""
    if row.latency.p50.is_known:
        return row.latency.p50.value
    return 1000 / row.latency.images_per_s if row.latency.images_per_s > 0 else math.inf


def rounded_ap(row: Row) -> float:
    """AP to a tenth of a point. Runtimes differ in its last digits, which must decide nothing."""
    return round(row.accuracy.ap.value, 3)


def by_accuracy(row: Row) -> tuple[float, float]:
    """A sort key: the most accurate first, and of equals the fastest."""
    return -rounded_ap(row), slowness(row)


def ap_change(before: Row, after: Row) -> Interval:
    """The paired change in AP, as a fraction."""
    return (after.resampled - before.resampled).interval()


def plotted(rows: Sequence[Row]) -> list[Row]:
    """The rows that have both an accuracy and a latency."""
    return [row for row in rows if row.is_scored and row.latency.p50.is_known]


def frontier(rows: Sequence[Row]) -> list[Row]:
    """The rows that nothing beats on both, fastest first. Each hardware has its own."""
    found = []
    best: dict[str, float] = {}
    for row in sorted(plotted(rows), key=lambda row: (slowness(row), -row.accuracy.ap.value)):
        if rounded_ap(row) > best.get(row.execution.hardware, -1):
            found.append(row)
            best[row.execution.hardware] = rounded_ap(row)
    return found
