"""Choose the score threshold to ship, so that its recall and precision hold on new images.

A row is one detector under one setting, and its recipe is its NMS settings and score thresholds. A
sweep (`detbench sweep`) tries other recipes on the stored boxes. A term is one limit of a budget,
such as `recall>=0.9`, and is *proven* when its confidence bound meets that limit too.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from detbench.core.arrays import Floats
from detbench.core.dataset import Dataset
from detbench.core.interval import Interval
from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.judging import images_of, label_of
from detbench.metrics.bootstrap import FEWEST_GROUPS, Resampled
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.proportions import GroupSums, lower_bound, proportion_interval
from detbench.metrics.thresholds import RankedBoxes
from detbench.models.bundle_record import Threshold
from detbench.suppression.recipe import Recipe

CONFIDENCE = 0.95  # one-sided
# Set by judgement: with `--per-class`, a class with fewer keeps the overall threshold.
FEWEST_OBJECTS = 10
TRADEOFF_RESAMPLES = 128  # set by judgement: enough for a standard error


@dataclass(frozen=True)
class Thresholds:
    """The lowest score that is kept: one for each class in `by_class`, and `score` for the rest."""

    score: float
    """Infinite if no box is right, so that no threshold is of any use."""
    by_class: Mapping[str, float] = field(default_factory=dict)
    """By the dataset's class names."""

    def per_label(self, class_names: Sequence[str]) -> Floats:
        """Return the threshold of each of these classes."""
        return np.array([self.by_class.get(name, self.score) for name in class_names])


class Goal(NamedTuple):
    """What a threshold is chosen for: recall and precision terms or, with none, the best F1."""

    terms: Budget = Budget()
    per_class: bool = False
    """Whether each class gets a threshold of its own for the terms."""
    fixed: Thresholds | None = None
    """Set for a bundle or a saved recipe, whose thresholds have been chosen already."""
    is_in_recipe: bool = False
    """Whether the row's recipe applies `fixed`, so that its AP is after the thresholds."""

    def __str__(self) -> str:
        wanted = [f"{term.name} of at least {term.limit:g}" for term in self.terms]
        return " and ".join(wanted) or "best F1"


@dataclass(frozen=True, kw_only=True)
class OperatingPoint(Thresholds):
    """The thresholds to ship, and what they give at IoU 0.5.

    Example:
        >>> point = detbench.pick("results/latest", budget="recall>=0.9").threshold
        >>> point.score, point.by_class, point.precision.value, point.recall.low
    """

    goal: Goal
    precision: Interval
    recall: Interval
    results: Sequence[TermResult]
    """One for each of the goal's terms."""
    tradeoffs: Mapping[Term, Interval]
    """For a recall term, the precision on the same class or slice; and the reverse."""
    recipe: Recipe | None = None
    """Set by `Assessment` if the thresholds are for a sweep's NMS, and not for the row's own."""

    @property
    def is_usable(self) -> bool:
        """Whether there is a threshold to ship, and it misses none of its terms."""
        has_missed = any(result.status == "missed" for result in self.results)
        return math.isfinite(self.score) and not has_missed

    def as_record(self) -> Threshold | None:
        """Return it in the form that a bundle stores, or `None` if no box is right."""
        if not math.isfinite(self.score):
            return None
        return Threshold(
            score=self.score,
            goal=str(self.goal),
            terms=self.goal.terms.texts,
            by_class=dict(self.by_class),
            is_in_recipe=self.goal.is_in_recipe,
            precision=self.precision.value if self.precision.is_known else None,
            recall=self.recall.value,
            precision_interval=self.precision[1:] if self.precision.has_bounds else None,
            recall_interval=self.recall[1:] if self.recall.has_bounds else None,
        )


