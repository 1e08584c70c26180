"""Test a candidate's timed calls against a budget, and estimate the latency of an untimed one.

A *tail* term limits a percentile above the median, such as `p95<=30ms`. A term is *proven* when
its confidence bound, and not only the measured value, is within the limit.
"""

import math
from collections.abc import Mapping, Sequence
from operator import attrgetter

import numpy as np
from msgspec.structs import replace
from scipy import special

from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.judging import judge_timing
from detbench.decide.search.measurer import Candidate, Measurer, Reason
from detbench.metrics.latency import Timing
from detbench.metrics.tail_proof import fewest_images, unseen_burst_calls
from detbench.models.setting import EXECUTION_AXES, Setting

# Set by judgement: slack, as half of the calls may be over a limit on the median.
GIVE_UP_FACTOR = 1.1
# Set by judgement: the risk of calling a setting too slow when it is not.
FALSE_REJECTION_RISK = 0.01
# Set by judgement: the fewest calls for a winner, by percentile.
MIN_PROOF_CALLS = {50: 96, 95: 288, 99: 960}
# Set by judgement: times the calls that prove a tail if none is over its limit.
PROOF_CALLS_FACTOR = 1.2
# Set by judgement: a proof may take this many times the calls of its first attempt.
MAX_PROOF_GROWTH = 4
MAX_VARIANT_SPEEDUP = 4  # set by judgement: of an untimed variant over the fastest timed one


class SpeedLimits:
    """Applies a budget's limits on latency, throughput and memory to candidates."""

    def __init__(self, budget: Budget, measurer: Measurer) -> None:
        self._terms = budget.of_kind("speed", "memory")
        self._speed_terms = budget.of_kind("speed")
        self._measurer = measurer

    def limit_ms(self, candidate: Candidate) -> float:
        """Return the tightest limit on the time of one call, or infinity if there is none."""
        return min((_limit_ms(term, candidate) for term in self._speed_terms), default=math.inf)

    def percentile(self, candidate: Candidate) -> int:
        """Return the percentile that `limit_ms` applies to."""
        tightest = min(self._speed_terms, key=lambda term: _limit_ms(term, candidate), default=None)
        return _percentile(tightest) if tightest else 50

    def give_up_ms(self, candidate: Candidate) -> float:
        """Return the time that most of a candidate's first calls must exceed for it to stop."""
        limits = (
            _limit_ms(term, candidate) * (1 if _percentile(term) > 50 else GIVE_UP_FACTOR)
            for term in self._speed_terms
        )
        return min(limits, default=math.inf)

    def worst_ratio(self, candidate: Candidate) -> float:
        """Return the worst ratio of a measured figure to its limit. Above 1 is over the budget."""
        ratios = []
        for term in self._terms:
            value = judge_timing(term, self._measurer.timing(candidate)).figure.value
            ratios.append(term.limit / value if term.metric.is_minimum else value / term.limit)
        return max(ratios, default=0.0)

    def clearly_over(self, candidate: Candidate, timing: Timing) -> Reason | None:
        """Return the first limit that these calls clearly break, as a reason to drop a candidate.

        Latency is judged by a one-sided binomial test on the number of calls over the limit.
        """
        call_ms = timing.call_ms
        for term in self._terms:
            if term.metric.kind == "memory":
                is_over = term.excess(judge_timing(term, timing).figure.value) > 0
            else:
                slow_calls = int((call_ms > _limit_ms(term, candidate)).sum())
                allowed_share = 1 - _percentile(term) / 100
                p_value = special.bdtrc(slow_calls - 1, len(call_ms), allowed_share)
                is_over = slow_calls > 0 and p_value < FALSE_REJECTION_RISK
            if is_over:
                return over_budget(judge_timing(term, timing), timing)
        return None

    def proof_calls(self, candidate: Candidate) -> int:
        """Return how many calls the first attempt to prove a candidate's speed should time."""
        call_ms = self._measurer.timing(candidate).call_ms
        counts = [MIN_PROOF_CALLS[50]]
        for term in self._speed_terms:
            percentile = _percentile(term)
            counts.append(MIN_PROOF_CALLS[percentile])
            if percentile > 50 and len(call_ms):
                images = fewest_images(percentile)
                if images <= self._distinct_calls(candidate):
                    burst = unseen_burst_calls(call_ms, percentile, term.limit)
                    counts.append(math.ceil(PROOF_CALLS_FACTOR * images * burst))
        return max(counts)

    def time_until_settled(self, candidate: Candidate) -> tuple[Timing, list[TermResult]]:
        """Time a candidate afresh, and go on for as long as a few more calls may prove its tail.

        Return the timing, and the result of each speed and memory term.
        """
        calls = self.proof_calls(candidate)
        max_calls = MAX_PROOF_GROWTH * calls
        while True:
            timing = self._measurer.time_afresh(candidate, calls)
            results = [judge_timing(term, timing) for term in self._terms]
            needed = max((self._calls_needed(candidate, result) for result in results), default=0)
            if not max(calls, len(timing.call_ms)) < needed <= max_calls:
                return timing, results
            calls = math.ceil(needed)

    def _calls_needed(self, candidate: Candidate, result: TermResult) -> float:
        """Return how many calls would prove a term: 0 if it needs none, infinity if none would."""
        tail = result.tail
        if result.status == "missed":
            return math.inf
        if tail is None or result.status == "proven":
            return 0
        images_needed = tail.images_needed or math.inf
        if not tail.calls_needed or images_needed > self._distinct_calls(candidate):
            return math.inf
        return max(tail.calls_needed, tail.calls * images_needed / tail.images)

    def _distinct_calls(self, candidate: Candidate) -> int:
        """Return how many calls can be timed before an image has to be used again."""
        return self._measurer.timing_image_count // candidate.setting.batch


