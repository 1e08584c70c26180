"""The state of a search: which candidates remain, and the measurements that rule them out.

`measurer.py` defines a candidate's model, network and variant.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from detbench.core.interval import Interval
from detbench.decide.budget import Budget, TermResult
from detbench.decide.judging import judge_licence
from detbench.decide.search.accuracy import AccuracyStages
from detbench.decide.search.measurer import Candidate, Measurer, Reason, Refusal
from detbench.decide.search.speed import GIVE_UP_FACTOR, SpeedLimits, estimated_ms, over_budget
from detbench.runs.workers.messages import mostly_over

ESTIMATE_SLACK = 1.3  # set by judgement: the factor by which an estimated latency may be too high
# Set by judgement: less, because measuring int8 needs a slow calibration.
INT8_ESTIMATE_SLACK = 1.15
PROCESS_START_S = 2.0  # set by judgement: about how long a worker process takes to start
# Set by judgement: a candidate that cannot be exported counts as this much slower.
NO_EXPORT_PENALTY = 1.1
# Set by judgement: the most AP that another variant of a network may gain over a given one.
# The index is the given variant's `Candidate.rounding`, which is 0 for fp32.
MAX_VARIANT_GAIN_AP = (0.01, 0.015, 0.03, 0.03)


class CandidatePool:
    """Measures candidates for a search, and rules out any that cannot fit the budget.

    Attributes:
        candidates: Every candidate, in the order of trial.
        networks: The variants of each network, in the same order.
        ruled_out: The candidates that can never fit the budget. This is final.
        beaten: The candidates that lost to another. They return if that other is ruled out.
        median_ms: The median time per call of each candidate that has been timed.
        speed_results: How each confirmed candidate stands against the speed and memory terms.
        leader: The best candidate so far.
        is_out_of_time: Whether the deadline has cut any measurement short.
    """

    def __init__(self, candidates: Sequence[Candidate], budget: Budget, measurer: Measurer) -> None:
        """Start with every candidate, except any whose licence the budget bars."""
        self.candidates = sorted(candidates, key=lambda candidate: candidate.order)
        self.budget = budget
        self.measurer = measurer
        self.speed = SpeedLimits(budget, measurer)
        self.accuracy = AccuracyStages(measurer, budget)
        self.speed_results: dict[Candidate, list[TermResult]] = {}
        self.median_ms: dict[Candidate, float] = {}
        self.leader: Candidate | None = None
        self.is_out_of_time = False
        self.beaten: dict[Candidate, Reason] = {}
        self.ruled_out = {
            candidate: Reason("licence")
            for candidate in candidates
            for term in budget.of_kind("licence")
            if judge_licence(term, candidate.licence).status == "missed"
        }
        self.networks: dict[object, list[Candidate]] = defaultdict(list)
        for candidate in self.candidates:
            self.networks[candidate.network].append(candidate)

    def remaining(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        """Return the given candidates that have not been ruled out."""
        return [candidate for candidate in candidates if candidate not in self.ruled_out]

    def remaining_variants(self, candidate: Candidate) -> list[Candidate]:
        """Return the remaining variants of a candidate's network, which may include itself."""
        return self.remaining(self.networks[candidate.network])

    def ms_per_image(self, candidate: Candidate) -> float:
        return self.median_ms[candidate] / candidate.setting.batch

    def cost(self, candidate: Candidate) -> float:
        """Return the milliseconds per image by which candidates are ranked for speed.

        An untimed candidate gets an optimistic estimate. One that cannot be exported is penalised.
        """
        call_ms = (
            self.median_ms.get(candidate)
            or estimated_ms(candidate, self.median_ms) / ESTIMATE_SLACK
        )
        return call_ms / candidate.setting.batch * (1 if candidate.exports else NO_EXPORT_PENALTY)

    def set_leader(self, leader: Candidate) -> None:
        """Record the best candidate so far, and report it as progress."""
        self.leader = leader
        self.measurer.show(leader, len(self.remaining(self.candidates) - self.beaten.keys()))

    def admit(
        self, candidates: Sequence[Candidate], must_outrun: Mapping[Candidate, Candidate]
    ) -> list[Candidate]:
        """Measure candidates on the first stage of images, and return the ones that pass.

        A candidate whose estimated latency is well over the budget is ruled out without running.
        A candidate that is clearly slower than its entry in `must_outrun` is skipped or stopped.
        """
        give_up_ms = {}
        for candidate in self.remaining(candidates):
            rival = must_outrun.get(candidate)
            rival_ms = self.ms_per_image(rival) * candidate.setting.batch if rival else math.inf
            estimate = 0.0 if self._is_timed(candidate) else estimated_ms(candidate, self.median_ms)
            allowed_ms = self._estimate_slack(candidate) * self.speed.limit_ms(candidate)
            if estimate * self._tail_ratio(candidate) > allowed_ms:
                self.ruled_out[candidate] = Reason("estimated", figure=Interval(estimate))
            elif estimate <= ESTIMATE_SLACK * rival_ms:
                give_up_ms[candidate] = min(
                    self.speed.give_up_ms(candidate), GIVE_UP_FACTOR * rival_ms
                )
        return self._measure(give_up_ms, self.accuracy.stage_sizes[0], self._seconds_to_spend())

    def extend(
        self, candidates: Sequence[Candidate], images: int, has_deadline: bool = True
    ) -> list[Candidate]:
        """Score candidates on `images` images, and return the ones that finish and may fit."""
        seconds = self._seconds_to_spend() if has_deadline else math.inf
        return self._measure(dict.fromkeys(self.remaining(candidates), math.inf), images, seconds)

    def confirm(self, candidate: Candidate) -> bool:
        """Score a candidate on all the images, time it afresh, and return whether it fits.

        This ignores the deadline. A candidate that misses the budget is ruled out.
        """
        # Each stage starts a process, so take only every second stage, ending with the last.
        for images in self.accuracy.stage_sizes[::-2][::-1]:
            if not self.extend([candidate], images, has_deadline=False):
                return False
        timing, results = self.speed.time_until_settled(candidate)
        if self.measurer.refusal(candidate):
            self.ruled_out[candidate] = Reason("refused", candidate)
            return False
        self.speed_results[candidate] = results
        self.median_ms[candidate] = float(np.median(timing.call_ms))
        if missed := [result for result in results if result.status == "missed"]:
            self.ruled_out[candidate] = over_budget(missed[0], timing)
        return not missed

    def rule_out_variants(self, candidate: Candidate) -> None:
        """If a candidate missed an accuracy term, rule out the variants that cannot do better.

        That is all of them if it missed by more than rounding explains. Otherwise an fp32
        candidate rules out the other fp32 variants, which give the same detections.
        """
        reason = self.ruled_out.get(candidate)
        if reason and reason.kind == "short":
            margin = self.accuracy.margin(candidate, reason.samples)
            is_far_short = margin < -MAX_VARIANT_GAIN_AP[candidate.rounding]
            for other in self.remaining_variants(candidate):
                if is_far_short or other.rounding == candidate.rounding == 0:
                    self.ruled_out[other] = Reason("variant", candidate)

    def _is_timed(self, candidate: Candidate) -> bool:
        return len(self.measurer.timing(candidate).call_ms) > 0

    def _estimate_slack(self, candidate: Candidate) -> float:
        """Return the factor by which an estimated latency may exceed the budget.

        int8 gets less slack, because calibrating it is slow, and none if another variant of its
        network fits already.
        """
        if not candidate.setting.is_int8:
            return ESTIMATE_SLACK
        network_fits = any(map(self.measurer.scored, self.remaining_variants(candidate)))
        return 1.0 if network_fits else INT8_ESTIMATE_SLACK

    def _tail_ratio(self, candidate: Candidate) -> float:
        """Return the lowest ratio of the limited percentile to the median, within this model.

        This turns an estimated median into an optimistic estimate of, for example, the p95.
        """
        samples = [
            self.measurer.timing(other).call_ms
            for other in self.median_ms
            if other.model == candidate.model and self.measurer.scored(other)
        ]
        percentile = self.speed.percentile(candidate)
        ratios = (np.percentile(call_ms, percentile) / np.median(call_ms) for call_ms in samples)
        return float(min(ratios, default=1.0))

    def _seconds_to_spend(self) -> float:
        """Return the time left, less what it will take to confirm the leader."""
        left = self.measurer.seconds_left()
        leader = self.leader
        if leader is None:
            return left
        unscored_images = self.measurer.image_count - self.measurer.scored(leader)
        calls = self.speed.proof_calls(leader) + unscored_images / leader.setting.batch
        return left - calls * self.median_ms[leader] / 1000 - 4 * PROCESS_START_S

    def _measure(
        self, give_up_ms: Mapping[Candidate, float], images: int, seconds: float
    ) -> list[Candidate]:
        """Measure and judge each key of `give_up_ms`. Return the ones that finish and may fit."""
        measurer = self.measurer

        def needs_measuring(candidate: Candidate) -> bool:
            call_ms = measurer.timing(candidate).call_ms
            scored = measurer.scored(candidate)
            has_given_up = not scored and mostly_over(call_ms, give_up_ms[candidate])
            return (scored < images or not len(call_ms)) and not has_given_up

        pending = {each: ms for each, ms in give_up_ms.items() if needs_measuring(each)}
        if pending and seconds > 0:
            measurer.measure(pending, images, seconds)
        for candidate, ms in give_up_ms.items():
            self._judge(candidate, images, ms)
        self.is_out_of_time |= any(map(needs_measuring, self.remaining(pending)))
        return [each for each in self.remaining(give_up_ms) if measurer.scored(each) >= images]

    def _judge(self, candidate: Candidate, images: int, give_up_ms: float) -> None:
        """Rule out a measured candidate if it cannot fit, with any others that this condemns."""
        measurer = self.measurer
        if refusal := measurer.refusal(candidate):
            for other in self.candidates:
                if _refusal_applies(refusal, candidate, other):
                    self.ruled_out.setdefault(other, Reason("refused", candidate))
            return
        timing = measurer.timing(candidate)
        calls = len(timing.call_ms)
        if not calls:
            return

        default_size = None if candidate.setting.size else measurer.input_size(candidate)
        if default_size and (duplicates := self.networks.get((candidate.model, default_size))):
            variants = self.networks[candidate.network]
            self.ruled_out |= dict.fromkeys(variants, Reason("same", duplicates[0]))
            return

        median = float(np.median(timing.call_ms))
        if candidate not in self.speed_results:  # A confirmed candidate keeps its fresh median.
            self.median_ms[candidate] = median
        is_scored = measurer.scored(candidate) >= images
        over = self.speed.clearly_over(candidate, timing)
        if not is_scored and mostly_over(timing.call_ms, self.speed.give_up_ms(candidate)):
            over = Reason("over", None, "p50", Interval(median), calls, timing.is_disturbed)

        if over and measurer.seconds_left() > 0 and measurer.forget_doubtful_timing(candidate):
            self._measure({candidate: give_up_ms}, images, math.inf)
        elif over:
            self.ruled_out[candidate] = over
            for other in self.candidates:
                if _is_larger(other, candidate):
                    self.ruled_out.setdefault(other, Reason("larger", candidate))
        elif is_scored and (shortfall := self.accuracy.shortfall(candidate, images)):
            self.ruled_out[candidate] = shortfall


def _is_larger(candidate: Candidate, other: Candidate) -> bool:
    """Return whether `candidate` is `other` at a larger input size."""
    is_alike = (candidate.model, candidate.variant) == (other.model, other.variant)
    return is_alike and (candidate.setting.size or 0) > (other.setting.size or math.inf)


def _refusal_applies(refusal: Refusal, refused: Candidate, other: Candidate) -> bool:
    """Return whether the cause that stopped `refused` would stop `other` too."""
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
