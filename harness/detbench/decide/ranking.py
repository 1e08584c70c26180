"""Rank a run's rows by accuracy and speed, and find their Pareto frontier.

A row is one detector under one setting. All AP here is a fraction from 0 to 1.
"""

import math
from collections.abc import Callable, Sequence

from detbench.core.interval import Interval
from detbench.runs.row import Row

# In AP, set by judgement: runtimes differ in AP's last digits, which must not outweigh speed.
TIE = 0.001
POWER_FACTOR = (1.96 + 0.84) / 1.96  # the normal quantiles of a 95% interval and of 80% power


def per_image(row: Row) -> Interval:
    """Return the median milliseconds per image, so that batch sizes can be compared."""
    return Interval(*(bound / row.setting.batch for bound in row.latency.p50))


def slowness(row: Row) -> float:
    """Return the milliseconds per image as a sort key, which is infinite for an untimed row."""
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
    """Return the most accurate row of each detector and set of weights, the best first."""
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
    """Return the change in AP from one row to another, by a paired bootstrap."""
    return (after.resampled - before.resampled).interval()


def plotted(rows: Sequence[Row]) -> list[Row]:
    """Keep the rows that have both an accuracy and a latency, and so can be plotted."""
    return [row for row in rows if row.can_ship and row.latency.p50.is_known]


def frontier(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that no faster row on the same hardware matches in AP, the fastest first."""
    found = []
    best: dict[str, float] = {}
    for row in sorted(plotted(rows), key=lambda row: (slowness(row), -row.judged.ap.value)):
        if row.judged.ap.value > best.get(row.execution.hardware, -1) + TIE:
            found.append(row)
            best[row.execution.hardware] = row.judged.ap.value
    return found
