"""One row under one budget: its operating point, and how it stands against each term."""

import math
from dataclasses import replace
from functools import cached_property

from detbench.core.interval import Interval
from detbench.data.classes import match_classes, merged_names
from detbench.decide.budget import Budget, Term, TermResult
from detbench.decide.judging import judge_ap, judge_licence, judge_timing, terms_known_to
from detbench.decide.operating_point import Goal, OperatingPoint, ThresholdFitter, Thresholds
from detbench.metrics.bootstrap import Resampled
from detbench.metrics.evaluation import Evaluation
from detbench.runs.row import Row
from detbench.runs.store.requirements import SweepGoal
from detbench.suppression.recipe import Recipe

LEAST_AP = 0.0005  # a row below this shows as AP 0.0
DEFAULT_GOAL = Goal()


class Assessment:
    """Works out each figure when it is first asked for, since most rows need only the cheap ones.

    `default_goal` chooses the threshold if neither the budget nor the row's run has a goal for it.
    """

    def __init__(self, row: Row, budget: Budget, default_goal: Goal = DEFAULT_GOAL) -> None:
        self.row = row
        self.budget = budget
        self._default_goal = default_goal
        self._results: dict[Term, TermResult] = {}

    @cached_property
    def goal(self) -> Goal:
        """What the threshold is for: the budget's terms, a sweep's goal, or the model's own."""
        swept = _sweep_goal(self.row)
        if terms := self.budget.of_kind("threshold"):
            return Goal(terms, per_class=bool(swept and swept.per_class))
        if swept:
            return Goal(Budget.parse(swept.terms), swept.per_class)
        return _own_goal(self.row) or self._default_goal

    @cached_property
    def swept_recipe(self) -> Recipe | None:
        """The NMS settings that a sweep found to be clearly better than this row's own, if any.

        It becomes `None` once the run has a row that was measured with those settings.
        """
        sweep = self.row.stored.sweep()
        if sweep is None or sweep.recipe is None:
            return None
        run = self.row.stored.run
        for plan in run.manifest.rows:
            has_it = plan.setting.nms == sweep.nms or plan.setting.recipe == sweep.recipe
            if has_it and plan.model == self.row.plan.model and run.row(plan).has_figures():
                return None
        return sweep.recipe

    def shipped_boxes(self) -> Evaluation:
        """Score the boxes that would ship, before their threshold."""
        return self.row.evaluate(self.row.judged_images, is_swept=self.swept_recipe is not None)

    @cached_property
    def point(self) -> OperatingPoint:
        """The thresholds to ship, and the precision and recall that they give."""
        point = ThresholdFitter(self.shipped_boxes()).operating_point(self.goal)
        return replace(point, recipe=self.swept_recipe)

    @cached_property
    def merit(self) -> Resampled:
        """The figure that the budget ranks accuracy by, in each resample."""
        if self.budget.ranks_by_tradeoff:
            fitter = ThresholdFitter(self.shipped_boxes())
            return fitter.tradeoff(self.budget.of_kind("threshold"))
        return self.row.resampled

    @property
    def merit_value(self) -> float:
        """The estimate of `merit`, which for AP needs no resampling."""
        if self.budget.ranks_by_tradeoff:
            return self.merit.interval().value
        return self.row.judged.ap.value

    @property
    def finds_nothing(self) -> bool:
        """Whether its AP is 0.0, so that it fits no budget."""
        return self.row.judged.ap.value < LEAST_AP

    @property
    def results(self) -> list[TermResult]:
        """How it stands against each term of the budget, and then of its threshold's goal."""
        results = [self._result(term) for term in self.budget]
        return results + [result for result in self.point.results if result.term not in self.budget]

    @property
    def misses(self) -> list[TermResult]:
        """The terms of the budget that it misses."""
        return [found for found in map(self._estimate, self.budget) if found.status == "missed"]

    @property
    def fits(self) -> bool:
        """Whether it meets the whole budget, by the best estimates."""
        statuses = (self._estimate(term).status for term in self._cheapest_first())
        return not self.finds_nothing and "missed" not in statuses

    @property
    def is_proven(self) -> bool:
        """Whether every term of the budget is proven."""
        return all(self._result(term).status == "proven" for term in self._cheapest_first())

    def _cheapest_first(self) -> list[Term]:
        on_boxes = self.budget.of_kind("AP", "threshold")
        return sorted(self.budget, key=on_boxes.__contains__)

    def _estimate(self, term: Term) -> TermResult:
        """Judge a term, but leave an AP that the row has stored unproven rather than resample."""
        if term.metric.kind != "AP" or term.field:
            return self._result(term)
        ap = self.row.judged.metrics.get(term.metric.name, math.nan)
        return TermResult.of(term, Interval(ap), math.nan)

    def _result(self, term: Term) -> TermResult:
        if term not in self._results:
            self._results[term] = self._judge(term)
        return self._results[term]

    def _judge(self, term: Term) -> TermResult:
        row = self.row
        match term.metric.kind:
            case "licence":
                return judge_licence(term, row.plan.licence)
            case "AP":
                return judge_ap(term, row.evaluate(row.judged_images), row.accuracy.selection_bias)
            case "threshold":
                return next(result for result in self.point.results if result.term == term)
        return judge_timing(term, row.timing)


def thresholds_by_detector_class(row: Row, point: Thresholds, merged: bool) -> dict[str, float]:
    """Translate the thresholds of single classes from the dataset's names to the detector's.

    With `merged`, the names are those that the run's `--map` gives to the detector's classes.
    """
    if not point.by_class:
        return {}
    own_names = row.stored.detector_classes()
    names = merged_names(own_names, row.manifest.config.map) if merged else own_names
    scored = dict(enumerate(row.dataset.class_names))
    return {
        name: point.by_class[scored[label]]
        for name, label in zip(names, match_classes(own_names, row.dataset).tolist(), strict=True)
        if scored.get(label) in point.by_class
    }


def _sweep_goal(row: Row) -> SweepGoal | None:
    """Return the goal of the latest sweep of this row, else of its model, else of its whole run."""
    run = row.stored.run
    goals = run.requirements.sweep_goals[::-1]
    exported_as = run.requirements.exported_as
    models = {
        plan.number: (plan.setting.detector, plan.setting.weights) for plan in run.manifest.rows
    }
    of_rows = [goal for goal in goals if goal.row in models]
    nearest_first = (
        *(goal for goal in of_rows if row.number in (goal.row, exported_as.get(goal.row or 0))),
        *(goal for goal in of_rows if models[goal.row or 0] == models[row.number]),
        *(goal for goal in goals if goal.row is None),
    )
    return next(iter(nearest_first), None)


def _own_goal(row: Row) -> Goal | None:
    """Return the thresholds that came with the row's bundle, or with a sweep's recipe."""
    recipe = row.setting.recipe
    is_in_recipe = False
    if recipe and isinstance(recipe.goal, list):
        is_in_recipe = True
        terms, score, by_class = recipe.goal, recipe.score_floor, recipe.class_floors
    elif threshold := row.plan.bundle_threshold:
        terms, score, by_class = threshold.terms, threshold.score, threshold.by_class
    else:
        return None
    names = row.dataset.class_names
    labels = match_classes(list(by_class), row.dataset).tolist()
    pairs = zip(labels, by_class.values(), strict=True)
    fixed = Thresholds(score, {names[label]: value for label, value in pairs if label >= 0})
    return Goal(
        terms_known_to(row.dataset, Budget.parse(terms)), fixed=fixed, is_in_recipe=is_in_recipe
    )
