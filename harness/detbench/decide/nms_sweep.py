"""Sweep a row's NMS without running its model, and save the recipe and threshold to ship.

A "recipe" is an NMS configuration, and "candidates" are the boxes before NMS, which a run stores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from detbench.core.errors import DetbenchError
from detbench.core.files import write_file
from detbench.core.tables import Tabular
from detbench.decide.assessment import Assessment, thresholds_by_detector_class
from detbench.decide.budget import Budget
from detbench.decide.decision import decide, stored_budget
from detbench.decide.nms_trials import Grid, Replay
from detbench.decide.operating_point import OperatingPoint, ThresholdFitter, interval_of
from detbench.models.registry import Registry
from detbench.models.setting import DEPLOY
from detbench.runs.comparability import current_rows
from detbench.runs.row import Row
from detbench.runs.store.requirements import SweepGoal
from detbench.runs.store.sweep_record import ClassPoint, SweepRecord
from detbench.suppression.recipe import Recipe


@dataclass(frozen=True)
class Sweep(Tabular):
    """What sweeping one row found."""

    row: Row
    record: SweepRecord
    """Every recipe's scores, the best one's gain, and the thresholds."""
    threshold: OperatingPoint
    """The thresholds that the row would now ship with."""

    @property
    def recipe_path(self) -> Path:
        """The file with the recipe and threshold to ship, which `nms=` takes."""
        return self.row.stored.recipe_path

    @property
    def table(self) -> pd.DataFrame:
        """A DataFrame with the columns of sweep.csv: a line for each recipe."""
        return pd.DataFrame(msgspec.to_builtins(self.record.trials))


class Sweeps(list[Sweep], Tabular):
    """The outcome of `sweep`: a `Sweep` for each row.

    Example:
        >>> [found] = detbench.sweep("results/latest:1")
        >>> found.recipe_path, found.record.points[0].threshold
    """

    @property
    def table(self) -> pd.DataFrame:
        tables = {sweep.row.number: sweep.table for sweep in self}
        return pd.concat(tables, names=["row"]).reset_index(level="row").reset_index(drop=True)


def rows_to_sweep(rows: Sequence[Row]) -> list[Row]:
    """Return, for each model that has candidates, the row that a decision would choose of it."""
    rows_of_model: dict[object, list[Row]] = {}
    for row in current_rows([row for row in rows if row.has_candidates]):
        rows_of_model.setdefault((row.run_folder, row.plan.model), []).append(row)
    if not rows_of_model:
        raise DetbenchError(
            f"{rows[0].run_folder}: no row has stored candidates, as trained, staged detectors do"
        )
    decisions = map(decide, rows_of_model.values())
    return [decision.nearest for decision in decisions if decision]


def set_goal(rows: Sequence[Row], is_whole_run: bool, terms: Budget, per_class: bool) -> None:
    """Make this the goal of the rows' thresholds. It is stored once a row has been swept."""
    for row in rows:
        requirements = row.stored.run.requirements
        number = None if is_whole_run else row.number
        older = [] if is_whole_run else requirements.sweep_goals
        goal = SweepGoal(row=number, terms=terms.texts, per_class=per_class)
        requirements.sweep_goals = [*(other for other in older if other.row != number), goal]


def sweep_row(
    row: Row,
    grid: Grid,
    registry: Registry,
    show_progress: Callable[[float], None],
    flags: Sequence[str] = (),
) -> Sweep:
    """Sweep a row's NMS, fit its threshold, and store what was found beside it.

    `flags` are those of the command that would repeat the sweep.
    """
    replay = Replay(row, registry)
    if grid.floors and min(grid.floors) < replay.stored_floor:
        raise DetbenchError(
            f"Row {row.number} stored no candidates below score {replay.stored_floor:g}, so a "
            f"floor of {min(grid.floors):g} cannot be replayed. Run it again with a recipe that "
            "has that floor."
        )
    recipes = replay.recipes(grid)
    trials = replay.trials(recipes, show_progress)
    ranked = sorted(range(len(trials)), key=lambda index: -(trials[index].tuning_ap or 0))
    best = recipes[ranked[0]]
    gain = replay.held_out_gain(best)
    record = SweepRecord(
        gain=gain if gain.has_bounds else (gain.value, None, None),
        clear=gain.low > 0,
        goal="",
        points=[],
        calibration_error=None,
        images=(len(replay.tuning.dataset), len(replay.held_out.dataset)),
        trials=[trials[index] for index in ranked],
        flags=list(flags),
    )
    if record.clear:
        record.recipe = replace(best, goal=msgspec.UNSET)
        record.nms = _as_flag(best, row, registry)
        row.stored.save_predictions(replay.on_all_images(best), is_swept=True)

    assessment = Assessment(row, stored_budget([row]))
    assessment.swept_recipe = record.recipe
    point = assessment.point
    fitter = ThresholdFitter(assessment.shipped_boxes())
    record.goal = str(point.goal)
    record.points = _class_points(fitter, point, row.dataset.class_names)
    record.calibration_error = _or_none(fitter.boxes.calibration()[0])
    shipped = _with_thresholds(record.recipe or replay.measured, point, row)
    write_file(row.stored.recipe_path, shipped.as_toml())
    row.stored.save_sweep(record)
    row.stored.run.save_requirements()
    return Sweep(row, record, point)


def _as_flag(recipe: Recipe, row: Row, registry: Registry) -> str:
    """Return the `METHOD:IOU` that gives a recipe for this row, or nothing if it takes a file."""
    assert row.execution.recipe is not None
    uses_iou = registry.nms_method(recipe.method).uses_iou
    flag = f"{recipe.method}:{recipe.iou:g}" if uses_iou else recipe.method
    has_own_floor = row.setting.recipe is None and row.setting.nms != DEPLOY
    made = replace(row.setting, nms=flag).recipe_for(row.execution.recipe)
    return flag if has_own_floor and made == recipe else ""


def _with_thresholds(recipe: Recipe, point: OperatingPoint, row: Row) -> Recipe:
    """Raise a recipe's floors to the thresholds, unless no threshold meets the goal."""
    if not point.is_usable:
        return recipe
    floors = thresholds_by_detector_class(row, point, merged=False)
    if floors:
        floors = dict.fromkeys(filter(None, row.stored.detector_classes()), point.score) | floors
    lowest = min([point.score, *floors.values()])
    return replace(recipe, score_floor=lowest, class_floors=floors, goal=point.goal.terms.texts)


def _class_points(
    fitter: ThresholdFitter, point: OperatingPoint, names: Sequence[str]
) -> list[ClassPoint]:
    """Give the precision and recall at the thresholds, for all the classes and then for each."""
    kept = fitter.kept(point)
    scopes = {("all", point.score): kept}
    for label in np.unique(kept.object_labels).tolist():
        scopes[names[label], point.by_class.get(names[label], point.score)] = kept.of_class(label)
    return [
        ClassPoint(
            name=name,
            threshold=threshold if point.is_usable else None,
            precision=_or_none(interval_of("precision", boxes).value),
            recall=_or_none(interval_of("recall", boxes).value),
            objects=len(boxes.object_labels),
        )
        for (name, threshold), boxes in scopes.items()
    ]


def _or_none(value: float) -> float | None:
    return None if math.isnan(value) else value
