"""Public functions that look a name up among the plugins."""

import math

from detbench.core.detections import Detections
from detbench.plugin.registry import nms_method
from detbench.suppression.recipe import Recipe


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

    Methods: greedy, agnostic, diou, merge, soft-linear, soft-gaussian, matrix, none, and plugins'.
    """
    return nms_method(method)(candidates, Recipe(method, iou, score_floor, max_detections, sigma))
