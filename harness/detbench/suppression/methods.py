"""The built-in NMS methods, which docs/nms.md describes. The compiled loops are in kernels.py.

Each method takes one image's candidates (its boxes before NMS) and a recipe (the NMS settings), and
returns the kept boxes best first.
"""

from functools import partial
from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.core.sorting import best_first
from detbench.suppression import kernels
from detbench.suppression.recipe import IndexedDetections, NmsMethod, Recipe

# Set by judgement: decay never reaches zero, so a threshold must end the list.
MIN_DECAYED_SCORE = 0.001


def _checked_labels(candidates: Detections) -> Ints:
    """Refuse non-finite candidates, and return labels that the kernels can use as array indices."""
    problem = kernels.check_inputs(candidates.xyxy, candidates.scores, candidates.labels)
    if problem == kernels.NOT_FINITE:
        raise DetbenchError("A candidate's box or score is NaN or infinite")
    return np.unique(candidates.labels, return_inverse=True)[1] if problem else candidates.labels


def _max_kept(candidates: Detections, recipe: Recipe) -> int:
    return recipe.max_detections or len(candidates.scores)


def _select(candidates: Detections, indices: Ints, xyxy: Floats, scores: Floats) -> Detections:
    """Return `candidates[indices]`, but with the boxes and scores that the method computed."""
    masks = None if candidates.masks is None else candidates.masks[indices]
    kept = candidates.unchecked(xyxy, scores, candidates.labels[indices], masks)
    if type(candidates) is IndexedDetections and candidates.indices is not None:
        kept.indices = candidates.indices[indices]  # type: ignore[attr-defined]
    return kept


def _greedy(
    candidates: Detections,
    recipe: Recipe,
    agnostic: bool = False,
    diou: bool = False,
    merge: bool = False,
) -> Detections:
    """Run greedy NMS, or its class-agnostic, DIoU or box-merging variant."""
    labels = _checked_labels(candidates)
    if agnostic:
        labels = np.zeros_like(labels)
    iou: Any = candidates.xyxy.dtype.type(recipe.iou)
    if float(iou) > recipe.iou:  # round down, so that `>` agrees with a comparison in float64
        iou = np.nextafter(iou, -1)
    indices, xyxy = kernels.greedy(
        candidates.xyxy, candidates.scores, labels, iou, _max_kept(candidates, recipe), diou, merge
    )
    return _select(candidates, indices, xyxy, candidates.scores[indices])


def _decay(candidates: Detections, recipe: Recipe, method: str) -> Detections:
    """Lower the scores of overlapped boxes by `linear` or `gaussian` Soft-NMS, or `matrix` NMS."""
    labels = _checked_labels(candidates)
    sigma = float(0 if method == "linear" else recipe.sigma)
    min_score = max(recipe.score_floor, MIN_DECAYED_SCORE)
    max_kept = _max_kept(candidates, recipe)
    xyxy = candidates.xyxy
    if method == "matrix":
        indices, scores = kernels.matrix(
            xyxy, candidates.scores, labels, sigma, min_score, max_kept
        )
    else:
        indices, scores = kernels.soft(
            xyxy, candidates.scores, labels, float(recipe.iou), sigma, min_score, max_kept
        )
    return _select(candidates, indices, xyxy.take(indices, 0), scores)


def _sort_only(candidates: Detections, recipe: Recipe) -> Detections:
    """Keep the highest scores without suppressing any box."""
    _checked_labels(candidates)
    return candidates[best_first(candidates.scores)[: recipe.max_detections]]


BUILT_IN_METHODS = (
    NmsMethod("greedy", _greedy),
    NmsMethod("agnostic", partial(_greedy, agnostic=True)),
    NmsMethod("diou", partial(_greedy, diou=True)),
    NmsMethod("merge", partial(_greedy, merge=True)),
    NmsMethod("soft-linear", partial(_decay, method="linear")),
    NmsMethod("soft-gaussian", partial(_decay, method="gaussian"), uses_iou=False),
    NmsMethod("matrix", partial(_decay, method="matrix"), uses_iou=False),
    NmsMethod("none", _sort_only, uses_iou=False),
)
