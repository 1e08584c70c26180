"""Percentiles of timed calls, and how far to trust them."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.interval import Interval

FEWEST_CALLS = {50: 10, 95: 72, 99: 368}  # for a tail, the fewest that give it an upper bound
FEWEST_REPEATS = 3
DRIFT = 0.10
PROOF = 0.99  # the confidence with which MLPerf Inference accepts a tail latency
MOST_PROOF_CALLS = 100_000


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


def calls_to_prove(calls: Floats, percent: int, limit: float) -> int | None:
    """How many calls show that a percentile is within a limit, if as many go over as in these.

    These prove it if the answer is no more than their number. `None` if no sane number would.
    """
    over, allowed = int((calls > limit).sum()), 1 - percent / 100
    counts = np.arange(len(calls), max(len(calls) + 1, MOST_PROOF_CALLS))
    proves = special.bdtr(-(-counts * over // len(calls)), counts, allowed) <= 1 - PROOF
    return int(counts[proves.argmax()]) if proves.any() else None


def mostly_over(calls: Sequence[float] | Floats, limit: float) -> bool:
    """Whether a few calls are enough to give up: three over, and two more for each that is not."""
    over = sum(call > limit for call in calls)
    return bool(over >= 3 + 2 * (len(calls) - over))


def drifts(calls: Floats) -> bool:
    """Whether the last third of the calls is clearly slower or faster than the first."""
    third = len(calls) // 3
    if third < FEWEST_CALLS[50]:
        return False
    early, late = sorted(percentile([part], 50) for part in (calls[:third], calls[-third:]))
    return late.low > early.high and late.value > early.value * (1 + DRIFT)
