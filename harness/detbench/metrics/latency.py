"""Latency percentiles and throughput from timed calls, with 95% confidence intervals.

A *repeat* is the series of calls that one process timed. Latency varies between images, between
calls and between processes, and the intervals cover all three where there are enough repeats.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.interval import Interval

# The fewest calls for each percentile. The median's is set by judgement. For p95 and p99 it is the
# fewest for which the slowest call is an upper bound at 97.5% confidence: 0.95 ** 72 < 0.025.
FEWEST_CALLS = {50: 10, 95: 72, 99: 368}
# Set by judgement: fewer say too little about how processes differ.
FEWEST_REPEATS = 3
# Set by judgement: a smaller change in the median is not reported as drift.
DRIFT_FRACTION = 0.10


class Timing(NamedTuple):
    """A setting's timed calls, in the order in which they were made, and the memory they took."""

    call_ms: Floats
    images: Ints
    """The first image of each call, as a number that is the same whenever that image is timed."""
    processes: Ints
    """The process that made each call."""
    batch: int = 1
    peak_mb: float = math.nan
    gpu_peak_mb: float = math.nan
    is_disturbed: bool = False
    """Whether the machine was busy or throttled, so that the calls may be slower than usual."""

    def percentile(self, percent: int) -> Interval:
        """Return a percentile in milliseconds. With too few calls it has a value but no bounds."""
        if not len(self.call_ms):
            return Interval()
        masks = [self.processes == process for process in np.unique(self.processes)]
        repeats = [self.call_ms[mask] for mask in masks]
        result = percentile(repeats, percent, [self.images[mask] for mask in masks])
        return result if result.is_known else Interval(float(np.percentile(self.call_ms, percent)))

    def throughput(self) -> Interval:
        """Return the images per second, with Student's interval on the mean call."""
        calls = len(self.call_ms)
        if not calls:
            return Interval()
        rate = float(1000 * self.batch / self.call_ms.mean())
        if calls < FEWEST_CALLS[50]:
            return Interval(rate)
        relative_error = self.call_ms.std(ddof=1) / self.call_ms.mean() / math.sqrt(calls)
        factor = math.exp(special.stdtrit(calls - 1, 0.975) * relative_error)
        return Interval(rate, rate / factor, rate * factor)


def percentile(
    repeats: Sequence[Floats], percent: int, sources: Sequence[Ints] | None = None
) -> Interval:
    """Return a percentile of all the calls with its interval, or NaN if the calls are too few.

    The interval is the distribution-free one from order statistics, on the effective number of
    independent calls. Given `FEWEST_REPEATS`, it is widened by how much the processes differ.

    Args:
        repeats: The call times of each process.
        percent: 50, 95 or 99.
        sources: For each call, a number for its image or for that image's group. Calls with the
            same source are not independent. By default, every repeat is taken to be of the same
            images in the same order.
    """
    calls = np.concatenate([np.zeros(0), *repeats])
    if len(calls) < FEWEST_CALLS[percent]:
        return Interval()
    value = float(np.percentile(calls, percent))
    quantile = percent / 100
    source = np.concatenate(sources or [np.arange(len(times)) for times in repeats])
    count = _effective_calls(repeats, source, quantile)

    # This is the chance that the true percentile lies below each of `count` sorted calls.
    chance_below = special.bdtr(np.arange(count), count, quantile)
    ranks = np.searchsorted(chance_below, 0.025, "right") - 1, np.searchsorted(chance_below, 0.975)
    bounds = np.quantile(calls, np.clip(np.divide(ranks, max(1, count - 1)), 0, 1))
    log_margins = np.abs(np.log(bounds / value))

    if len(repeats) >= FEWEST_REPEATS:
        logs = _log_percentiles(repeats, percent)
        variance = logs.var(ddof=1)
        # A tail also depends on how widely processes differ, which few of them show only roughly.
        process_share = variance / max(np.log(calls).var(), variance, 1e-30)
        tail_term = process_share * special.ndtri(quantile) ** 2 / (2 * (len(logs) - 1))
        error = np.sqrt(variance) * np.sqrt(1 / len(logs) + tail_term)
        log_margins = np.hypot(log_margins, special.stdtrit(len(logs) - 1, 0.975) * error)
    return Interval(value, value / math.exp(log_margins[0]), value * math.exp(log_margins[1]))


def _log_percentiles(repeats: Sequence[Floats], percent: int) -> Floats:
    """Return the logarithm of each repeat's own percentile."""
    return np.log([np.percentile(times, percent) for times in repeats])


def _effective_calls(repeats: Sequence[Floats], source: Ints, quantile: float) -> int:
    """Return how many independent calls would say as much about a quantile as these calls do.

    This is their number divided by the design effect of cluster sampling, with a cluster for each
    source. It lies between the number of sources and the number of calls.
    """
    # Dividing by each process's median leaves only the variation between images and calls.
    calls = np.concatenate([times / np.median(times) for times in repeats if len(times)])
    distinct, source = np.unique(source, return_inverse=True)
    if len(distinct) < 2:
        return len(calls)
    is_below = calls <= np.quantile(calls, quantile)
    deviations = np.bincount(source, is_below - is_below.mean())
    design_effect = (deviations**2).sum() / max(is_below.var() * len(calls), 1e-12)
    return int(max(len(calls) / max(design_effect, 1), len(distinct)))


def percentile_change(before: Sequence[Floats], after: Sequence[Floats], percent: int) -> Interval:
    """Return the relative change in a percentile between two sets of repeats on the same images.

    A value of 0.1 means 10% slower. The interval is Welch's, on the logarithm of each repeat's
    percentile, and needs `FEWEST_REPEATS` on both sides.
    """
    if min(sum(map(len, side)) for side in (before, after)) < FEWEST_CALLS[percent]:
        return Interval()
    old = _log_percentiles(before, percent)
    new = _log_percentiles(after, percent)
    change = new.mean() - old.mean()
    counts = np.array([len(old), len(new)])
    if counts.min() < FEWEST_REPEATS:
        return Interval(float(np.expm1(change)))
    variances = [old.var(ddof=1), new.var(ddof=1)] / counts + 1e-30
    degrees_of_freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
    half_width = special.stdtrit(degrees_of_freedom, 0.975) * np.sqrt(variances.sum())
    return Interval(*np.expm1([change, change - half_width, change + half_width]).tolist())


def drifts(calls: Floats) -> bool:
    """Return whether the last third of the calls is clearly slower or faster than the first."""
    third = len(calls) // 3
    if third < FEWEST_CALLS[50]:
        return False
    faster, slower = sorted(percentile([part], 50) for part in (calls[:third], calls[-third:]))
    return slower.low > faster.high and slower.value > faster.value * (1 + DRIFT_FRACTION)
