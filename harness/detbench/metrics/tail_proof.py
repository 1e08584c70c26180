"""Whether timed calls prove that a tail latency, such as p95, is within a limit.

The rule is MLPerf Inference's: a binomial bound on the share of calls that are over the limit. That
rule assumes independent calls, so it is applied twice. Once it counts distinct images, because a
slow image is slow every time. Once it counts blocks of consecutive calls, because a machine is slow
in bursts.
"""

import math
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Bools, Floats, Ints
from detbench.metrics.proportions import GroupSums, lower_bound

CONFIDENCE = 0.99  # MLPerf Inference's
# Set by judgement: a burst that these calls happened to miss is assumed to last this long, and to
# slow calls down by at most this factor. A limit with more headroom than that is safe from bursts.
UNSEEN_BURST_CALLS = 25
UNSEEN_BURST_MS = 250
UNSEEN_BURST_SLOWDOWN = 4
MOST_MORE_EVIDENCE = 100  # times the calls at hand; a proof that needs more is out of reach


class TailEvidence(NamedTuple):
    """What some calls show about a tail latency, and what a proof would need."""

    calls: int
    calls_over: int
    images: int
    """How many distinct images were timed."""
    calls_needed: int | None
    """At the same share of slow calls. `None` if the tail is too near its limit to be proven."""
    images_needed: int | None

    @property
    def is_proof(self) -> bool:
        """Whether the calls at hand are enough."""
        return self.calls_needed == self.calls and self.images_needed == self.images


def tail_evidence(call_ms: Floats, images: Ints, percent: int, limit_ms: float) -> TailEvidence:
    """Weigh calls against a limit on a percentile.

    `call_ms` is in the order of the calls, and `images` says which image each call was on.
    """
    is_within = call_ms <= limit_ms
    _, image_of_call, calls_per_image = np.unique(images, return_inverse=True, return_counts=True)
    share_within = np.bincount(image_of_call, is_within) / calls_per_image
    by_image = GroupSums.of(share_within, np.ones(len(share_within)))

    block_size = max(unseen_burst_calls(call_ms, percent, limit_ms), _longest_run(~is_within))
    block_of_call = np.arange(len(call_ms)) // block_size
    calls_per_block = np.bincount(block_of_call).astype(float)
    by_block = GroupSums.of(np.bincount(block_of_call, is_within).astype(float), calls_per_block)
    return TailEvidence(
        calls=len(call_ms),
        calls_over=int((~is_within).sum()),
        images=len(share_within),
        calls_needed=_trials_needed(by_block, percent, block_size),
        images_needed=_trials_needed(by_image, percent, 1),
    )


def fewest_images(percent: int) -> int:
    """Return how many distinct images prove a percentile if none of them is slow: 90 for p95."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log(percent / 100))


def unseen_burst_calls(call_ms: Floats, percent: int, limit_ms: float) -> int:
    """Return how many calls in a row a burst that has not been seen may push over the limit."""
    if UNSEEN_BURST_SLOWDOWN * np.percentile(call_ms, percent) <= limit_ms:
        return 1
    return int(np.clip(UNSEEN_BURST_MS / np.median(call_ms), 1, UNSEEN_BURST_CALLS))


def _longest_run(flags: Bools) -> int:
    """Return the length of the longest run of true values."""
    edges = np.flatnonzero(np.diff(flags.astype(int), prepend=0, append=0))
    return int((edges[1::2] - edges[::2]).max(initial=0))


def _trials_needed(sums: GroupSums, percent: int, failure_size: int) -> int | None:
    """Return how many such trials would bound the share that is within the limit from below."""
    trials = sums.n.item()
    counts = np.unique(np.geomspace(trials, MOST_MORE_EVIDENCE * trials, 1000).round())
    bounds = lower_bound(sums.repeated(counts / trials), CONFIDENCE, failure_size)
    is_enough = bounds >= percent / 100
    return int(counts[is_enough.argmax()]) if is_enough.any() else None
