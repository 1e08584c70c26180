"""Infer a candidate's accuracy on the whole dataset from the images that it has seen so far.

Candidates are scored in *stages* of successive doubling: the first 32 images of one random order,
then the first 64, and so on up to all of them. A parameter called `images` is a stage's size.
Intervals come from the bootstrap. A Bonferroni correction over stages and rivals keeps the tests
valid although they are repeated at every stage. AP is a fraction from 0 to 1 throughout.
"""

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

FIRST_STAGE_IMAGES = 32  # set by judgement
# Set by judgement: a stage that is closer to the whole dataset is skipped.
MIN_LAST_STAGE_GROWTH = 1.4
# Set by judgement: the risk of dropping the best, over all stages and rivals.
FAMILY_WISE_RISK = 0.05
INDIFFERENCE_AP = 0.0025  # set by judgement: a smaller gain is not worth more images
Z_95 = float(special.ndtri(0.975))  # half of a normal 95% interval, in standard errors


def doubling_stage_sizes(image_count: int) -> list[int]:
    """Return stage sizes that double, and end with the whole dataset."""
    sizes = (FIRST_STAGE_IMAGES << step for step in range(32))
    return [*(size for size in sizes if MIN_LAST_STAGE_GROWTH * size < image_count), image_count]


class AccuracyStages:
    """Sequential tests of candidates against each other and against a budget's accuracy terms.

    If the budget ranks rows by precision at a given recall, or the reverse, then that figure takes
    the place of AP in the comparisons between candidates.
    """

    def __init__(self, measurer: Measurer, budget: Budget) -> None:
        self._measurer = measurer
        self._budget = budget
        self.stage_sizes = doubling_stage_sizes(measurer.image_count)
        self._resampled = lru_cache(128)(self._resample)
        self._term_results = lru_cache(None)(self._judge_stage)

    def last_stage(self, *candidates: Candidate) -> int:
        """Return the size of the last stage that all the candidates have finished, or 0."""
        scored = min(map(self._measurer.scored, candidates))
        return max((size for size in self.stage_sizes if size <= scored), default=0)

    def ap(self, candidate: Candidate, images: int) -> float:
        """Return a candidate's AP at a stage, or 0 if it is undefined."""
        return float(np.nan_to_num(self._resampled(candidate, images).interval().value))

    def change(self, leader: Candidate, candidate: Candidate, images: int) -> Interval:
        """Return the candidate's AP minus the leader's, with a paired 95% interval."""
        return (self._resampled(candidate, images) - self._resampled(leader, images)).interval()

    def is_behind(self, change: Interval, images: int, rivals: int) -> bool:
        """Return whether `change` rules out a worthwhile gain over the leader on all the images."""
        return self._upper_bound(change, images, rivals) < INDIFFERENCE_AP

    def shortfall(self, candidate: Candidate, images: int) -> Reason | None:
        """Return an accuracy term that the candidate would clearly miss on all the images."""
        results = self._term_results(candidate, images)
        for term, _, figure, *_ in results:
            is_undefined = images == self._measurer.image_count and not figure.is_known
            if is_undefined or self._upper_bound(figure, images, len(results)) < term.limit:
                return Reason("short", None, term.name, figure, images)
        return None

    def margin(self, candidate: Candidate, images: int) -> float:
        """Return by how much a candidate clears its tightest accuracy term. A miss is negative."""
        margins = (
            -result.term.excess(result.figure.value)
            for result in self._term_results(candidate, images)
            if result.figure.is_known
        )
        return min(margins, default=math.inf)

    def final_results(
        self, candidate: Candidate, budget: Budget, bias: float = 0.0
    ) -> list[TermResult]:
        """Judge a budget's accuracy terms on all the images, as the final decision will."""
        evaluate = partial(self._measurer.evaluation, candidate, self._measurer.image_count)
        return _judge_accuracy(budget, evaluate, bias)

    def selection_bias(self, winner: Candidate, contenders: Sequence[Candidate]) -> float:
        """Estimate the winner's selection bias in AP (the winner's curse).

        The choice is repeated in each bootstrap resample. The bias is the mean sampling error,
        relative to the winner's, of whichever candidate is chosen there. The errors of a contender
        that stopped early are scaled down to what all the images would give.
        """
        gains = [0.0]  # The first entry is the winner, compared with itself.
        errors = []
        for candidate in contenders:
            images = self.last_stage(winner, candidate)
            paired = self._resampled(candidate, images) - self._resampled(winner, images)
            change = paired.interval()
            if change.high > change.value:
                draws = paired.draws[paired.groups > 0].mean(0)
                standard_error = (change.high - change.value) / Z_95
                standard_error *= math.sqrt(images / self._measurer.image_count)
                gains.append(change.value)
                errors.append((draws - draws.mean()) * (standard_error / max(draws.std(), 1e-12)))
        if not errors:
            return 0.0
        all_errors = np.array([np.zeros_like(errors[0]), *errors])  # (candidates, resamples)
        chosen = (np.array(gains)[:, None] + all_errors).argmax(0)
        return max(0.0, float(np.take_along_axis(all_errors, chosen[None], 0).mean()))

    def _upper_bound(self, figure: Interval, images: int, tests: int) -> float:
        """Return an upper confidence bound for the whole dataset, from a stage's 95% interval.

        The risk is divided among the early stages and the `tests` of each (Bonferroni). The stage
        is part of the dataset, so a finite-population correction narrows the bound as it grows.
        """
        if images == self._measurer.image_count:
            return figure.value
        half_width = max(figure.high - figure.value, figure.value - figure.low)
        risk = FAMILY_WISE_RISK / (len(self.stage_sizes) - 1) / tests
        bonferroni = special.ndtri(1 - risk) / Z_95
        finite_population = math.sqrt(1 - images / self._measurer.image_count)
        return float(figure.value + half_width * bonferroni * finite_population)

    def _evaluation(self, candidate: Candidate, images: int) -> Evaluation:
        """Evaluate a stage. If its groups are too few for an interval, resample single images.

        That is sound here, because the images still to come are from the same groups (such as
        videos), and the search predicts only the figure on this dataset.
        """
        result = self._measurer.evaluation(candidate, images)
        if result.grouping.size == len(result.dataset) or result.resampled(resamples=1).all_groups:
            return result
        ungrouped = replace(result.dataset, grouping=Grouping.independent(len(result.dataset)))
        return replace(result, predictions=replace(result.predictions, dataset=ungrouped))

    def _resample(self, candidate: Candidate, images: int) -> Resampled:
        """Bootstrap the figure that ranks accuracy: AP, or the tradeoff that the budget names."""
        evaluation = self._evaluation(candidate, images)
        if self._budget.ranks_by_tradeoff:
            return ThresholdFitter(evaluation).tradeoff(self._budget.of_kind("threshold"))
        return evaluation.resampled()

    def _judge_stage(self, candidate: Candidate, images: int) -> list[TermResult]:
        return _judge_accuracy(self._budget, partial(self._evaluation, candidate, images))


def _judge_accuracy(
    budget: Budget, evaluate: Callable[[], Evaluation], bias: float = 0.0
) -> list[TermResult]:
    """Judge a budget's accuracy terms. `evaluate` is slow, and is called only if there are any."""
    if not budget.of_kind("AP", "threshold"):
        return []
    evaluation = evaluate()
    results = [judge_ap(term, evaluation, bias) for term in budget.of_kind("AP")]
    if terms := budget.of_kind("threshold"):
        results += ThresholdFitter(evaluation).operating_point(Goal(terms)).results
    return results
