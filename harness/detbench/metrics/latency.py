"""Percentiles of timed calls, and how far to trust them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.interval import Interval

FEWEST_CALLS = {50: 10, 95: 72, 99: 368}  # for a tail, the fewest that give it an upper bound
FEWEST_REPEATS = 3
DRIFT = 0.10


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
        """Return a percentile in milliseconds. With too few calls for bounds, it has none."""
        if not len(self.call_ms):
            return Interval()
        masks = [self.processes == process for process in np.unique(self.processes)]
        call_ms = [self.call_ms[mask] for mask in masks]
        found = percentile(call_ms, percent, [self.images[mask] for mask in masks])
        return found if found.is_known else Interval(float(np.percentile(self.call_ms, percent)))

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
    """Over all calls. The interval covers other images and, given repeats, other processes.

    `sources` numbers each call by its image, or by that image's group. Calls with one source are
    not independent. By default every repeat is of the same images in the same order.
    """
    calls = np.concatenate([np.zeros(0), *repeats])
    if len(calls) < FEWEST_CALLS[percent]:
        return Interval()
    value, share = float(np.percentile(calls, percent)), percent / 100
    source = np.concatenate(sources or [np.arange(len(times)) for times in repeats])
    count = _independent_calls(_without_process_noise(repeats), source, share)
    # The chance that the true percentile lies below each of that many sorted calls.
    below = special.bdtr(np.arange(count), count, share)
    ranks = np.searchsorted(below, 0.025, "right") - 1, np.searchsorted(below, 0.975)
    bounds = np.quantile(calls, np.clip(np.divide(ranks, max(1, count - 1)), 0, 1))
    reach = np.abs(np.log(bounds / value))
    if len(repeats) >= FEWEST_REPEATS:
        logs = np.log([np.percentile(times, percent) for times in repeats])
        # A tail also depends on how widely processes differ, which few of them show only roughly.
        of_processes = logs.var(ddof=1) / max(np.log(calls).var(), logs.var(ddof=1), 1e-30)
        of_spread = of_processes * special.ndtri(share) ** 2 / (2 * (len(logs) - 1))
        error = logs.std(ddof=1) * np.sqrt(1 / len(logs) + of_spread)
        reach = np.hypot(reach, special.stdtrit(len(logs) - 1, 0.975) * error)
    return Interval(value, value / math.exp(reach[0]), value * math.exp(reach[1]))


def _without_process_noise(repeats: Sequence[Floats]) -> Floats:
    return np.concatenate([times / np.median(times) for times in repeats if len(times)])


def _independent_calls(calls: Floats, source: Ints, share: float) -> int:
    """How many independent calls would say as much: from one per source, up to all."""
    _, source = np.unique(source, return_inverse=True)
    sources, is_below = source.max() + 1, calls <= np.quantile(calls, share)
    deviations = np.bincount(source, is_below - is_below.mean())
    inflation = (deviations**2).sum() / max(is_below.var() * len(calls), 1e-12)
    return (
        int(np.clip(len(calls) / max(inflation, 1), sources, len(calls)))
        if sources > 1
        else len(calls)
    )


def percentile_change(before: Sequence[Floats], after: Sequence[Floats], percent: int) -> Interval:
    """The relative change on the same images, with Welch's interval over enough processes."""
    if min(sum(map(len, side)) for side in (before, after)) < FEWEST_CALLS[percent]:
        return Interval()
    sides = [np.log([np.percentile(times, percent) for times in side]) for side in (before, after)]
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
    if third < FEWEST_CALLS[50]:
        return False
    early, late = sorted(percentile([part], 50) for part in (calls[:third], calls[-third:]))
    return late.low > early.high and late.value > early.value * (1 + DRIFT)
