"""Orders of rows, and the rows that nothing beats."""

import math
from collections.abc import Callable, Sequence

from detbench.core.interval import Interval
from detbench.runs.row import Row

TIE = 0.001  # of AP. Runtimes differ in its last digits, which must not outweigh speed.
POWER_FACTOR = (1.96 + 0.84) / 1.96  # the normal quantiles of a 95% interval and of 80% power


def per_image(row: Row) -> Interval:
    """p50 over the batch size, in milliseconds, so that batch sizes can be compared."""
    return Interval(*(bound / row.setting.batch for bound in row.latency.p50))


def slowness(row: Row) -> float:
    """Milliseconds per image; infinite if the row was not timed."""
    if row.latency.p50.is_known:
        return per_image(row).value
    return 1000 / row.latency.images_per_s if row.latency.images_per_s > 0 else math.inf


def judged_ap(row: Row) -> float:
    """Return the AP that verdicts rest on, which leaves out images that are also in training."""
    return row.judged.ap.value


def by_accuracy(
    rows: Sequence[Row],
    accuracy: Callable[[Row], float] = judged_ap,
    speed_breaks_ties: bool = True,
) -> list[Row]:
    """Sort the most accurate first, but put before it the fastest row within `TIE` of it."""
    ranked = sorted(rows, key=lambda row: (-accuracy(row), -judged_ap(row)))
    if not ranked or not speed_breaks_ties:
        return ranked
    tied = [row for row in ranked if accuracy(row) >= accuracy(ranked[0]) - TIE]
    first = min(tied, key=slowness)
    return [first, *(row for row in ranked if row is not first)]


def best_of_each_model(rows: Sequence[Row]) -> list[Row]:
    """The most accurate row of each detector and weights, the best first."""
    best: dict[object, Row] = {}
    for row in sorted(rows, key=lambda row: -row.judged.ap.value):
        best.setdefault((row.setting.detector, row.plan.fingerprint.weights), row)
    return list(best.values())


def images_to_tell(change: Interval, gap: float, images: int) -> float:
    """Return about how many more images would show a true gap of this size, with 80% power.

    `change` is the 95% interval on the images at hand, which narrows with the square root of their
    number. The result is NaN if the gap is too small for any number to show it.
    """
    half_width = max(change.high - change.value, change.value - change.low)
    if abs(gap) <= TIE / 10:
        return math.nan
    return images * ((POWER_FACTOR * half_width / gap) ** 2 - 1)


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
