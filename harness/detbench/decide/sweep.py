"""Try NMS recipes on stored candidates: choose on half the images, report on the other half."""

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

from detbench.analysis.replay import Candidates, Packed
from detbench.analysis.thresholds import Goal, Outcomes
from detbench.core.dataset import LEFT_OUT, Dataset
from detbench.core.digests import value_digest
from detbench.core.errors import DetbenchError, counted
from detbench.core.tables import Tabular
from detbench.datasets.classes import match_classes, merged_labels
from detbench.datasets.ids import find_ids
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.plugin.registry import Registry
from detbench.results.row import Row
from detbench.similarity.groups import grouping_of
from detbench.store.sweep_record import OperatingPoint, SweepRecord, Trial
from detbench.suppression.recipe import Recipe
from detbench.suppression.suppressor import Suppressor

IOUS = (0.4, 0.5, 0.6, 0.7, 0.8)
TIMED_IMAGES = 50
FEWEST_GROUPS = 4
FEWEST_OBJECTS = 10  # a class with fewer to tune on keeps the overall threshold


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


def stored_sweep(row: Row) -> Sweep | None:
    """The row's latest sweep, if it has had one."""
    record = row.stored.sweep()
    return Sweep(row, record) if record else None


def rows_to_sweep(rows: Sequence[Row]) -> list[Row]:
    """The first row of each model that has candidates."""
    first: dict[object, Row] = {}
    for row in rows:
        model = row.run_folder, row.plan.model
        if model not in first and row.has_candidates:
            first[model] = row
    if not first:
        raise DetbenchError(
            f"{rows[0].run_folder}: no row has stored candidates, as trained, staged detectors do"
        )
    return list(first.values())


def sweep_row(
    row: Row,
    grid: Grid,
    goal: Goal,
    per_class: bool,
    registry: Registry,
    show_progress: Callable[[float], None],
) -> Sweep:
    """Sweep a row, and store what was found beside it."""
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
    record, shipped = replay.choose(recipes[ranked[0]], goal, per_class)
    record.trials = [trials[index] for index in ranked]
    record.flags = _flags(grid, goal, per_class)
    row.stored.save_sweep(record, shipped)
    return Sweep(row, record)


def _flags(grid: Grid, goal: Goal, per_class: bool) -> list[str]:
    given = dict(zip(("method", "iou", "floor", "cap"), grid, strict=True))
    given["goal"] = [] if goal == Goal() else [f"{goal.measure}>={goal.least:g}"]
    flags = [f"--{name}={','.join(map(str, values))}" for name, values in given.items() if values]
    return [*flags, "--per-class"] if per_class else flags


class Half(NamedTuple):
    dataset: Dataset
    candidates: Candidates


class Replay:
    """A row's candidates, in one half to tune on and one to report on."""

    def __init__(self, row: Row, registry: Registry) -> None:
        dataset, description = row.basis, row.stored.description()
        numbers, groups = np.unique(grouping_of(dataset).groups, return_inverse=True)
        if len(numbers) < FEWEST_GROUPS:
            raise DetbenchError(
                f"A sweep holds half of the images out, so it needs {FEWEST_GROUPS} or more that "
                f"are independent. These form {counted(len(numbers), 'group')}."
            )
        dataset = dataclasses.replace(dataset, grouping=grouping_of(dataset))
        candidates = row.stored.candidates(find_ids(dataset.image_ids, row.dataset.image_ids))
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

    def choose(self, best: Recipe, goal: Goal, per_class: bool) -> tuple[SweepRecord, Recipe]:
        """Weigh the best recipe against the row's own, and add the threshold to ship."""
        before, after = (self.evaluate(self.held_out, recipe) for recipe in (self.measured, best))
        gain = (after.resampled() - before.resampled()).interval()
        chosen, held = (best, after) if gain.low > 0 else (self.measured, before)
        tuned, names = self.evaluate(self.tuning, chosen), self.tuning.dataset.class_names
        overall = Outcomes.of(tuned).threshold(goal)
        thresholds = np.full(len(names), overall)
        for label in np.flatnonzero(tuned.matches.objects[:, 0] >= FEWEST_OBJECTS):
            thresholds[label] = Outcomes.of(tuned, int(label)).threshold(goal)

        shipped = chosen if np.isnan(overall) else replace(chosen, score_floor=overall)
        if per_class and not np.isnan(overall):
            floors = np.nan_to_num(thresholds, nan=overall)
            by_name = {
                name: overall if label == LEFT_OUT else float(floors[label])
                for name, label in zip(self._class_names, self._lookup, strict=True)
                if name
            }
            shipped = replace(chosen, score_floor=min(by_name.values()), class_floors=by_name)
        whole = Outcomes.of(self.evaluate(self.held_out, shipped))
        points = [_point("all", overall, whole, -np.inf)]
        for label in np.flatnonzero(held.matches.objects[:, 0]):
            threshold = float(thresholds[label])
            points.append(_point(names[label], threshold, Outcomes.of(held, int(label)), threshold))
        record = SweepRecord(
            gain=gain,
            clear=gain.low > 0,
            goal=str(goal),
            points=points,
            calibration_error=Outcomes.of(held).calibration()[0],
            images=(len(self.tuning.dataset), len(self.held_out.dataset)),
        )
        return record, shipped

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


def _point(name: str, threshold: float, outcomes: Outcomes, cut: float) -> OperatingPoint:
    if np.isnan(threshold):
        return OperatingPoint(name, None, None, None, outcomes.objects)
    return OperatingPoint(name, threshold, *outcomes.at(cut), outcomes.objects)
