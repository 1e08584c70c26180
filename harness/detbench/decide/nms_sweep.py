"""Try NMS recipes on stored candidates: choose on half the images, and check on the other half."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError, counted
from detbench.core.files import value_digest, write_file
from detbench.core.interval import Interval
from detbench.core.tables import Tabular
from detbench.data.classes import match_classes, merged_labels
from detbench.data.ids import find_ids
from detbench.data.similarity.groups import grouping_of
from detbench.decide.assessment import Assessment, thresholds_by_detector_class
from detbench.decide.budget import Budget
from detbench.decide.decision import decide, stored_budget
from detbench.decide.operating_point import OperatingPoint, ThresholdFitter, interval_of
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.models.registry import Registry
from detbench.models.setting import DEPLOY
from detbench.runs.comparability import current_rows
from detbench.runs.row import Row
from detbench.runs.store.requirements import SweepGoal
from detbench.runs.store.sweep_record import ClassPoint, SweepRecord, Trial
from detbench.suppression.recipe import Recipe
from detbench.suppression.replay import Candidates, Packed
from detbench.suppression.suppressor import Suppressor

IOUS = (0.4, 0.5, 0.6, 0.7, 0.8)
TIMED_IMAGES = 50
FEWEST_GROUPS = 4


class Grid(NamedTuple):
    """An empty axis means every method, the usual IoUs, or the row's own floor or cap."""

    methods: Sequence[str] = ()
    ious: Sequence[float] = ()
    floors: Sequence[float] = ()
    caps: Sequence[int] = ()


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
        """The recipe and threshold to ship, for `nms=`."""
        return self.row.stored.recipe_path

    @property
    def table(self) -> pd.DataFrame:
        """A line per recipe, as in sweep.csv."""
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


class Half(NamedTuple):
    dataset: Dataset
    candidates: Candidates


class Replay:
    """A row's candidates, in one half to tune on and one to report on."""

    def __init__(self, row: Row, registry: Registry) -> None:
        dataset, description = row.judged_images, row.stored.description()
        numbers, groups = np.unique(grouping_of(dataset).groups, return_inverse=True)
        if len(numbers) < FEWEST_GROUPS:
            raise DetbenchError(
                f"A sweep holds half of the images out, so it needs {FEWEST_GROUPS} or more that "
                f"are independent. These form {counted(len(numbers), 'group')}."
            )
        dataset = dataclasses.replace(dataset, grouping=grouping_of(dataset))
        candidates = row.stored.candidates(find_ids(dataset.image_ids, row.dataset.image_ids))
        self._whole = Half(dataset, candidates)
        tunes = np.isin(groups, np.random.default_rng(0).permutation(len(numbers))[::2])
        parts = np.flatnonzero(tunes), np.flatnonzero(~tunes)
        self.tuning, self.held_out = (Half(dataset.select(p), candidates.select(p)) for p in parts)
        if not all(half.dataset.objects.required.any() for half in (self.tuning, self.held_out)):
            raise DetbenchError("A sweep needs objects in both halves of the images")
        assert description.execution.recipe is not None
        self.measured, self.stored_floor = description.execution.recipe, candidates.score_floor
        self._class_names, self._registry = description.class_names, registry
        self._lookup = match_classes(self._class_names, dataset)
        self._merged = merged_labels(self._class_names, row.manifest.config.map)
        self._cap = row.manifest.data.max_detections

    def recipes(self, grid: Grid) -> list[Recipe]:
        """The row's own recipe, and then the grid."""
        base, found = self.measured, [self.measured]
        for name in grid.methods or self._registry.nms_methods:
            ious = grid.ious or IOUS if self._registry.nms_method(name).uses_iou else [base.iou]
            caps: Sequence[int | None] = grid.caps or [base.max_detections]
            for iou, floor, cap in product(ious, grid.floors or [base.score_floor], caps):
                found.append(
                    replace(base, method=name, iou=iou, score_floor=floor, max_detections=cap)
                )
        return [recipe for index, recipe in enumerate(found) if recipe not in found[:index]]

    def trials(
        self, recipes: Sequence[Recipe], show_progress: Callable[[float], None]
    ) -> list[Trial]:
        """Score each recipe. Those that differ only in their cap share one pass of NMS."""
        groups: dict[str, list[int]] = {}
        for index, recipe in enumerate(recipes):
            shared = recipe if recipe.class_floors else replace(recipe, max_detections=None)
            groups.setdefault(value_digest(shared), []).append(index)
        trials: dict[int, Trial] = {}
        for group in groups.values():
            show_progress(len(trials) / len(recipes))
            widest = max((recipes[i] for i in group), key=lambda r: r.max_detections or math.inf)
            suppress = self._suppressor(widest)
            kept = [half.candidates.replay(suppress) for half in (self.tuning, self.held_out)]
            trials |= {index: self._trial(recipes[index], *kept) for index in group}
        return [trials[index] for index in range(len(recipes))]

    def _trial(self, recipe: Recipe, tuning: Packed, held_out: Packed) -> Trial:
        held = self._score(self.held_out, held_out.capped(recipe.max_detections)).metrics
        return Trial(
            method=recipe.method,
            iou=recipe.iou if self._registry.nms_method(recipe.method).uses_iou else None,
            score_floor=recipe.score_floor if math.isfinite(recipe.score_floor) else None,
            max_detections=recipe.max_detections,
            is_measured=recipe == self.measured,
            tuning_ap=self._score(self.tuning, tuning.capped(recipe.max_detections)).metrics["AP"],
            ap=held["AP"],
            ap50=held["AP50"],
            recall=held[f"AR{self._cap}"],
            nms_ms=self._milliseconds(recipe),
        )

    def held_out_gain(self, recipe: Recipe) -> Interval:
        """Return a recipe's gain in AP over the row's own, on the images that did not choose it."""
        before = self.evaluate(self.held_out, self.measured).resampled()
        return (self.evaluate(self.held_out, recipe).resampled() - before).interval()

    def on_all_images(self, recipe: Recipe) -> Predictions:
        """Return the final boxes of a recipe on both halves."""
        return self.evaluate(self._whole, recipe).predictions

    def evaluate(self, half: Half, recipe: Recipe) -> Evaluation:
        return self._score(half, half.candidates.replay(self._suppressor(recipe)))

    def _score(self, half: Half, kept: Packed) -> Evaluation:
        return evaluate(
            half.dataset, kept.predictions(half.dataset, self._lookup), max_detections=self._cap
        )

    def _suppressor(self, recipe: Recipe) -> Suppressor:
        return Suppressor(recipe, self._class_names, self._registry.nms_methods, self._merged)

    def _milliseconds(self, recipe: Recipe) -> float:
        """The median per image, on candidates that a decode at this floor would have given."""
        suppress, times = self._suppressor(recipe), []
        for candidates in self.held_out.candidates.images[:TIMED_IMAGES]:
            decoded = candidates[candidates.scores >= recipe.score_floor]
            start = time.perf_counter()
            suppress(decoded)
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))
