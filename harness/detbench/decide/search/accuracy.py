"""What a prefix of the images says of an candidate's accuracy on all of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
from scipy import special

from detbench.core.dataset import Grouping
from detbench.core.interval import Interval
from detbench.decide.budget import Budget, TermResult
from detbench.decide.judging import judge_ap
from detbench.decide.operating_point import Goal, ThresholdFitter
from detbench.decide.search.measurer import Candidate, Measurer, Reason
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation

FIRST_LOOK = 32  # images
RISK = 0.05  # of dropping the best, over all looks and rivals
INDIFFERENCE = 0.0025  # of AP: a gain that is not worth more images
ONE_SIDED_95 = float(special.ndtri(0.975))


def doubling_stage_sizes(images: int) -> list[int]:
    """AccuracyStages that double, and then all the images."""
    doubling = (FIRST_LOOK << step for step in range(32))
    return [*(look for look in doubling if 1.4 * look < images), images]


class AccuracyStages:
    """Paired comparisons and floors that stay valid however often they are looked at."""

    def __init__(self, measurer: Measurer, budget: Budget) -> None:
        self._measurer = measurer
        self._budget = budget
        self.looks = doubling_stage_sizes(measurer.images)
        self.resampled = lru_cache(128)(self._resampled)
        self._results = lru_cache(None)(self._judge_own_budget)

    def deepest(self, *candidates: Candidate) -> int:
        """The last look that all of these have reached, or 0."""
        scored = min(map(self._measurer.scored, candidates))
        return max((look for look in self.looks if look <= scored), default=0)

    def ap(self, candidate: Candidate, images: int) -> float:
        return float(np.nan_to_num(self.resampled(candidate, images).interval().value))

    def change(self, leader: Candidate, candidate: Candidate, images: int) -> Interval:
        """In AP, with its 95% interval for new images."""
        return (self.resampled(candidate, images) - self.resampled(leader, images)).interval()

    def is_behind(self, change: Interval, images: int, rivals: int) -> bool:
        return self._at_most(change, images, rivals) < INDIFFERENCE

    def shortfall(self, candidate: Candidate, images: int) -> Reason | None:
        """Name a term on accuracy that it would clearly miss on all the images."""
        results = self._results(candidate, images)
        for term, _, figure, *_ in results:
            is_undefined = images == self._measurer.images and not figure.is_known
            if is_undefined or self._at_most(figure, images, len(results)) < term.limit:
                return Reason("short", None, term.name, figure, images)
        return None

    def margin(self, candidate: Candidate, images: int) -> float:
        """Return by how much it seems to clear the nearest term on accuracy."""
        results = [result for result in self._results(candidate, images) if result.figure.is_known]
        return min(
            (-result.term.excess(result.figure.value) for result in results), default=math.inf
        )

    def final_results(
        self, candidate: Candidate, budget: Budget, bias: float = 0.0
    ) -> list[TermResult]:
        """Judge a budget's terms on accuracy on all the images, just as the decision will."""
        return _judge(
            budget, partial(self._measurer.evaluation, candidate, self._measurer.images), bias
        )

    def selection_bias(self, winner: Candidate, contenders: Sequence[Candidate]) -> float:
        """The mean luck of the best of these, as it is chosen anew in each resample."""
        gains, lucks = [0.0], []
        for candidate in contenders:
            images = self.deepest(winner, candidate)
            paired = self.resampled(candidate, images) - self.resampled(winner, images)
            if (change := paired.interval()).high > change.value:
                draws = paired.draws[paired.groups > 0].mean(0)
                error = (change.high - change.value) / ONE_SIDED_95
                scale = error * math.sqrt(images / self._measurer.images) / max(draws.std(), 1e-12)
                gains.append(change.value)
                lucks.append((draws - draws.mean()) * scale)
        if not lucks:
            return 0.0
        luck = np.array([0 * lucks[0], *lucks])
        chosen = (np.array(gains)[:, None] + luck).argmax(0)
        return max(0.0, float(np.take_along_axis(luck, chosen[None], 0).mean()))

    def _at_most(self, figure: Interval, images: int, tests: int) -> float:
        """A bound on the figure over all the images, which the prefix is ever more of."""
        if images == self._measurer.images:
            return figure.value
        half = max(figure.high - figure.value, figure.value - figure.low)
        reach = special.ndtri(1 - RISK / (len(self.looks) - 1) / tests) / ONE_SIDED_95
        return float(figure.value + half * reach * math.sqrt(1 - images / self._measurer.images))

    def _evaluation(self, candidate: Candidate, images: int) -> Evaluation:
        """With too few groups for an interval, images stand alone: the rest are of those groups."""
        found = self._measurer.evaluation(candidate, images)
        if found.grouping.size == len(found.dataset) or found.resampled(resamples=1).all_groups:
            return found
        alone = replace(found.dataset, grouping=Grouping.independent(len(found.dataset)))
        return replace(found, predictions=replace(found.predictions, dataset=alone))

    def _resampled(self, candidate: Candidate, images: int) -> Resampled:
        """Resample the figure that ranks accuracy: AP, or the tradeoff that the budget asks for."""
        evaluation = self._evaluation(candidate, images)
        if self._budget.ranks_by_tradeoff:
            return ThresholdFitter(evaluation).tradeoff(self._budget.of_kind("threshold"))
        return evaluation.resampled()

    def _judge_own_budget(self, candidate: Candidate, images: int) -> list[TermResult]:
        return _judge(self._budget, partial(self._evaluation, candidate, images))


def _judge(budget: Budget, score: Callable[[], Evaluation], bias: float = 0.0) -> list[TermResult]:
    """Judge a budget's terms on accuracy. The boxes are scored only if it has any."""
    if not budget.of_kind("AP", "threshold"):
        return []
    evaluation = score()
    results = [judge_ap(term, evaluation, bias) for term in budget.of_kind("AP")]
    if terms := budget.of_kind("threshold"):
        results += ThresholdFitter(evaluation).operating_point(Goal(terms)).results
    return results
