"""The built-in suppression methods."""

from functools import partial
from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.core.sorting import best_first
from detbench.suppression import kernels
from detbench.suppression.recipe import NmsMethod, Recipe

DECAY_FLOOR = 0.001  # decay never reaches zero, so something must end the list


def _shelf_labels(found: Detections) -> Ints:
    fault = kernels.fault_in(found.xyxy, found.scores, found.labels)
    if fault == kernels.NOT_FINITE:
        raise DetbenchError("A candidate's box or score is NaN or infinite")
    return np.unique(found.labels, return_inverse=True)[1] if fault else found.labels


def _cap(found: Detections, recipe: Recipe) -> int:
    return recipe.max_detections or len(found.scores)


def _kept(found: Detections, rows: Ints, xyxy: Floats, scores: Floats) -> Detections:
    masks = None if found.masks is None else found.masks[rows]
    return Detections.unchecked(xyxy, scores, found.labels[rows], masks)


def _greedy(
    found: Detections,
    recipe: Recipe,
    agnostic: bool = False,
    diou: bool = False,
    merge: bool = False,
) -> Detections:
    labels = _shelf_labels(found)
    if agnostic:
        labels = np.zeros_like(labels)
    iou: Any = found.xyxy.dtype.type(recipe.iou)
    if float(iou) > recipe.iou:  # round down, so that `>` agrees with a comparison in float64
        iou = np.nextafter(iou, -1)
    rows, xyxy = kernels.greedy(
        found.xyxy, found.scores, labels, iou, _cap(found, recipe), diou, merge
    )
    return _kept(found, rows, xyxy, found.scores[rows])


def _soft(found: Detections, recipe: Recipe, gaussian: bool) -> Detections:
    rows, scores = kernels.soft(
        found.xyxy,
        found.scores,
        _shelf_labels(found),
        float(recipe.iou),
        float(recipe.sigma if gaussian else 0),
        max(recipe.score_floor, DECAY_FLOOR),
        _cap(found, recipe),
    )
    return _kept(found, rows, found.xyxy.take(rows, 0), scores)


def _matrix(found: Detections, recipe: Recipe) -> Detections:
    labels, floor = _shelf_labels(found), max(recipe.score_floor, DECAY_FLOOR)
    rows, scores = kernels.matrix(
        found.xyxy, found.scores, labels, float(recipe.sigma), floor, _cap(found, recipe)
    )
    return _kept(found, rows, found.xyxy.take(rows, 0), scores)


def _none(found: Detections, recipe: Recipe) -> Detections:
    _shelf_labels(found)
    return found[best_first(found.scores)[: _cap(found, recipe)]]


BUILT_IN_METHODS = (
    NmsMethod("greedy", _greedy),
    NmsMethod("agnostic", partial(_greedy, agnostic=True)),
    NmsMethod("diou", partial(_greedy, diou=True)),
    NmsMethod("merge", partial(_greedy, merge=True)),
    NmsMethod("soft-linear", partial(_soft, gaussian=False)),
    NmsMethod("soft-gaussian", partial(_soft, gaussian=True), uses_iou=False),
    NmsMethod("matrix", _matrix, uses_iou=False),
    NmsMethod("none", _none, uses_iou=False),
)
