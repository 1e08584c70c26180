"""Try NMS configurations, or "recipes", on the boxes before NMS that a run has stored for a row."""

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from detbench.core.dataset import Dataset, Predictions
from detbench.core.errors import DetbenchError, counted
from detbench.core.files import value_digest
from detbench.core.interval import Interval
from detbench.data.classes import match_classes, merged_labels
from detbench.data.ids import find_ids
from detbench.data.similarity.groups import grouping_of
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.models.registry import Registry
from detbench.runs.row import Row
from detbench.runs.store.sweep_record import Trial
from detbench.suppression.recipe import Recipe
from detbench.suppression.replay import Candidates, Packed
from detbench.suppression.suppressor import Suppressor

# Set by judgement: these span the values that detectors are published with.
IOUS = (0.4, 0.5, 0.6, 0.7, 0.8)
TIMED_IMAGES = 50  # set by judgement: enough for a median
FEWEST_GROUPS = 4  # two for each half


class Grid(NamedTuple):
    """The values to try: NMS methods, IoU thresholds, minimum scores and maximum detections.

    An empty list means every method, the usual IoUs, or the row's own minimum or maximum.
    """

    methods: Sequence[str] = ()
    ious: Sequence[float] = ()
    floors: Sequence[float] = ()
    caps: Sequence[int] = ()


class Half(NamedTuple):
    """Some images, and a row's candidates on them."""

    dataset: Dataset
    candidates: Candidates


class Replay:
    """Runs NMS again on a row's stored candidates, and scores the result.

    The groups of images are split at random into a half to choose on and a held-out half.
    """

    def __init__(self, row: Row, registry: Registry) -> None:
        dataset = row.judged_images
        description = row.stored.description()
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
        self.measured = description.execution.recipe
        self.stored_floor = candidates.score_floor
        self._class_names = description.class_names
        self._registry = registry
        self._lookup = match_classes(self._class_names, dataset)
        self._merged = merged_labels(self._class_names, row.manifest.config.map)
        self._cap = row.manifest.data.max_detections

    def recipes(self, grid: Grid) -> list[Recipe]:
        """Return the row's own recipe, and then each distinct recipe of the grid."""
        base = self.measured
        found = [base]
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
        """Score each recipe. Recipes that differ only in `max_detections` share a pass of NMS."""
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
        """Score one recipe, given the boxes that it keeps on each half before its maximum."""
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
        """Return a recipe's gain in AP over the row's own recipe, on the held-out images."""
        before = self.evaluate(self.held_out, self.measured).resampled()
        return (self.evaluate(self.held_out, recipe).resampled() - before).interval()

    def on_all_images(self, recipe: Recipe) -> Predictions:
        """Return the final boxes of a recipe on both halves."""
        return self.evaluate(self._whole, recipe).predictions

    def evaluate(self, half: Half, recipe: Recipe) -> Evaluation:
        """Run a recipe on the candidates of some images, and score the boxes that it keeps."""
        return self._score(half, half.candidates.replay(self._suppressor(recipe)))

    def _score(self, half: Half, kept: Packed) -> Evaluation:
        return evaluate(
            half.dataset, kept.predictions(half.dataset, self._lookup), max_detections=self._cap
        )

    def _suppressor(self, recipe: Recipe) -> Suppressor:
        return Suppressor(recipe, self._class_names, self._registry.nms_methods, self._merged)

    def _milliseconds(self, recipe: Recipe) -> float:
        """Return a recipe's median NMS time per image, on candidates above its minimum."""
        suppress = self._suppressor(recipe)
        times = []
        for candidates in self.held_out.candidates.images[:TIMED_IMAGES]:
            decoded = candidates[candidates.scores >= recipe.score_floor]
            start = time.perf_counter()
            suppress(decoded)
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))