class ThresholdFitter:
    """Chooses and judges thresholds on the boxes of one evaluation."""

    def __init__(self, evaluation: Evaluation) -> None:
        self._dataset: Dataset = evaluation.dataset
        self.boxes = RankedBoxes.of(evaluation)

    def operating_point(self, goal: Goal) -> OperatingPoint:
        """Return the thresholds that serve a goal best. If none meets it, return the nearest."""
        if goal.fixed:
            return self._judge(goal.fixed, goal)
        if goal.per_class:
            return self._judge(self._fit_every_class(goal.terms), goal)
        choices = [Thresholds(self._best_score(self.boxes, goal.terms))]
        if any(term.is_of_class for term in goal.terms):
            # One shared threshold stays a choice, since a class's own may spoil an overall term.
            choices.insert(0, self._fit_named_classes(goal.terms))
        points = [self._judge(thresholds, goal) for thresholds in choices]
        return min(points, key=_failures)

    def kept(self, thresholds: Thresholds) -> RankedBoxes:
        """Return the boxes that pass these thresholds."""
        per_label = thresholds.per_label(self._dataset.class_names)
        return self.boxes.take(self.boxes.scores >= per_label[self.boxes.box_labels])

    def scope_of(self, term: Term, boxes: RankedBoxes) -> RankedBoxes:
        """Narrow boxes to the class or the slice that a term is about."""
        if term.is_of_class:
            return boxes.of_class(label_of(term, self._dataset))
        return boxes.on_images(images_of(term, self._dataset)) if term.field else boxes

    def tradeoff(self, terms: Budget, resamples: int = TRADEOFF_RESAMPLES) -> Resampled:
        """Return the best precision at each recall term, or the reverse, for ranking rows.

        The threshold is chosen again in each resample. Evaluations on the same images get the same
        resamples, so their results can be subtracted.
        """
        group_count = int(self.boxes.image_groups.max()) + 1
        # The weights have shape (groups of images, 1 + resamples).
        weights = np.random.default_rng(0).standard_exponential((group_count, 1 + resamples))
        weights[:, 0] = 1  # the sample itself
        scopes = [self.scope_of(term, self.boxes) for term in terms]
        values = np.array(
            [
                scope.best_tradeoff(term.metric.name, term.limit, weights)
                for term, scope in zip(terms, scopes, strict=True)
            ]
        )
        # Recall's totals are the labelled objects, so every row gets the same numbers of groups.
        sums = [GroupSums.of(*scope.counts("recall")) for scope in scopes]
        groups = np.concatenate([of_term.effective_groups for of_term in sums])
        has_enough = groups.min().round() >= FEWEST_GROUPS
        all_groups = groups.min() if has_enough else 0  # 0 means too few for an interval.
        # Each term takes the place of a class in `Resampled`.
        return Resampled(values[:, 0], values[:, 1:], groups, all_groups)

    def _fit_named_classes(self, terms: Budget) -> Thresholds:
        """Fit a threshold for each class that a term names, and then one for all the others."""
        names = self._dataset.class_names
        labels = {term: label_of(term, self._dataset) for term in terms if term.is_of_class}
        by_class = {}
        for label in dict.fromkeys(labels.values()):
            own_terms = Budget(term for term in labels if labels[term] == label)
            by_class[names[label]] = self._best_score(self._only(label), own_terms)
        by_class = {name: score for name, score in by_class.items() if math.isfinite(score)}

        # The boxes that those classes keep go first, so that every overall threshold keeps them.
        boxes = self.kept(Thresholds(-math.inf, by_class))
        is_settled = np.isin(boxes.box_labels, [names.index(name) for name in by_class])
        boxes = replace(boxes, scores=np.where(is_settled, math.inf, boxes.scores))
        boxes = boxes.take(np.argsort(~is_settled, kind="stable"))
        score = self._best_score(boxes, Budget(term for term in terms if not term.is_of_class))
        if not math.isfinite(score):
            score = self._best_score(self.boxes, Budget())
        return Thresholds(score, by_class)

    def _fit_every_class(self, terms: Budget) -> Thresholds:
        """Fit each class that has enough objects for the overall terms, if it can meet them."""
        named = self._fit_named_classes(terms)
        overall_terms = Budget(term for term in terms if not term.field)
        by_class = {}
        for label in np.flatnonzero(self._dataset.objects_per_class() >= FEWEST_OBJECTS).tolist():
            boxes = self._only(label)
            score = self._best_score(boxes, overall_terms)
            kept = boxes.take(boxes.scores >= score)
            results = [_judge_term(term, kept) for term in overall_terms]
            if math.isfinite(score) and all(result.status != "missed" for result in results):
                by_class[self._dataset.class_names[label]] = score
        return Thresholds(named.score, {**by_class, **named.by_class})

    def _only(self, label: int) -> RankedBoxes:
        """Keep one class's boxes and objects. `of_class` alone would only mask the other boxes."""
        return self.boxes.take(self.boxes.box_labels == label).of_class(label)

    def _best_score(self, boxes: RankedBoxes, terms: Budget) -> float:
        """Return the one threshold that is best for these terms, or infinity if no box is right.

        First it comes as near to the terms as any threshold does. Then it proves as many of them
        as it can. Then it has the best precision for recall terms, the best recall for precision
        terms, and otherwise the best F1.
        """
        # A cut is the position of the last box kept. Only cuts that add a right box are listed.
        cuts = boxes.cuts()
        # `_fit_named_classes` gives an infinite score to the boxes that are always kept.
        cuts = cuts[np.isfinite(boxes.scores[cuts])]
        if not len(cuts):
            return math.inf
        sums = {term: self.scope_of(term, boxes).sums_at(term.metric.name, cuts) for term in terms}
        shortfall = np.zeros(len(cuts))
        for term in sums:
            shortfall += np.maximum(term.limit - sums[term].proportion, 0)
        fitting = np.flatnonzero(shortfall == 0)
        proven = np.zeros(len(cuts))
        for term in sums:
            proven[fitting] += lower_bound(sums[term].take(fitting), CONFIDENCE) >= term.limit
        # The merit is measured on all of `boxes`, even if a term is about one class or slice.
        merit = boxes.curves(cuts)[terms.merit if terms.ranks_by_tradeoff else "F1"]
        best = np.lexsort([-merit, -proven, shortfall])[0]
        return float(boxes.scores[cuts[best]])

    def _judge(self, thresholds: Thresholds, goal: Goal) -> OperatingPoint:
        """Measure what some thresholds give, and how that stands against a goal's terms."""
        kept = self.kept(thresholds)
        scopes = {term: self.scope_of(term, kept) for term in goal.terms}
        other_metric = {"recall": "precision", "precision": "recall"}
        return OperatingPoint(
            score=thresholds.score,
            by_class=thresholds.by_class,
            goal=goal,
            precision=interval_of("precision", kept),
            recall=interval_of("recall", kept),
            results=[_judge_term(term, scope) for term, scope in scopes.items()],
            tradeoffs={
                term: interval_of(other_metric[term.metric.name], scope)
                for term, scope in scopes.items()
            },
        )


def interval_of(metric: str, kept: RankedBoxes) -> Interval:
    """Return the precision or the recall of some kept boxes, with its 95% interval."""
    return proportion_interval(GroupSums.of(*kept.counts(metric)))


def _judge_term(term: Term, kept: RankedBoxes) -> TermResult:
    sums = GroupSums.of(*kept.counts(term.metric.name))
    return TermResult.of(term, proportion_interval(sums), lower_bound(sums, CONFIDENCE).item())


def _failures(point: OperatingPoint) -> tuple[int, int]:
    """Count the terms that an operating point misses, and those that it leaves unproven."""
    statuses = [result.status for result in point.results]
    return statuses.count("missed"), statuses.count("unproven")
