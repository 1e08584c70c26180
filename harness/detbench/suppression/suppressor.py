"""A recipe, made ready for one detector's labels."""

from collections.abc import Mapping, Sequence

import numpy as np

from detbench.core.arrays import Floats
from detbench.core.detections import Detections
from detbench.core.errors import DetbenchError
from detbench.suppression.recipe import NmsMethod, Recipe


class Suppressor:
    """Turns one image's candidates into its final boxes."""

    def __init__(
        self, recipe: Recipe, class_names: Sequence[str], methods: Mapping[str, NmsMethod]
    ) -> None:
        if recipe.method not in methods:
            raise DetbenchError(f"There is no NMS method {recipe.method!r}. See `detbench list`.")
        if unknown := set(recipe.class_floors).difference(class_names):
            raise DetbenchError(f"The recipe has floors for unknown classes: {sorted(unknown)}")
        self.recipe, self._method = recipe, methods[recipe.method]
        self._floors: Floats | None = None
        if recipe.class_floors:
            floors = [recipe.class_floors.get(name, -np.inf) for name in class_names]
            self._floors = np.array(floors)

    def __call__(self, candidates: Detections) -> Detections:
        kept = self._method(candidates, self.recipe)
        return kept if self._floors is None else kept[kept.scores >= self._floors[kept.labels]]
