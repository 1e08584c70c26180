"""A recipe, made ready for one detector's labels."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import iou
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.suppression.recipe import NmsMethod, Recipe


class Suppressor:
    """Turns one image's candidates into its final boxes.

    `merged` gives each label's group, if some classes count as one. Boxes keep their own labels.
    """

    def __init__(
        self,
        recipe: Recipe,
        class_names: Sequence[str],
        methods: Mapping[str, NmsMethod],
        merged: Ints | None = None,
    ) -> None:
        if recipe.method not in methods:
            raise DetbenchError(f"There is no NMS method {recipe.method!r}. See `detbench list`.")
        if unknown := set(recipe.class_floors).difference(class_names):
            raise DetbenchError(f"The recipe has floors for unknown classes: {sorted(unknown)}")
        self.recipe, self._method, self._merged = recipe, methods[recipe.method], merged
        self._floors: Floats | None = None
        if recipe.class_floors:
            floors = [recipe.class_floors.get(name, -np.inf) for name in class_names]
            self._floors = np.array(floors)

    def __call__(self, candidates: Detections) -> Detections:
        if self._merged is None:
            kept = self._method(candidates, self.recipe)
        else:
            kept = self._suppress_merged(candidates, self._merged)
        return kept if self._floors is None else kept[kept.scores >= self._floors[kept.labels]]

    def _suppress_merged(self, candidates: Detections, merged: Ints) -> Detections:
        if self.recipe.method == "none":
            return self._method(without_twins(candidates, merged), self.recipe)
        # Methods carry masks along with their boxes, so row numbers there lead back to the labels.
        rows: Any = np.arange(len(candidates))
        grouped = Detections.unchecked(
            candidates.xyxy, candidates.scores, merged[candidates.labels], rows
        )
        kept = self._method(grouped, self.recipe)
        if kept.masks is None:
            return kept
        original = candidates[kept.masks]
        return Detections.unchecked(kept.xyxy, kept.scores, original.labels, original.masks)


SAME_OBJECT = 0.7  # IoU


def without_twins(found: Detections, merged: Ints) -> Detections:
    """Drop each box that a better one of another class in its group also covers.

    This is for boxes that get no NMS from us. `merged` gives each label's group.
    """
    groups = merged[found.labels]
    keep = np.ones(len(found), bool)
    for group in np.unique(groups[groups != found.labels]):
        rows = np.flatnonzero(groups == group)
        rows = rows[np.argsort(-found.scores[rows], kind="stable")]
        xyxy, labels = found.xyxy[rows], found.labels[rows]
        covers = np.triu(iou(xyxy[:, None], xyxy) > SAME_OBJECT) & (labels[:, None] != labels)
        for better in np.flatnonzero(covers.any(1)):
            if keep[rows[better]]:
                keep[rows[covers[better]]] = False
    return found if keep.all() else found[keep]
