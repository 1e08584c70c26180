"""Percentiles of timed calls, and how far to trust them."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from detbench.core.arrays import Floats
from detbench.core.interval import Interval

FEWEST_SAMPLES = {50: 10, 95: 20}
FEWEST_REPEATS = 3
DRIFT = 0.10


def percentile(repeats: Sequence[Floats], percent: int) -> Interval:
    """Over all calls. The interval covers other images and, given repeats, other processes."""
    calls = np.sort(np.concatenate([np.zeros(0), *repeats]))
    if len(calls) < FEWEST_SAMPLES[percent]:
        return Interval()
    value = float(np.percentile(calls, percent))
    # The chance that the true percentile lies below each sorted call.
    below = special.bdtr(np.arange(len(calls)), len(calls), percent / 100)
    low, high = np.searchsorted(below, 0.025, "right") - 1, np.searchsorted(below, 0.975)
    if low < 0 or high == len(calls):
        return Interval(value)
    spread = 1.0
    if len(repeats) >= FEWEST_REPEATS:
        logs = np.log([np.percentile(times, percent) for times in repeats])
        error = logs.std(ddof=1) / np.sqrt(len(logs))
        spread = float(np.exp(special.stdtrit(len(logs) - 1, 0.975) * error))
    return Interval(
        value, min(float(calls[low]), value / spread), max(float(calls[high]), value * spread)
    )


def median_change(before: Sequence[Floats], after: Sequence[Floats]) -> Interval:
    """The relative change in p50, with Welch's interval over processes if there are enough."""
    if min(sum(map(len, side)) for side in (before, after)) < FEWEST_SAMPLES[50]:
        return Interval()
    sides = [np.log([np.median(times) for times in side]) for side in (before, after)]
    change, counts = sides[1].mean() - sides[0].mean(), np.array([len(side) for side in sides])
    if counts.min() < FEWEST_REPEATS:
        return Interval(float(np.expm1(change)))
    variances = np.array([side.var(ddof=1) for side in sides]) / counts + 1e-30
    freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    half = special.stdtrit(freedom, 0.975) * np.sqrt(variances.sum())
    return Interval(*np.expm1([change, change - half, change + half]).tolist())


def drifts(calls: Floats) -> bool:
    """Whether the last third of the calls is clearly slower or faster than the first."""
    third = len(calls) // 3
    if third < FEWEST_SAMPLES[50]:
        return False
    early, late = sorted(percentile([part], 50) for part in (calls[:third], calls[-third:]))
    return late.low > early.high and late.value > early.value * (1 + DRIFT)
