"""`detbench.nms`: non-maximum suppression on one image's boxes, by any installed method."""

import math
from functools import cache
from typing import Literal, overload

from detbench.core.arrays import Ints
from detbench.core.detections import Detections
from detbench.models.registry import Registry
from detbench.suppression.recipe import NmsMethod, Recipe


@overload
def nms(
    candidates: Detections,
    method: str = ...,
    *,
    iou: float = ...,
    score_floor: float = ...,
    max_detections: int | None = ...,
    sigma: float = ...,
    return_indices: Literal[False] = ...,
) -> Detections: ...
@overload
def nms(
    candidates: Detections,
    method: str = ...,
    *,
    iou: float = ...,
    score_floor: float = ...,
    max_detections: int | None = ...,
    sigma: float = ...,
    return_indices: Literal[True],
) -> tuple[Detections, Ints]: ...
def nms(
    candidates: Detections,
    method: str = "greedy",
    *,
    iou: float = 0.5,
    score_floor: float = -math.inf,
    max_detections: int | None = None,
    sigma: float = 0.5,
    return_indices: bool = False,
) -> Detections | tuple[Detections, Ints]:
    """Suppress overlapping boxes and return the rest, best first; equal scores keep their order.

    Args:
        candidates: One image's boxes, as (n, 4) xyxy corners with n scores and labels.
        method: `greedy`, `agnostic`, `diou`, `merge`, `soft-linear`, `soft-gaussian`, `matrix`,
            `none`, or an installed plugin's.
        iou: A box is suppressed by a better one that it overlaps by more than this.
        score_floor: Lower scores are dropped, before suppression and after any decay.
        max_detections: The most boxes to keep.
        sigma: The width of the Gaussian in `soft-gaussian` and `matrix`.
        return_indices: Return `(kept, indices)`, where `indices` gives each kept box's position
            in `candidates`.

    Example:
        >>> xyxy = [[0, 0, 10, 10], [0, 1, 10, 11], [20, 20, 30, 30]]
        >>> candidates = detbench.Detections(xyxy, [0.9, 0.8, 0.7], [0, 0, 0])
        >>> kept = detbench.nms(candidates, method="greedy", iou=0.7, max_detections=300)
        >>> kept, indices = detbench.nms(candidates, return_indices=True)
    """
    recipe = Recipe(method, iou, score_floor, max_detections, sigma)
    suppress = _installed_method(method)
    if return_indices:
        return suppress.with_indices(candidates, recipe)
    return suppress(candidates, recipe)


@cache
def _installed_method(name: str) -> NmsMethod:
    """Return the NMS method of this name. It is cached, because finding plugins is slow."""
    return Registry().nms_method(name)
