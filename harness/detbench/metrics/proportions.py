"""Confidence bounds for a proportion, such as recall, whose trials come in correlated groups.

The objects in one image, or the frames of one video, tend to succeed and fail together. The bounds
here are Clopper-Pearson bounds on an effective sample size, after Korn and Graubard (1998). With
one trial in each group, they are the plain Clopper-Pearson bounds.
"""

from typing import NamedTuple

import numpy as np
from scipy import special

from detbench.core.arrays import Floats, Ints
from detbench.core.compiled import kernel
from detbench.core.interval import Interval
from detbench.metrics.bootstrap import FEWEST_GROUPS


class GroupSums(NamedTuple):
    """Sums over groups of k successes in n trials, from which the bounds are computed.

    Each field has one value per case. A case is, for example, one score threshold.
    """

    k: Floats
    n: Floats
    kk: Floats
    """The sum of k * k. `kn` and `nn` are named in the same way."""
    kn: Floats
    nn: Floats

    @classmethod
    def of(cls, successes: Floats, trials: Floats) -> "GroupSums":
        """Sum a single case, given the successes and the trials of each group."""
        columns = successes, trials, successes**2, successes * trials, trials**2
        return cls(*(np.array([column.sum()], float) for column in columns))

    @classmethod
    def running(
        cls, group: Ints, successes: Ints, trials: Ints, initial_trials: Floats
    ) -> "GroupSums":
        """Sum one case after each event. Event i adds its successes and trials to `group[i]`."""
        return cls(*_running_sums(group, successes, trials, initial_trials.astype(float)))

    def take(self, cases: Ints) -> "GroupSums":
        """Keep only the cases at these positions."""
        return GroupSums(*(column[cases] for column in self))

    def repeated(self, factors: Floats) -> "GroupSums":
        """Turn a single case into one per factor, with that many times as many such groups."""
        return GroupSums(*(column * factors for column in self))

    def of_failures(self) -> "GroupSums":
        """Count the failures as the successes."""
        squares = self.nn - 2 * self.kn + self.kk
        return GroupSums(self.n - self.k, self.n, squares, self.nn - self.kn, self.nn)

    @property
    def proportion(self) -> Floats:
        """The successes over the trials, or 0 where there are no trials."""
        return self.k / np.maximum(self.n, 1e-30)

    @property
    def effective_groups(self) -> Floats:
        """Kish's effective number of groups, in which a few large groups count as few."""
        return self.n**2 / np.maximum(self.nn, 1e-30)


def lower_bound(sums: GroupSums, confidence: float, failure_size: float | None = None) -> Floats:
    """Return each case's one-sided lower bound, or NaN where there are too few groups.

    The Clopper-Pearson bound amounts to adding one failure that has not been seen yet. Here
    failures come in clusters, so one whole cluster of `failure_size` trials is added. By default
    that is the mean size of the clusters that were seen, or of a group if none was.
    """
    failures = sums.of_failures()
    group_size = sums.nn / np.maximum(sums.n, 1e-30)
    added = failure_size or np.maximum((failures.kk + group_size) / (failures.k + 1), 1)
    trials = sums.n + added
    mean = sums.k / trials
    squared_residuals = sums.kk - 2 * mean * sums.kn + mean**2 * (sums.nn + added**2)
    variance = np.maximum(squared_residuals, 1e-30) / trials**2
    effective_trials = np.minimum(mean * (1 - mean) / variance, trials)

    # The variance is itself estimated, and only roughly if the groups are few.
    groups = sums.effective_groups
    t_of_trials = special.stdtrit(np.maximum(sums.n - 1, 1), confidence)
    t_of_groups = special.stdtrit(np.maximum(groups - 1, 1), confidence)
    effective_trials = effective_trials * (t_of_trials / t_of_groups) ** 2

    successes = mean * effective_trials
    bound = special.betaincinv(successes, effective_trials - successes, 1 - confidence)
    bound = np.where(sums.k > 0, bound, 0.0)
    return np.where(groups.round() >= FEWEST_GROUPS, bound, np.nan)


def proportion_interval(sums: GroupSums) -> Interval:
    """Return a single case's proportion with its two-sided 95% interval."""
    if not sums.n.item():
        return Interval()
    low = lower_bound(sums, 0.975).item()
    high = 1 - lower_bound(sums.of_failures(), 0.975).item()
    return Interval(sums.proportion.item(), low, high)


def paired_change(before: tuple[Floats, Floats], after: tuple[Floats, Floats]) -> Interval:
    """Return the change in a proportion between two results on the same groups.

    Each side is the successes and the trials of every group. The 95% interval is by the delta
    method.
    """
    proportions = []
    influences = []
    for successes, trials in (before, after):
        total = max(trials.sum(), 1e-30)
        proportions.append(float(successes.sum() / total))
        influences.append((successes - proportions[-1] * trials) / total)
    change = proportions[1] - proportions[0]
    groups = GroupSums.of(before[0], before[1] + after[1]).effective_groups.item()
    if round(groups) < FEWEST_GROUPS:
        return Interval(change)
    variance = ((influences[1] - influences[0]) ** 2).sum() * groups / (groups - 1)
    half_width = float(special.stdtrit(groups - 1, 0.975) * np.sqrt(variance))
    return Interval(change, change - half_width, change + half_width)


@kernel
def _running_sums(group: Ints, successes: Ints, trials: Ints, group_trials: Floats) -> Floats:
    """Return the five `GroupSums` after each event, as an array of shape (5, events)."""
    group_successes = np.zeros(len(group_trials))
    totals = np.array([0, group_trials.sum(), 0, 0, (group_trials**2).sum()])
    history = np.empty((5, len(group)))
    for event in range(len(group)):
        old_k = group_successes[group[event]]
        old_n = group_trials[group[event]]
        k = old_k + successes[event]
        n = old_n + trials[event]
        group_successes[group[event]] = k
        group_trials[group[event]] = n
        totals[0] += k - old_k
        totals[1] += n - old_n
        totals[2] += k * k - old_k * old_k
        totals[3] += k * n - old_k * old_n
        totals[4] += n * n - old_n * old_n
        history[:, event] = totals
    return history
