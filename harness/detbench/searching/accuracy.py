"""What a prefix of the images says of an entrant's accuracy on all of them."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
from scipy import special

from detbench.core.dataset import Grouping
from detbench.core.interval import Interval
from detbench.decide.budget import Bound
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation
from detbench.searching.lab import Entrant, Lab, Reason

FIRST_LOOK = 32  # images
RISK = 0.05  # of dropping the best, over all looks and rivals
INDIFFERENCE = 0.0025  # of AP: a gain that is not worth more images
ONE_SIDED_95 = float(special.ndtri(0.975))


def looks_at(images: int) -> list[int]:
    """Prefixes that double, and then all the images."""
    doubling = (FIRST_LOOK << step for step in range(32))
    return [*(look for look in doubling if 1.4 * look < images), images]


class Prefixes:
    """Paired comparisons and floors that stay valid however often they are looked at."""

    def __init__(self, lab: Lab, floors: Sequence[Bound]) -> None:
        self._lab, self._floors, self.looks = lab, floors, looks_at(lab.images)
        self.resampled = lru_cache(128)(self._resampled)
        self.figures = lru_cache(None)(self._figures)

    def deepest(self, *entrants: Entrant) -> int:
        """The last look that all of these have reached, or 0."""
        scored = min(map(self._lab.scored, entrants))
        return max((look for look in self.looks if look <= scored), default=0)

    def ap(self, entrant: Entrant, images: int) -> float:
        return float(np.nan_to_num(self.resampled(entrant, images).interval().value))

    def change(self, leader: Entrant, entrant: Entrant, images: int) -> Interval:
        """In AP, with its 95% interval for new images."""
        return (self.resampled(entrant, images) - self.resampled(leader, images)).interval()

    def is_behind(self, change: Interval, images: int, rivals: int) -> bool:
        return self._at_most(change, images, rivals) < INDIFFERENCE

    def shortfall(self, entrant: Entrant, images: int) -> Reason | None:
        """A floor that it would clearly miss on all the images."""
        for bound, figure in zip(self._floors, self.figures(entrant, images), strict=True):
            is_undefined = images == self._lab.images and not figure.is_known
            if is_undefined or self._at_most(figure, images, len(self._floors)) < bound.limit:
                return Reason("short", None, bound.measure.name, figure, images)
        return None

    def margin(self, entrant: Entrant, images: int) -> float:
        """By how much it seems to clear the nearest floor."""
        pairs = zip(self._floors, self.figures(entrant, images), strict=True)
        return min((f.value - bound.limit for bound, f in pairs if f.is_known), default=math.inf)

    def optimism(self, winner: Entrant, contenders: Sequence[Entrant]) -> float:
        """The mean luck of the best of these, as it is chosen anew in each resample."""
        gains, lucks = [0.0], []
        for entrant in contenders:
            images = self.deepest(winner, entrant)
            paired = self.resampled(entrant, images) - self.resampled(winner, images)
            if (change := paired.interval()).high > change.value:
                draws = paired.draws[paired.groups > 0].mean(0)
                error = (change.high - change.value) / ONE_SIDED_95
                scale = error * math.sqrt(images / self._lab.images) / max(draws.std(), 1e-12)
                gains.append(change.value)
                lucks.append((draws - draws.mean()) * scale)
        if not lucks:
            return 0.0
        luck = np.array([0 * lucks[0], *lucks])
        chosen = (np.array(gains)[:, None] + luck).argmax(0)
        return max(0.0, float(np.take_along_axis(luck, chosen[None], 0).mean()))

    def _at_most(self, figure: Interval, images: int, tests: int) -> float:
        """A bound on the figure over all the images, which the prefix is ever more of."""
        if images == self._lab.images:
            return figure.value
        half = max(figure.high - figure.value, figure.value - figure.low)
        reach = special.ndtri(1 - RISK / (len(self.looks) - 1) / tests) / ONE_SIDED_95
        return float(figure.value + half * reach * math.sqrt(1 - images / self._lab.images))

    def _evaluation(self, entrant: Entrant, images: int) -> Evaluation:
        """With too few groups for an interval, images stand alone: the rest are of those groups."""
        found = self._lab.evaluation(entrant, images)
        if found.grouping.size == len(found.dataset) or found.resampled(resamples=1).all_groups:
            return found
        alone = replace(found.dataset, grouping=Grouping.independent(len(found.dataset)))
        return replace(found, predictions=replace(found.predictions, dataset=alone))

    def _resampled(self, entrant: Entrant, images: int) -> Resampled:
        return self._evaluation(entrant, images).resampled()

    def _figures(self, entrant: Entrant, images: int) -> list[Interval]:
        found = self._evaluation(entrant, images) if self._floors else None
        return [bound.measure.on(found) for bound in self._floors if found and bound.measure.on]
