"""Two kinds of harm that a change in AP can hide: at the shipped threshold, and on rare images.

A *promise* is a recall or precision term that the earlier row's threshold was chosen for.
"""

import math
from typing import NamedTuple

import numpy as np

from detbench.core.interval import Interval
from detbench.decide.assessment import Assessment
from detbench.decide.budget import Term
from detbench.decide.decision import stored_budget
from detbench.decide.operating_point import Goal, OperatingPoint, ThresholdFitter
from detbench.metrics.evaluation import Evaluation
from detbench.metrics.proportions import GroupSums, paired_change
from detbench.metrics.thresholds import RankedBoxes
from detbench.models.setting import MODEL_AXES
from detbench.runs.row import Row

RISK = 0.05  # of a failure on rare images that is larger than the allowance for it


class PromiseChange(NamedTuple):
    """A figure that the earlier row promised, with each row at its own threshold."""

    name: str
    """Such as `recall[class=person]`, or `F1` if nothing was promised."""
    before: float
    after: float
    change: Interval
    groups: float
    """The effective number of groups that the interval rests on."""
    is_kept: bool = False
    """Whether the later row still meets the promised limit."""


class ThresholdChange(NamedTuple):
    """What two rows ship, and how the promises of the earlier one fare."""

    before: OperatingPoint
    after: OperatingPoint
    promises: list[PromiseChange]


def threshold_change(
    before: Row, after: Row, earlier: Evaluation, later: Evaluation
) -> ThresholdChange:
    """Compare two rows at their own thresholds, given their evaluations on the same images.

    A later row that has no goal of its own gets a threshold for the earlier row's goal.
    """
    old_fitter, old = _shipped(before, earlier, Goal())
    new_fitter, new = _shipped(after, later, Goal(old.goal.terms, old.goal.per_class))
    old_kept = old_fitter.kept(old)
    new_kept = new_fitter.kept(new)
    promises = [
        _promise(term, old_fitter.scope_of(term, old_kept), new_fitter.scope_of(term, new_kept))
        for term in old.goal.terms
    ]
    return ThresholdChange(old, new, promises or [_promise(None, old_kept, new_kept)])


def allowing_for_rare_failures(change: Interval, before: Row, after: Row) -> Interval:
    """Lower the bound of a change in AP, unless both rows are the same model.

    A resample cannot show a failure that is on none of the images. By the rule of three, n images
    may all miss one that strikes up to 3 / n of them, and it could cost that share of the AP.
    """
    if not change.has_bounds or _are_one_model(before, after):
        return change
    unseen_share = -math.log(RISK) / len(after.judged_images)
    lowest = change.value - unseen_share * after.judged.ap.value
    return change._replace(low=min(change.low, lowest))


def _shipped(row: Row, own: Evaluation, goal: Goal) -> tuple[ThresholdFitter, OperatingPoint]:
    assessment = Assessment(row, stored_budget([row]), goal)
    fitter = ThresholdFitter(assessment.shipped_boxes() if assessment.swept_recipe else own)
    return fitter, fitter.operating_point(assessment.goal)


def _promise(term: Term | None, before: RankedBoxes, after: RankedBoxes) -> PromiseChange:
    metric = term.metric.name if term else "F1"
    old = GroupSums.of(*before.counts(metric))
    new = GroupSums.of(*after.counts(metric))
    return PromiseChange(
        name=term.name if term else metric,
        before=old.proportion.item(),
        after=new.proportion.item(),
        change=paired_change(before.counts(metric), after.counts(metric)),
        groups=old.effective_groups.item(),
        is_kept=term is not None and new.proportion.item() >= term.limit,
    )


def _are_one_model(before: Row, after: Row) -> bool:
    """Whether two rows run the same network on the same input, whatever their runtime and NMS."""
    if before.setting.is_file and after.setting.is_file:
        old, new = before.stored.predictions(), after.stored.predictions()
        return np.array_equal(np.sort(old.scores), np.sort(new.scores))
    old_input, new_input = (
        {name: value or None for name, value in row.setting.values_on(MODEL_AXES).items()}
        | {"size": row.execution.size or row.setting.size, "precision": row.setting.precision}
        for row in (before, after)
    )
    return old_input == new_input and before.plan.model_id == after.plan.model_id
