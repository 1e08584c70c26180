"""`nms`"""

import math
from functools import cache

from detbench.core.detections import Detections
from detbench.models.registry import Registry
from detbench.suppression.recipe import NmsMethod, Recipe


def nms(
    candidates: Detections,
    method: str = "greedy",
    *,
    iou: float = 0.5,
    score_floor: float = -math.inf,
    max_detections: int | None = None,
    sigma: float = 0.5,
) -> Detections:
    """Suppress overlapping boxes and return the rest, best first; equal scores keep their order.

    Args:
        candidates: One image's boxes, (n, 4) corners with n scores and labels.
        method: `greedy`, `agnostic`, `diou`, `merge`, `soft-linear`, `soft-gaussian`, `matrix`,
            `none`, or an installed plugin's.
        iou: A box is suppressed by a better one that it overlaps by more than this.
        score_floor: Lower scores are dropped, before suppression and after any decay.
        max_detections: The most boxes to keep.
        sigma: The width of the Gaussian in `soft-gaussian` and `matrix`.

    Example:
        >>> kept = detbench.nms(candidates, method="greedy", iou=0.7, max_detections=300)
    """
    return _installed(method)(candidates, Recipe(method, iou, score_floor, max_detections, sigma))


@cache
def _installed(name: str) -> NmsMethod:
    """Remembered, because finding plugins takes far longer than NMS."""
    return Registry().nms_method(name)
