"""Whether timed calls fit a budget, and how long an candidate that has none would take."""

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

GIVE_UP = 1.1  # times a limit on the median, which half of a fitting row's calls may be over
DOUBT = 0.01  # chosen: the risk of calling a setting too slow that is not
PROOF_CALLS = {50: 96, 95: 288, 99: 960}  # chosen: by percentile, the fewest that a winner is timed
PROOF_CALLS_TO_SPARE = 1.2  # chosen: times the calls that prove a tail if none is over its limit
MOST_MORE_CALLS = 4  # times the first attempt at a proof
MOST_GAIN = 4  # of a variant that has not been timed, over the fastest that has


class SpeedLimits:
    """A budget's limits on time and memory."""

    def __init__(self, budget: Budget, measurer: Measurer) -> None:
        self._terms = budget.of_kind("speed", "memory")
        self._on_time = budget.of_kind("speed")
        self._measurer = measurer

    def most_ms(self, candidate: Candidate) -> float:
        """Return the longest that a typical call may take."""
        return min((_limit_ms(term, candidate) for term in self._on_time), default=math.inf)

    def percent(self, candidate: Candidate) -> int:
        """Return the percentile that `most_ms` is a limit on."""
        tightest = min(self._on_time, key=lambda term: _limit_ms(term, candidate), default=None)
        return (tightest and tightest.metric.percentile) or 50

    def give_up_ms(self, candidate: Candidate) -> float:
        """Return the time that a few first calls must mostly exceed for it to be dropped."""
        limits = (
            _limit_ms(term, candidate) * (1 if _is_tail(term) else GIVE_UP)
            for term in self._on_time
        )
        return min(limits, default=math.inf)

    def ratio(self, timing: Timing) -> float:
        """Return how many times its limit the worst figure is."""
        figures = {term: judge_timing(term, timing).figure.value for term in self._terms}
        ratios = (
            term.limit / figure if term.metric.is_minimum else figure / term.limit
            for term, figure in figures.items()
        )
        return max(ratios, default=0.0)

    def clearly_over(self, candidate: Candidate, timing: Timing) -> Reason | None:
        """Name a limit that these calls break beyond doubt, by a binomial test."""
        calls = timing.call_ms
        for term in self._terms:
            if term.metric.kind == "memory":
                is_over = term.excess(judge_timing(term, timing).figure.value) > 0
            else:
                over = int((calls > _limit_ms(term, candidate)).sum())
                allowed = 1 - (term.metric.percentile or 50) / 100
                is_over = over > 0 and special.bdtrc(over - 1, len(calls), allowed) < DOUBT
            if is_over:
                return over_budget(judge_timing(term, timing), timing)
        return None

    def proof_calls(self, candidate: Candidate) -> int:
        """Return how many calls the first attempt to prove this setting's speed should time."""
        counts = [PROOF_CALLS[term.metric.percentile or 50] for term in self._on_time]
        sample = self._measurer.timing(candidate).call_ms
        for term in filter(_is_tail, self._on_time):
            percent = term.metric.percentile or 50
            if len(sample) and fewest_images(percent) <= self._distinct_calls(candidate):
                burst = unseen_burst_calls(sample, percent, term.limit)
                counts.append(math.ceil(PROOF_CALLS_TO_SPARE * fewest_images(percent) * burst))
        return max(counts, default=PROOF_CALLS[50])

    def time_until_settled(self, candidate: Candidate) -> tuple[Timing, list[TermResult]]:
        """Time a setting afresh, and go on for as long as a few more calls may prove its tail."""
        calls = first_attempt = self.proof_calls(candidate)
        while True:
            timing = self._measurer.time_afresh(candidate, calls)
            results = [judge_timing(term, timing) for term in self._terms]
            wanted = max((self._calls_wanted(candidate, result) for result in results), default=0)
            if (
                not len(timing.call_ms) < wanted <= MOST_MORE_CALLS * first_attempt
                or wanted <= calls
            ):
                return timing, results
            calls = math.ceil(wanted)

    def _calls_wanted(self, candidate: Candidate, result: TermResult) -> float:
        """Return how many calls would prove a term: 0 if it needs none, infinity if none would."""
        tail = result.tail
        if result.status == "missed":
            return math.inf
        if tail is None or result.status == "proven":
            return 0
        if not tail.calls_needed or (tail.images_needed or math.inf) > self._distinct_calls(
            candidate
        ):
            return math.inf
        return max(tail.calls_needed, tail.calls * (tail.images_needed or 0) / tail.images)

    def _distinct_calls(self, candidate: Candidate) -> int:
        return self._measurer.timing_images // candidate.setting.batch


def over_budget(result: TermResult, timing: Timing) -> Reason:
    """Give a missed term on speed or memory as the reason for dropping a setting."""
    name = result.term.name
    return Reason("over", None, name, result.figure, len(timing.call_ms), timing.is_disturbed)


def _is_tail(term: Term) -> bool:
    return (term.metric.percentile or 50) > 50


def _limit_ms(term: Term, candidate: Candidate) -> float:
    return 1000 * candidate.setting.batch / term.limit if term.metric.is_minimum else term.limit


def estimated_ms(candidate: Candidate, timed: Mapping[Candidate, float]) -> float:
    """A median call, from those of its model's other candidates. 0 if they do not tell.

    Time is taken as a power of the size, times a factor for the variant; or, for a new variant, one
    for its runtime and one for its precision. Beyond the timed sizes that errs on the fast
    side, since the power grows.
    """
    others = {other: ms for other, ms in timed.items() if other.model == candidate.model}
    if not others:
        return 0.0
    like_each = [replace(other.setting, size=candidate.setting.size) for other in others]
    variant = [axis.name for axis in EXECUTION_AXES]
    own, *alike = _fitted(others, [candidate.setting, *like_each], [variant])
    all_but_precision = [name for name in variant if name != "precision"]
    [by_parts] = _fitted(others, [candidate.setting], [all_but_precision, ["precision"]])
    return next((ms for ms in (own, by_parts, min(alike) / MOST_GAIN) if ms < math.inf), 0.0)


def _fitted(
    timed: Mapping[Candidate, float], asked: Sequence[Setting], factors: Sequence[Sequence[str]]
) -> list[float]:
    """Least squares on logarithms. Infinite for a setting that the timed ones do not pin down."""
    settings = [*(candidate.setting for candidate in timed), *asked]
    columns: list[Sequence[float]] = [
        [math.log(setting.size or 1) for setting in settings],
        [setting.size is None for setting in settings],
    ]
    for names in factors:
        levels = list(map(attrgetter(*names), settings))
        columns += [[level == known for level in levels] for known in dict.fromkeys(levels)]
    table, wanted = np.split(np.array(columns, float).T, [len(timed)])
    weights = wanted @ np.linalg.pinv(table)
    is_pinned = np.abs(weights @ table - wanted).max(1) < 1e-6
    return list(
        np.where(is_pinned, np.exp(weights @ np.log(list(timed.values()))), np.inf).tolist()
    )
