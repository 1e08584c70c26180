"""Try NMS recipes on stored candidates: choose on half the photos, report on the other half."""

import time
from collections.abc import Callable, Sequence
from itertools import product
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pandas as pd
from msgspec.structs import replace

from detbench.analysis.bootstrap import Interval, resample
from detbench.analysis.replay import Candidates, Packed
from detbench.analysis.thresholds import Goal, Outcomes
from detbench.core.dataset import LEFT_OUT, Dataset
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.datasets.classes import match_classes
from detbench.metrics.evaluation import Evaluation, evaluate
from detbench.plugin.detector import Suppressor
from detbench.plugin.registry import Registry
from detbench.suppression.recipe import Recipe

IOUS = (0.4, 0.5, 0.6, 0.7, 0.8)
TIMED_PHOTOS = 50
FEWEST_PHOTOS = 4
FEWEST_OBJECTS = 10  # a class with fewer to tune on keeps the overall threshold


class Grid(NamedTuple):
    """An empty axis means every method, the usual IoUs, or the row's own floor or cap."""

    methods: Sequence[str] = ()
    ious: Sequence[float] = ()
    floors: Sequence[float] = ()
    caps: Sequence[int] = ()


class OperatingPoint(msgspec.Struct):
    """A threshold chosen on one half, with precision and recall on the other."""

    name: str
    threshold: float | None
    precision: float | None
    recall: float | None
    objects: int


class Choice(msgspec.Struct):
    """What a sweep found. Every figure is from the photos that had no say in it."""

    gain: tuple[float | None, float | None, float | None]
    clear: bool
    """Whether the gain's interval lies above zero. If not, the row's own recipe stays."""
    goal: str
    points: list[OperatingPoint]
    """All classes together, and then each class."""
    calibration_error: float | None
    photos: tuple[int, int]


class Half(NamedTuple):
    dataset: Dataset
    candidates: Candidates


