"""The entrants that are still in, and ruling out those that cannot fit."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from detbench.analysis.latency import mostly_over
from detbench.core.interval import Interval
from detbench.decide.budget import BarredLicence, Bound, Limit
from detbench.searching.accuracy import Prefixes
from detbench.searching.lab import Entrant, Lab, Reason, Refusal
from detbench.searching.speed import GIVE_UP, SpeedLimits, estimated_ms

ESTIMATE_ERROR = 1.3
COSTLY_ESTIMATE_ERROR = 1.15  # where finding out takes a calibration
START_S = 2.0  # for a process, about


class Field:
    """Measures entrants on the strategy's behalf. One that is `out` can never fit."""

    def __init__(self, entrants: Sequence[Entrant], budget: Sequence[Limit], lab: Lab) -> None:
        bounds = [limit for limit in budget if isinstance(limit, Bound)]
        self.entrants, self.lab = sorted(entrants, key=lambda entrant: entrant.order), lab
        self.speed = SpeedLimits(bounds)
        self.accuracy = Prefixes(lab, [b for b in bounds if b.measure.kind == "accuracy"])
        self.median_ms: dict[Entrant, float] = {}
        self.leader: Entrant | None = None
        self.is_out_of_time = False
        self.out: dict[Entrant, Reason] = {
            entrant: Reason("licence")
            for entrant in entrants
            for limit in budget
            if isinstance(limit, BarredLicence) and limit.bars(entrant.licence)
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
            is_new = not len(self.lab.timing(entrant).calls)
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
        calls = [self.lab.timing(other).calls for other in alike if self.lab.scored(other)]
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
        calls = self.speed.proof_calls + images / leader.setting.batch
        return left - calls * self.median_ms[leader] / 1000 - 4 * START_S

    def _measure(
        self, give_up: Mapping[Entrant, float], images: int, seconds: float
    ) -> list[Entrant]:
        lab = self.lab

        def is_wanted(entrant: Entrant) -> bool:
            calls = lab.timing(entrant).calls
            has_given_up = not lab.scored(entrant) and mostly_over(calls, give_up[entrant])
            return (lab.scored(entrant) < images or not len(calls)) and not has_given_up

        if (wanted := {e: ms for e, ms in give_up.items() if is_wanted(e)}) and seconds > 0:
            lab.measure(wanted, images, seconds)
        for entrant in give_up:
            self._judge(entrant, images)
        self.is_out_of_time |= any(map(is_wanted, self.still_in(wanted)))
        return [entrant for entrant in self.still_in(give_up) if lab.scored(entrant) >= images]

    def _judge(self, entrant: Entrant, images: int) -> None:
        if refusal := self.lab.refusal(entrant):
            for other in self.entrants:
                if _shares(refusal, entrant, other):
                    self.out.setdefault(other, Reason("refused", entrant))
            return
        timing, is_scored = self.lab.timing(entrant), self.lab.scored(entrant) >= images
        if not len(timing.calls):
            return
        own_size = None if entrant.setting.size else self.lab.input_size(entrant)
        if own_size and (named := self.networks.get((entrant.model, own_size))):
            self.out |= dict.fromkeys(self.networks[entrant.network], Reason("same", named[0]))
            return
        self.median_ms[entrant] = median = float(np.median(timing.calls))
        reason = self.speed.clearly_over(entrant, timing)
        if not is_scored and mostly_over(timing.calls, self.speed.give_up_ms(entrant)):
            reason = Reason("over", None, "p50", Interval(median), len(timing.calls))
        if reason:
            self.out[entrant] = reason
            for other in self.entrants:
                if _is_larger(other, entrant):
                    self.out.setdefault(other, Reason("larger", entrant))
        elif is_scored and (reason := self.accuracy.shortfall(entrant, images)):
            self.out[entrant] = reason

    def prove(self, entrant: Entrant) -> bool:
        """Score it on all the images and time it afresh. If it does not fit, it is out."""
        for images in self.accuracy.looks[::-2][::-1]:  # each look costs a process
            if not self.extend([entrant], images, hurries=False):
                return False
        calls = self.speed.proof_calls
        while True:
            timing = self.lab.time_afresh(entrant, calls)
            if self.lab.refusal(entrant):
                self.out[entrant] = Reason("refused", entrant)
                return False
            reason, calls = self.speed.unproven(entrant, timing)
            if not calls:
                break
        if reason:
            self.out[entrant] = reason
        return reason is None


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
