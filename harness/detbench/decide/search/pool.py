"""The candidates that are still in, and ruling out those that cannot fit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from detbench.core.interval import Interval
from detbench.decide.budget import Budget, TermResult
from detbench.decide.judging import judge_licence
from detbench.decide.search.accuracy import AccuracyStages
from detbench.decide.search.measurer import Candidate, Measurer, Reason, Refusal
from detbench.decide.search.speed import GIVE_UP, SpeedLimits, estimated_ms, over_budget
from detbench.runs.workers.messages import mostly_over

ESTIMATE_ERROR = 1.3
COSTLY_ESTIMATE_ERROR = 1.15  # where finding out takes a calibration
START_S = 2.0  # for a process, about


class CandidatePool:
    """Measures candidates on the strategy's behalf. One that is `out` can never fit."""

    def __init__(self, candidates: Sequence[Candidate], budget: Budget, measurer: Measurer) -> None:
        self.candidates = sorted(candidates, key=lambda candidate: candidate.order)
        self.measurer = measurer
        self.speed = SpeedLimits(budget, measurer)
        self.accuracy = AccuracyStages(measurer, budget)
        self.speed_results: dict[Candidate, list[TermResult]] = {}
        """For each that has been timed afresh, how it stands against the terms on speed."""
        self.median_ms: dict[Candidate, float] = {}
        self.leader: Candidate | None = None
        self.is_out_of_time = False
        self.out: dict[Candidate, Reason] = {
            candidate: Reason("licence")
            for candidate in candidates
            for term in budget.of_kind("licence")
            if judge_licence(term, candidate.licence).status == "missed"
        }
        self.networks: dict[object, list[Candidate]] = defaultdict(list)
        for candidate in self.candidates:
            self.networks[candidate.network].append(candidate)

    def still_in(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if candidate not in self.out]

    def per_image(self, candidate: Candidate) -> float:
        return self.median_ms[candidate] / candidate.setting.batch

    def soonest(self, candidate: Candidate) -> float:
        """The least that an image may take."""
        least = (
            self.median_ms.get(candidate)
            or estimated_ms(candidate, self.median_ms) / ESTIMATE_ERROR
        )
        return least / candidate.setting.batch

    def admit(
        self, candidates: Sequence[Candidate], twins: Mapping[Candidate, Candidate]
    ) -> list[Candidate]:
        """Give each a first look, unless it is likely too slow, or no faster than its twin."""
        ceilings = {}
        for candidate in self.still_in(candidates):
            most, twin = self.speed.most_ms(candidate), twins.get(candidate)
            ceiling = self.per_image(twin) * candidate.setting.batch if twin else math.inf
            is_new = not len(self.measurer.timing(candidate).call_ms)
            estimate = estimated_ms(candidate, self.median_ms) if is_new else 0.0
            error = self._estimate_error(candidate)
            if estimate * self._spread(candidate) > error * most:
                self.out[candidate] = Reason("estimated", figure=Interval(estimate))
            elif estimate <= ESTIMATE_ERROR * ceiling:
                ceilings[candidate] = min(self.speed.give_up_ms(candidate), GIVE_UP * ceiling)
        return self._measure(ceilings, self.accuracy.looks[0], self._seconds_to_spend())

    def _estimate_error(self, candidate: Candidate) -> float:
        """The benefit of the doubt. A calibration gets none if its network fits already."""
        if not candidate.setting.is_int8:
            return ESTIMATE_ERROR
        has_fitted = any(map(self.measurer.scored, self.still_in(self.networks[candidate.network])))
        return 1.0 if has_fitted else COSTLY_ESTIMATE_ERROR

    def _spread(self, candidate: Candidate) -> float:
        """The least that its model's limited percentile has been over the median."""
        alike = [other for other in self.median_ms if other.model == candidate.model]
        calls = [
            self.measurer.timing(other).call_ms for other in alike if self.measurer.scored(other)
        ]
        ratios = (np.percentile(c, self.speed.percent(candidate)) / np.median(c) for c in calls)
        return float(min(ratios, default=1.0))

    def extend(
        self, candidates: Sequence[Candidate], images: int, hurries: bool = True
    ) -> list[Candidate]:
        """Those that have been scored on this many images, and may still fit."""
        seconds = self._seconds_to_spend() if hurries else math.inf
        return self._measure(dict.fromkeys(self.still_in(candidates), math.inf), images, seconds)

    def _seconds_to_spend(self) -> float:
        """What is left, once the leader's proof has had its share."""
        left, leader = self.measurer.seconds_left(), self.leader
        if leader is None:
            return left
        images = self.measurer.images - self.measurer.scored(leader)
        calls = self.speed.proof_calls(leader) + images / leader.setting.batch
        return left - calls * self.median_ms[leader] / 1000 - 4 * START_S

    def _measure(
        self, give_up: Mapping[Candidate, float], images: int, seconds: float
    ) -> list[Candidate]:
        measurer = self.measurer

        def is_wanted(candidate: Candidate) -> bool:
            calls = measurer.timing(candidate).call_ms
            has_given_up = not measurer.scored(candidate) and mostly_over(calls, give_up[candidate])
            return (measurer.scored(candidate) < images or not len(calls)) and not has_given_up

        if (wanted := {e: ms for e, ms in give_up.items() if is_wanted(e)}) and seconds > 0:
            measurer.measure(wanted, images, seconds)
        for candidate in give_up:
            self._judge(candidate, images, give_up[candidate])
        self.is_out_of_time |= any(map(is_wanted, self.still_in(wanted)))
        return [
            candidate
            for candidate in self.still_in(give_up)
            if measurer.scored(candidate) >= images
        ]

    def _judge(self, candidate: Candidate, images: int, give_up_ms: float) -> None:
        if refusal := self.measurer.refusal(candidate):
            for other in self.candidates:
                if _shares(refusal, candidate, other):
                    self.out.setdefault(other, Reason("refused", candidate))
            return
        timing, is_scored = (
            self.measurer.timing(candidate),
            self.measurer.scored(candidate) >= images,
        )
        if not len(timing.call_ms):
            return
        own_size = None if candidate.setting.size else self.measurer.input_size(candidate)
        if own_size and (named := self.networks.get((candidate.model, own_size))):
            self.out |= dict.fromkeys(self.networks[candidate.network], Reason("same", named[0]))
            return
        median = float(np.median(timing.call_ms))
        if candidate not in self.speed_results:  # whose fresh times are the better ones
            self.median_ms[candidate] = median
        reason = self.speed.clearly_over(candidate, timing)
        if not is_scored and mostly_over(timing.call_ms, self.speed.give_up_ms(candidate)):
            calls = len(timing.call_ms)
            reason = Reason("over", None, "p50", Interval(median), calls, timing.is_disturbed)
        if (
            reason
            and self.measurer.seconds_left() > 0
            and self.measurer.forget_doubtful_timing(candidate)
        ):
            self._measure({candidate: give_up_ms}, images, math.inf)
        elif reason:
            self.out[candidate] = reason
            for other in self.candidates:
                if _is_larger(other, candidate):
                    self.out.setdefault(other, Reason("larger", candidate))
        elif is_scored and (reason := self.accuracy.shortfall(candidate, images)):
            self.out[candidate] = reason

    def confirm(self, candidate: Candidate) -> bool:
        """Score it on all the images and time it afresh. If it misses the budget, it is out."""
        for images in self.accuracy.looks[::-2][::-1]:  # each look costs a process
            if not self.extend([candidate], images, hurries=False):
                return False
        timing, results = self.speed.time_until_settled(candidate)
        if self.measurer.refusal(candidate):
            self.out[candidate] = Reason("refused", candidate)
            return False
        self.speed_results[candidate] = results
        self.median_ms[candidate] = float(np.median(timing.call_ms))
        if missed := [result for result in results if result.status == "missed"]:
            self.out[candidate] = over_budget(missed[0], timing)
        return not missed


def _is_larger(candidate: Candidate, other: Candidate) -> bool:
    is_alike = (candidate.model, candidate.variant) == (other.model, other.variant)
    return is_alike and (candidate.setting.size or 0) > (other.setting.size or math.inf)


def _shares(refusal: Refusal, refused: Candidate, other: Candidate) -> bool:
    if other.model != refused.model:
        return False
    match refusal.cause:
        case "detector":
            return other.network == refused.network
        case "sizes":
            return other.setting.size is not None
        case "runtime":
            return other.variant == refused.variant
        case "plain":
            return not other.is_plain
    return other is refused