class Sweep:
    def __init__(
        self,
        dataset: Dataset,
        candidates: Candidates,
        class_names: Sequence[str],
        registry: Registry,
    ) -> None:
        if len(dataset) < FEWEST_PHOTOS:
            raise DetbenchError(f"A sweep needs {FEWEST_PHOTOS} photos or more, to hold half out")
        order = np.random.default_rng(0).permutation(len(dataset))
        parts = np.sort(order[::2]), np.sort(order[1::2])
        self.tuning, self.held_out = (Half(dataset.select(p), candidates.select(p)) for p in parts)
        if not all(half.dataset.objects.required.any() for half in (self.tuning, self.held_out)):
            raise DetbenchError("A sweep needs objects in both halves of the photos")
        self._class_names, self._registry = class_names, registry
        self._lookup = match_classes(class_names, dataset)

    def recipes(self, own: Recipe, grid: Grid) -> list[Recipe]:
        """The row's own recipe, and then the grid."""
        found = [own]
        for name in grid.methods or self._registry.nms_methods:
            ious = grid.ious or IOUS if self._registry.nms_method(name).uses_iou else [own.iou]
            caps: Sequence[int | None] = grid.caps or [own.max_detections]
            for iou, floor, cap in product(ious, grid.floors or [own.score_floor], caps):
                recipe = replace(own, method=name, iou=iou, score_floor=floor, max_detections=cap)
                found += [recipe] * (recipe not in found)
        return found

    def table(self, recipes: Sequence[Recipe], report: Callable[[float], None]) -> pd.DataFrame:
        """A line per recipe. Those that differ only in their cap share one pass of NMS."""
        groups: dict[str, list[int]] = {}
        for at, recipe in enumerate(recipes):
            key = recipe if recipe.class_floors else replace(recipe, max_detections=None)
            groups.setdefault(repr(key), []).append(at)
        lines: dict[int, dict[str, Any]] = {}
        for group in groups.values():
            report(len(lines) / len(recipes))
            widest = max((recipes[at] for at in group), key=lambda r: r.max_detections or np.inf)
            kept = [
                half.candidates.replay(self._suppressor(widest))
                for half in (self.tuning, self.held_out)
            ]
            for at in group:
                recipe = recipes[at]
                tuned = self._score(self.tuning, kept[0].capped(recipe.max_detections)).metrics
                held = self._score(self.held_out, kept[1].capped(recipe.max_detections)).metrics
                uses_iou = self._registry.nms_method(recipe.method).uses_iou
                lines[at] = {
                    "method": recipe.method,
                    "iou": recipe.iou if uses_iou else np.nan,
                    "score_floor": recipe.score_floor,
                    "max_detections": recipe.max_detections,
                    "own": at == 0,
                    "tuning_AP": tuned["AP"],
                    **{name: held[name] for name in ("AP", "AP50", "AR100")},
                    "nms_ms": self._milliseconds(recipe),
                }
        return pd.DataFrame.from_dict(lines, "index").sort_index()

    def choose(
        self, own: Recipe, best: Recipe, goal: Goal, per_class: bool
    ) -> tuple[Choice, Recipe]:
        """Weigh the best recipe against the row's own, and add the threshold to ship."""
        before, after = (self.evaluate(self.held_out, recipe) for recipe in (own, best))
        gain: Interval = (resample(after) - resample(before)).interval()
        chosen, held = (best, after) if gain.low > 0 else (own, before)
        tuned, names = self.evaluate(self.tuning, chosen), self.tuning.dataset.class_names
        overall = Outcomes.of(tuned).threshold(goal)
        thresholds = np.full(len(names), overall)
        for label in np.flatnonzero(tuned.matches.objects[:, 0] >= FEWEST_OBJECTS):
            thresholds[label] = Outcomes.of(tuned, int(label)).threshold(goal)

        shipped = chosen if np.isnan(overall) else replace(chosen, score_floor=overall)
        if per_class and not np.isnan(overall):
            floors = np.nan_to_num(thresholds, nan=overall)
            named = zip(self._class_names, self._lookup, strict=True)
            by_name = {n: overall if at == LEFT_OUT else float(floors[at]) for n, at in named if n}
            shipped = replace(chosen, score_floor=min(by_name.values()), class_floors=by_name)
        whole = Outcomes.of(self.evaluate(self.held_out, shipped))
        points = [_point("all", overall, whole, -np.inf)]
        for label in np.flatnonzero(held.matches.objects[:, 0]):
            threshold = float(thresholds[label])
            points.append(_point(names[label], threshold, Outcomes.of(held, int(label)), threshold))
        sizes = len(self.tuning.dataset), len(self.held_out.dataset)
        error = Outcomes.of(held).calibration()[0]
        return Choice(gain, gain.low > 0, str(goal), points, error, sizes), shipped

    def evaluate(self, half: Half, recipe: Recipe) -> Evaluation:
        return self._score(half, half.candidates.replay(self._suppressor(recipe)))

    def _score(self, half: Half, kept: Packed) -> Evaluation:
        return evaluate(half.dataset, kept.predictions(half.dataset, self._lookup))

    def _suppressor(self, recipe: Recipe) -> Callable[[Detections], Detections]:
        return Suppressor(recipe, self._class_names, self._registry.nms_method(recipe.method))

    def _milliseconds(self, recipe: Recipe) -> float:
        """The median per photo, on candidates that a decode at this floor would have given."""
        suppress, times = self._suppressor(recipe), []
        for photo in self.held_out.candidates.photos[:TIMED_PHOTOS]:
            decoded = photo[photo.scores >= recipe.score_floor]
            start = time.perf_counter()
            suppress(decoded)
            times.append(time.perf_counter() - start)
        return 1000 * float(np.median(times))


def _point(name: str, threshold: float, outcomes: Outcomes, cut: float) -> OperatingPoint:
    if np.isnan(threshold):
        return OperatingPoint(name, None, None, None, outcomes.objects)
    return OperatingPoint(name, threshold, *outcomes.at(cut), outcomes.objects)
