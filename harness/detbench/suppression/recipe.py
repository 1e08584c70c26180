"""Everything that turns a network's candidates into final boxes."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError

DEPLOY_FLOOR = 0.25


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A score floor, a suppression method, its IoU threshold and a cap per image."""

    method: str = "greedy"
    iou: float = 0.5
    score_floor: float = -math.inf
    """Scores below it are dropped, before suppression and after any decay."""
    max_detections: int | None = None
    sigma: float = 0.5
    """The width of the Gaussian in `soft-gaussian` and `matrix`."""
    class_floors: dict[str, float] = {}
    """Higher floors for the detector's classes of these names, applied last."""
    goal: list[str] | msgspec.UnsetType = msgspec.UNSET
    """Set by a sweep, whose floors are thresholds to ship: their terms, or none for the best F1."""

    def __post_init__(self) -> None:
        if not 0 <= self.iou <= 1:
            raise DetbenchError(f"The NMS IoU must be from 0 to 1, not {self.iou}")
        if self.max_detections is not None and self.max_detections < 1:
            raise DetbenchError(f"The NMS cap must be at least 1, not {self.max_detections}")
        if not self.sigma > 0 or math.isnan(self.score_floor):
            raise DetbenchError("The NMS sigma must be above 0, and the score floor a number")

    def with_room_for(self, boxes: int | None) -> "Recipe":
        """The same recipe, with its cap raised if it would keep fewer boxes."""
        if boxes is None or self.max_detections is None or self.max_detections >= boxes:
            return self
        return msgspec.structs.replace(self, max_detections=boxes)

    def as_toml(self) -> str:
        """The form that `--nms FILE.toml` reads."""
        fields = msgspec.to_builtins(self).items()
        return msgspec.toml.encode({name: v for name, v in fields if v not in (None, {})}).decode()


@dataclass(frozen=True)
class NmsMethod:
    """A named way to suppress.

    `apply` gets candidates that passed the floor. It returns the survivors best first, so that a
    lower cap gives a prefix of the same answer.
    """

    name: str
    apply: Callable[[Detections, Recipe], Detections]
    uses_iou: bool = True

    def __call__(self, candidates: Detections, recipe: Recipe) -> Detections:
        floor = recipe.score_floor
        if floor != -math.inf and len(candidates) and candidates.scores.min() < floor:
            candidates = candidates[candidates.scores >= floor]
        kept, cap = self.apply(candidates, recipe), recipe.max_detections
        return kept if cap is None or len(kept) <= cap else kept[:cap]
