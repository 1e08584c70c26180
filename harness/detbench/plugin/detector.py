"""The two detector contracts."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from detbench.core.arrays import Floats, Pixels
from detbench.core.detections import Detections, Transform
from detbench.core.errors import DetbenchError
from detbench.plugin.registry import nms_method

if TYPE_CHECKING:
    from detbench.suppression.recipe import NmsMethod, Recipe


class Detector(ABC):
    """All that a plugin needs: class names and `predict`."""

    class_names: Sequence[str]
    """The name of each label. An empty name marks a slot that stands for nothing."""
    parameters: int | None = None

    @abstractmethod
    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        """From RGB uint8 (height, width, 3) arrays to final boxes in each one's own pixels."""

    def count_flops(self, image: Pixels) -> int | None:
        """Floating-point operations for this photo, two per multiply-add, if known."""
        return None

    def peak_device_bytes(self) -> int | None:
        """The most accelerator memory that was in use, if known."""
        return None


class Batch(NamedTuple):
    """The network's inputs, and how each photo was placed in them."""

    inputs: tuple[Any, ...]
    transforms: Sequence[Transform]


class StagedDetector(Detector):
    """A detector in stages, so that they are timed apart and runtimes and NMS can be swapped."""

    recipe: Recipe
    networks: dict[str, Any] = {}
    """Modules from tensors to a tuple of tensors. A runtime replaces the values."""
    dynamic_axes: Mapping[str, Sequence[Sequence[int]]] = {}
    """Per network and input: the axes whose length changes from photo to photo."""
    method: NmsMethod | None = None
    """Stands in for `recipe.method` when that comes from a plugin file."""

    @abstractmethod
    def preprocess(self, images: Sequence[Pixels]) -> Batch:
        """Resize, normalise, pad and move to the device."""

    def forward(self, batch: Batch) -> Any:
        """Run the networks. A two-stage model puts its proposal step between them."""
        [network] = self.networks.values()
        return network(*batch.inputs)

    @abstractmethod
    def decode(self, outputs: Any, batch: Batch, score_floor: float) -> list[Detections]:
        """Each photo's candidates before NMS, in network pixels, on the host."""

    def finish(self, kept: Detections, outputs: Any, batch: Batch, index: int) -> Detections:
        """What the vendor does after NMS, for the photo at `index`."""
        xyxy = batch.transforms[index].to_photo(kept.xyxy)
        return Detections.unchecked(xyxy, kept.scores, kept.labels, kept.masks)

    def synchronize(self) -> None:
        """Wait until the device has done all that it was asked."""

    def predict(self, images: Sequence[Pixels]) -> list[Detections]:
        if not len(images):
            return []
        require_pixels(images)
        suppress = Suppressor(self.recipe, self.class_names, self.method)
        batch = self.preprocess(images)
        outputs = self.forward(batch)
        candidates = self.decode(outputs, batch, self.recipe.score_floor)
        return [self.finish(suppress(each), outputs, batch, i) for i, each in enumerate(candidates)]


class Suppressor:
    """A recipe made ready for one detector's labels."""

    def __init__(
        self, recipe: Recipe, class_names: Sequence[str], method: NmsMethod | None = None
    ) -> None:
        self.recipe = recipe
        self._method = (
            method if method and method.name == recipe.method else nms_method(recipe.method)
        )
        self._floors: Floats | None = None
        if strays := set(recipe.class_floors).difference(class_names):
            raise DetbenchError(f"The recipe has floors for unknown classes: {sorted(strays)}")
        if recipe.class_floors:
            self._floors = np.array(
                [recipe.class_floors.get(name, -np.inf) for name in class_names]
            )

    def __call__(self, candidates: Detections) -> Detections:
        kept = self._method(candidates, self.recipe)
        return kept if self._floors is None else kept[kept.scores >= self._floors[kept.labels]]


def require_pixels(images: Sequence[Any]) -> None:
    """Refuse anything but a sequence of RGB uint8 arrays."""
    for image in images:
        if getattr(image, "dtype", None) != np.uint8 or image.shape[2:] != (3,) or not image.size:
            raise DetbenchError(
                "predict takes a list of RGB uint8 arrays of shape (height, width, 3), such as "
                f"[detbench.read_image(path)]; got an item of type {type(image).__name__}, "
                f"shape {getattr(image, 'shape', None)}, dtype {getattr(image, 'dtype', None)}"
            )


def require_detections(found: Any, photos: Sequence[object]) -> None:
    """Refuse what `predict` gave unless it is one `Detections` per photo."""
    listed = isinstance(found, list | tuple) and all(isinstance(each, Detections) for each in found)
    if not listed or len(found) != len(photos):
        raise DetbenchError("predict must return a list with one detbench.Detections per image")
