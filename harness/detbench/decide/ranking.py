"""Orders of rows, and the rows that nothing beats."""

import math
from collections.abc import Sequence

from detbench.core.interval import Interval
from detbench.results.row import Row

TIE = 0.001  # of AP. Runtimes differ in its last digits, which must not outweigh speed.


def per_image(row: Row) -> Interval:
    """p50 over the batch size, in milliseconds, so that batch sizes can be compared."""
    return Interval(*(bound / row.setting.batch for bound in row.latency.p50))


def slowness(row: Row) -> float:
    """Milliseconds per image; infinite if the row was not timed."""
    if row.latency.p50.is_known:
        return per_image(row).value
    return 1000 / row.latency.images_per_s if row.latency.images_per_s > 0 else math.inf


def tied_best(rows: Sequence[Row]) -> list[Row]:
    """The rows within `TIE` of the best AP."""
    best = max(row.judged.ap.value for row in rows)
    return [row for row in rows if row.judged.ap.value >= best - TIE]


def by_accuracy(rows: Sequence[Row], speed_breaks_ties: bool = True) -> list[Row]:
    """The most accurate first; but before it, the fastest that is within `TIE` of it."""
    ranked = sorted(rows, key=lambda row: -row.judged.ap.value)
    if not ranked or not speed_breaks_ties:
        return ranked
    first = min(tied_best(ranked), key=slowness)
    return [first, *(row for row in ranked if row is not first)]


def best_of_each_model(rows: Sequence[Row]) -> list[Row]:
    """The most accurate row of each detector and weights, the best first."""
    best: dict[object, Row] = {}
    for row in sorted(rows, key=lambda row: -row.judged.ap.value):
        best.setdefault((row.setting.detector, row.plan.fingerprint.weights), row)
    return list(best.values())


def images_to_tell(change: Interval, target: float, images: int) -> float:
    """About how many more images would put a change on one side of a target, if it holds.

    An interval narrows with the square root of their number. NaN if that cannot be said.
    """
    half, gap = (change.high - change.low) / 2, abs(change.value - target)
    return images * ((half / gap) ** 2 - 1) if gap > TIE / 10 else math.nan


def ap_change(before: Row, after: Row) -> Interval:
    """The paired change in AP, as a fraction."""
    return (after.resampled - before.resampled).interval()


def plotted(rows: Sequence[Row]) -> list[Row]:
    """The rows that have both an accuracy and a latency."""
    return [row for row in rows if row.can_ship and row.latency.p50.is_known]


def frontier(rows: Sequence[Row]) -> list[Row]:
    """The rows that nothing beats on both, fastest first. Each hardware has its own."""
    found = []
    best: dict[str, float] = {}
    for row in sorted(plotted(rows), key=lambda row: (slowness(row), -row.judged.ap.value)):
        if row.judged.ap.value > best.get(row.execution.hardware, -1) + TIE:
            found.append(row)
            best[row.execution.hardware] = row.judged.ap.value
    return found
