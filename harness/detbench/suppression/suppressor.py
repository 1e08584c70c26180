"""Apply a recipe (the NMS settings) to the candidates of one detector, using its class names."""

from collections.abc import Mapping, Sequence

import numpy as np

from detbench.core.arrays import Floats, Ints
from detbench.core.boxes import iou
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.suppression.recipe import NmsMethod, Recipe

# Set by judgement: above it, two boxes of one merged class show the same object.
DUPLICATE_IOU = 0.7


class Suppressor:
    """Turns one image's candidates, which are its boxes before NMS, into its final boxes.

    If several of the detector's classes are scored as one, `merged[label]` gives the label that
    stands for that group. Boxes of a group suppress each other, but keep their own labels.
    """

    def __init__(
        self,
        recipe: Recipe,
        class_names: Sequence[str],
        methods: Mapping[str, NmsMethod],
        merged: Ints | None = None,
    ) -> None:
        """Look up the recipe's method in `methods`, and its class thresholds in `class_names`."""
        if recipe.method not in methods:
            raise DetbenchError(f"There is no NMS method {recipe.method!r}. See `detbench list`.")
        if unknown := set(recipe.class_floors).difference(class_names):
            raise DetbenchError(f"The recipe has floors for unknown classes: {sorted(unknown)}")
        self.recipe = recipe
        self._method = methods[recipe.method]
        self._merged = merged
        self._class_thresholds: Floats | None = None
        if recipe.class_floors:
            thresholds = [recipe.class_floors.get(name, -np.inf) for name in class_names]
            self._class_thresholds = np.array(thresholds)

    def __call__(self, candidates: Detections) -> Detections:
        """Run NMS, and then apply the recipe's per-class score thresholds."""
        if self._merged is None:
            kept = self._method(candidates, self.recipe)
        else:
            kept = self._suppress_merged(candidates, self._merged)
        if self._class_thresholds is None:
            return kept
        return kept[kept.scores >= self._class_thresholds[kept.labels]]

    def _suppress_merged(self, candidates: Detections, merged: Ints) -> Detections:
        """Run NMS with each group of merged classes treated as one class."""
        if self.recipe.method == "none":
            return self._method(drop_merged_duplicates(candidates, merged), self.recipe)
        grouped = Detections.unchecked(
            candidates.xyxy, candidates.scores, merged[candidates.labels], candidates.masks
        )
        kept, indices = self._method.with_indices(grouped, self.recipe)
        kept.labels = candidates.labels[indices]
        return kept


def drop_merged_duplicates(detections: Detections, merged: Ints) -> Detections:
    """Drop each box that overlaps a better kept box of another class in the same merged group.

    A detector without NMS may report one object as both `car` and `truck`. If those classes are
    scored as one, the second box would be a false positive. `merged[label]` gives the label that
    stands for the group.
    """
    groups = merged[detections.labels]
    keep = np.ones(len(detections), bool)
    for group in np.unique(groups[groups != detections.labels]):
        members = np.flatnonzero(groups == group)
        members = members[np.argsort(-detections.scores[members], kind="stable")]
        xyxy = detections.xyxy[members]
        labels = detections.labels[members]
        # covers[i, j] says that box i outranks box j, overlaps it and has another label.
        covers = np.triu(iou(xyxy[:, None], xyxy) > DUPLICATE_IOU) & (labels[:, None] != labels)
        for better in np.flatnonzero(covers.any(1)):
            if keep[members[better]]:
                keep[members[covers[better]]] = False
    return detections if keep.all() else detections[keep]
