"""The entrants that are still in, and ruling out those that cannot fit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from detbench.core.interval import Interval
from detbench.decide.budget import Budget, TermResult
from detbench.decide.terms import judge_licence
from detbench.measure.messages import mostly_over
from detbench.searching.accuracy import Prefixes
from detbench.searching.lab import Entrant, Lab, Reason, Refusal
from detbench.searching.speed import GIVE_UP, SpeedLimits, estimated_ms, over_budget

ESTIMATE_ERROR = 1.3
COSTLY_ESTIMATE_ERROR = 1.15  # where finding out takes a calibration
START_S = 2.0  # for a process, about


class Field:
    """Measures entrants on the strategy's behalf. One that is `out` can never fit."""

    def __init__(self, entrants: Sequence[Entrant], budget: Budget, lab: Lab) -> None:
        self.entrants = sorted(entrants, key=lambda entrant: entrant.order)
        self.lab = lab
        self.speed = SpeedLimits(budget, lab)
        self.accuracy = Prefixes(lab, budget)
        self.speed_results: dict[Entrant, list[TermResult]] = {}
        """For each that has been timed afresh, how it stands against the terms on speed."""
        self.median_ms: dict[Entrant, float] = {}
        self.leader: Entrant | None = None
        self.is_out_of_time = False
        self.out: dict[Entrant, Reason] = {
            entrant: Reason("licence")
            for entrant in entrants
            for term in budget.of_kind("licence")
            if judge_licence(term, entrant.licence).status == "missed"
        }
        self.networks: dict[object, list[Entrant]] = defaultdict(list)
        for entrant in self.entrants:
            self.networks[entrant.network].append(entrant)

    def still_in(self, entrants: Iterable[Entrant]) -> list[Entrant]:
        return [entrant for entrant in entrants if entrant not in self.out]

    def per_image(self, entrant: Entrant) -> float:
        return self.median_ms[entrant] / entrant.setting.batch

    def soonest(self, entrant: Entrant) -> float:
        """The least that an image may take."""
        least = (
            self.median_ms.get(entrant) or estimated_ms(entrant, self.median_ms) / ESTIMATE_ERROR
        )
        return least / entrant.setting.batch

    def admit(self, entrants: Sequence[Entrant], twins: Mapping[Entrant, Entrant]) -> list[Entrant]:
        """Give each a first look, unless it is likely too slow, or no faster than its twin."""
        ceilings = {}
        for entrant in self.still_in(entrants):
            most, twin = self.speed.most_ms(entrant), twins.get(entrant)
            ceiling = self.per_image(twin) * entrant.setting.batch if twin else math.inf
            is_new = not len(self.lab.timing(entrant).call_ms)
            estimate = estimated_ms(entrant, self.median_ms) if is_new else 0.0
            error = self._estimate_error(entrant)
            if estimate * self._spread(entrant) > error * most:
                self.out[entrant] = Reason("estimated", figure=Interval(estimate))
            elif estimate <= ESTIMATE_ERROR * ceiling:
                ceilings[entrant] = min(self.speed.give_up_ms(entrant), GIVE_UP * ceiling)
        return self._measure(ceilings, self.accuracy.looks[0], self._seconds_to_spend())

    def _estimate_error(self, entrant: Entrant) -> float:
        """The benefit of the doubt. A calibration gets none if its network fits already."""
        if not entrant.setting.is_int8:
            return ESTIMATE_ERROR
        has_fitted = any(map(self.lab.scored, self.still_in(self.networks[entrant.network])))
        return 1.0 if has_fitted else COSTLY_ESTIMATE_ERROR

    def _spread(self, entrant: Entrant) -> float:
        """The least that its model's limited percentile has been over the median."""
        alike = [other for other in self.median_ms if other.model == entrant.model]
        calls = [self.lab.timing(other).call_ms for other in alike if self.lab.scored(other)]
        ratios = (np.percentile(c, self.speed.percent(entrant)) / np.median(c) for c in calls)
        return float(min(ratios, default=1.0))

    def extend(
        self, entrants: Sequence[Entrant], images: int, hurries: bool = True
    ) -> list[Entrant]:
        """Those that have been scored on this many images, and may still fit."""
        seconds = self._seconds_to_spend() if hurries else math.inf
        return self._measure(dict.fromkeys(self.still_in(entrants), math.inf), images, seconds)

    def _seconds_to_spend(self) -> float:
        """What is left, once the leader's proof has had its share."""
        left, leader = self.lab.seconds_left(), self.leader
        if leader is None:
            return left
        images = self.lab.images - self.lab.scored(leader)
        calls = self.speed.proof_calls(leader) + images / leader.setting.batch
        return left - calls * self.median_ms[leader] / 1000 - 4 * START_S

    def _measure(
        self, give_up: Mapping[Entrant, float], images: int, seconds: float
    ) -> list[Entrant]:
        lab = self.lab

        def is_wanted(entrant: Entrant) -> bool:
            calls = lab.timing(entrant).call_ms
            has_given_up = not lab.scored(entrant) and mostly_over(calls, give_up[entrant])
            return (lab.scored(entrant) < images or not len(calls)) and not has_given_up

        if (wanted := {e: ms for e, ms in give_up.items() if is_wanted(e)}) and seconds > 0:
            lab.measure(wanted, images, seconds)
        for entrant in give_up:
            self._judge(entrant, images, give_up[entrant])
        self.is_out_of_time |= any(map(is_wanted, self.still_in(wanted)))
        return [entrant for entrant in self.still_in(give_up) if lab.scored(entrant) >= images]

    def _judge(self, entrant: Entrant, images: int, give_up_ms: float) -> None:
        if refusal := self.lab.refusal(entrant):
            for other in self.entrants:
                if _shares(refusal, entrant, other):
                    self.out.setdefault(other, Reason("refused", entrant))
            return
        timing, is_scored = self.lab.timing(entrant), self.lab.scored(entrant) >= images
        if not len(timing.call_ms):
            return
        own_size = None if entrant.setting.size else self.lab.input_size(entrant)
        if own_size and (named := self.networks.get((entrant.model, own_size))):
            self.out |= dict.fromkeys(self.networks[entrant.network], Reason("same", named[0]))
            return
        median = float(np.median(timing.call_ms))
        if entrant not in self.speed_results:  # whose fresh times are the better ones
            self.median_ms[entrant] = median
        reason = self.speed.clearly_over(entrant, timing)
        if not is_scored and mostly_over(timing.call_ms, self.speed.give_up_ms(entrant)):
            calls = len(timing.call_ms)
            reason = Reason("over", None, "p50", Interval(median), calls, timing.is_disturbed)
        if reason and self.lab.seconds_left() > 0 and self.lab.forget_doubtful_timing(entrant):
            self._measure({entrant: give_up_ms}, images, math.inf)
        elif reason:
            self.out[entrant] = reason
            for other in self.entrants:
                if _is_larger(other, entrant):
                    self.out.setdefault(other, Reason("larger", entrant))
        elif is_scored and (reason := self.accuracy.shortfall(entrant, images)):
            self.out[entrant] = reason

    def confirm(self, entrant: Entrant) -> bool:
        """Score it on all the images and time it afresh. If it misses the budget, it is out."""
        for images in self.accuracy.looks[::-2][::-1]:  # each look costs a process
            if not self.extend([entrant], images, hurries=False):
                return False
        timing, results = self.speed.time_until_settled(entrant)
        if self.lab.refusal(entrant):
            self.out[entrant] = Reason("refused", entrant)
            return False
        self.speed_results[entrant] = results
        self.median_ms[entrant] = float(np.median(timing.call_ms))
        if missed := [result for result in results if result.status == "missed"]:
            self.out[entrant] = over_budget(missed[0], timing)
        return not missed


def _is_larger(entrant: Entrant, other: Entrant) -> bool:
    is_alike = (entrant.model, entrant.variant) == (other.model, other.variant)
    return is_alike and (entrant.setting.size or 0) > (other.setting.size or math.inf)


def _shares(refusal: Refusal, refused: Entrant, other: Entrant) -> bool:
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
