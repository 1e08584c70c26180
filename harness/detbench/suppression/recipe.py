"""The settings of non-maximum suppression (NMS), and the interface of an NMS method.

Candidates are the scored boxes that a network gives before NMS. A recipe holds every setting that
turns candidates into final boxes.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from detbench.core.arrays import Ints
from detbench.core.detections import MAX_COORDINATE, Detections
from detbench.core.errors import DetbenchError

# Set by judgement: the score threshold of `--nms deploy`.
DEPLOY_FLOOR = 0.25


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An NMS method with its IoU threshold, score threshold and maximum detections per image."""

    method: str = "greedy"
    iou: float = 0.5
    score_floor: float = -math.inf
    """The lowest score that is kept. It applies before NMS.

    A method that decays scores must apply it again itself, as the built-in ones do.
    """
    max_detections: int | None = None
    sigma: float = 0.5
    """The width of the Gaussian in `soft-gaussian` and `matrix`."""
    class_floors: dict[str, float] = {}
    """Higher score thresholds for some of the detector's classes, by name.

    `Suppressor`, which knows the class names, applies them after NMS and `max_detections`.
    """
    goal: list[str] | msgspec.UnsetType = msgspec.UNSET
    """Set by `detbench sweep`, to mark the score thresholds above as the ones to ship.

    It lists what they were chosen for, such as `precision>=0.9`. An empty list means the best F1.
    If it is set, even to an empty list, `decide/assessment.py` takes these thresholds as the row's
    own goal.
    """

    def __post_init__(self) -> None:
        if not 0 <= self.iou <= 1:
            raise DetbenchError(f"The NMS IoU must be from 0 to 1, not {self.iou}")
        if self.max_detections is not None and self.max_detections < 1:
            raise DetbenchError(f"The NMS cap must be at least 1, not {self.max_detections}")
        if not self.sigma > 0 or math.isnan(self.score_floor):
            raise DetbenchError("The NMS sigma must be above 0, and the score floor a number")

    def with_room_for(self, boxes: int | None) -> "Recipe":
        """Return this recipe with `max_detections` raised to `boxes`, if it is lower.

        `boxes` is the number of detections per image that the task asks for. The model loader calls
        this on a detector's own recipe, before it applies the user's NMS setting.
        """
        if boxes is None or self.max_detections is None or self.max_detections >= boxes:
            return self
        return msgspec.structs.replace(self, max_detections=boxes)

    def as_toml(self) -> str:
        """Return the text of a file that `--nms FILE.toml` reads."""
        fields = msgspec.to_builtins(self).items()
        given = {name: value for name, value in fields if value not in (None, {})}
        return msgspec.toml.encode(given).decode()


class IndexedDetections(Detections):
    """Detections that remember each box's original position when they are indexed."""

    indices: Ints | None = None
    """`None` if a method built these boxes itself, so that their positions are unknown."""

    def __getitem__(self, rows: Any) -> Self:
        selected = super().__getitem__(rows)
        if self.indices is not None:
            selected.indices = np.atleast_1d(self.indices[rows])
        return selected


@dataclass(frozen=True)
class NmsMethod:
    """A named NMS algorithm.

    `apply(candidates, recipe)` gets one image's candidates that passed the score threshold. It must
    return the kept boxes best first, so that a lower `max_detections` gives a prefix of the same
    answer. `uses_iou` says whether `recipe.iou` affects the result.
    """

    name: str
    apply: Callable[[Detections, Recipe], Detections]
    uses_iou: bool = True

    def __call__(self, candidates: Detections, recipe: Recipe) -> Detections:
        """Apply the score threshold, then the method, and then `max_detections`."""
        min_score = recipe.score_floor
        if min_score != -math.inf and len(candidates) and candidates.scores.min() < min_score:
            candidates = candidates[candidates.scores >= min_score]
        kept = self.apply(candidates, recipe)
        limit = recipe.max_detections
        return kept if limit is None or len(kept) <= limit else kept[:limit]

    def with_indices(self, candidates: Detections, recipe: Recipe) -> tuple[Detections, Ints]:
        """Return the kept boxes, and the position in `candidates` that each one came from.

        The positions are exact for the built-in methods, and for any method that selects its boxes
        by indexing, as in `candidates[order]`. If a method builds new `Detections` instead, each
        box is traced to the nearest candidate of its class.
        """
        indexed = IndexedDetections.unchecked(
            candidates.xyxy, candidates.scores, candidates.labels, candidates.masks
        )
        indexed.indices = np.arange(len(candidates))
        kept = self(indexed, recipe)
        indices = getattr(kept, "indices", None)
        if indices is None:
            indices = _nearest_candidates(kept, candidates)
        return Detections.unchecked(kept.xyxy, kept.scores, kept.labels, kept.masks), indices


def _nearest_candidates(kept: Detections, candidates: Detections) -> Ints:
    """Match each kept box in turn to the nearest unmatched candidate of its class.

    Among equally near candidates the highest score wins, and then the first.

    Distance is the sum of the four sides' differences. Another class adds `MAX_COORDINATE`, far
    more than any real distance, so it is used only when the box's own class has no candidate left.
    If no candidate at all is left, the one with the highest score is used again.
    """
    order = np.argsort(-candidates.scores, kind="stable")
    ranked = candidates[order]
    matches: list[np.intp] = []
    for box, label in zip(kept.xyxy, kept.labels, strict=True):
        distance = np.abs(ranked.xyxy - box).sum(1) + MAX_COORDINATE * (ranked.labels != label)
        distance[matches] = np.inf
        matches.append(distance.argmin())
    return order[matches]