def over_budget(result: TermResult, timing: Timing) -> Reason:
    """Return a missed speed or memory term as the reason for dropping a candidate."""
    name = result.term.name
    return Reason("over", None, name, result.figure, len(timing.call_ms), timing.is_disturbed)


def _percentile(term: Term) -> int:
    """Return the percentile that a speed term limits. Throughput counts as the median."""
    return term.metric.percentile or 50


def _limit_ms(term: Term, candidate: Candidate) -> float:
    """Return a latency term's limit, or a throughput term's, in milliseconds per call."""
    return 1000 * candidate.setting.batch / term.limit if term.metric.is_minimum else term.limit


def estimated_ms(candidate: Candidate, median_ms: Mapping[Candidate, float]) -> float:
    """Estimate a candidate's median call time from the timed candidates of the same model.

    Time is modelled as a power of the input size, times a factor for the variant. Beyond the timed
    sizes this errs on the fast side, because the true exponent grows with size. A variant that has
    never been timed gets one factor for its runtime and one for its precision. If those are unknown
    too, it is assumed to be `MAX_VARIANT_SPEEDUP` times as fast as the fastest timed variant.

    Return 0 if the times so far give no estimate.
    """
    timed = {other: ms for other, ms in median_ms.items() if other.model == candidate.model}
    if not timed:
        return 0.0
    axes = [axis.name for axis in EXECUTION_AXES]
    resized = [replace(other.setting, size=candidate.setting.size) for other in timed]
    by_variant, *of_timed_variants = _predict_ms(timed, [candidate.setting, *resized], [axes])
    runtime_axes = [name for name in axes if name != "precision"]
    [by_parts] = _predict_ms(timed, [candidate.setting], [runtime_axes, ["precision"]])
    estimates = by_variant, by_parts, min(of_timed_variants) / MAX_VARIANT_SPEEDUP
    return next((ms for ms in estimates if ms < math.inf), 0.0)


def _predict_ms(
    timed: Mapping[Candidate, float], queries: Sequence[Setting], factors: Sequence[Sequence[str]]
) -> list[float]:
    """Predict each query's latency by least squares of log time on log size and `factors`.

    Each factor is a list of `Setting` fields, whose joint values are one-hot encoded. A prediction
    is infinite if it is not estimable, which means that the query's features are not a linear
    combination of the timed candidates' features.
    """
    settings = [*(candidate.setting for candidate in timed), *queries]
    columns: list[Sequence[float]] = [
        [math.log(setting.size or 1) for setting in settings],
        [setting.size is None for setting in settings],
    ]
    for names in factors:
        levels = list(map(attrgetter(*names), settings))
        columns += [[level == known for level in levels] for known in dict.fromkeys(levels)]
    timed_features, query_features = np.split(np.array(columns, float).T, [len(timed)])
    weights = query_features @ np.linalg.pinv(timed_features)
    is_estimable = np.abs(weights @ timed_features - query_features).max(1) < 1e-6
    predicted = np.exp(weights @ np.log(list(timed.values())))
    return list(np.where(is_estimable, predicted, np.inf).tolist())
